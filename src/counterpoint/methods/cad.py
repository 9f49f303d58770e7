"""CAD, context-aware decoding: the simplest context contrast, with a fixed weight."""

from dataclasses import dataclass

from counterpoint.methods.base import ContextContrast, Ruling, Step, option
from counterpoint.methods.maths import extrapolate


@dataclass(frozen=True, kw_only=True)
class CAD(ContextContrast):
    """Favours what the context makes likelier, by a fixed weight (Shi et al. 2024)."""

    name = "cad"

    alpha: float = option(1.0, "The weight of the contrast. The papers use 0.5 for summaries.")

    def rule(self, step: Step) -> Ruling:
        """Extrapolate away from the context-free branch by `alpha`."""
        with_context, without = step.logprobs
        return Ruling(extrapolate(with_context, without, self.alpha), weight=self.alpha)
