"""AdaCAD: context-aware decoding whose weight is the divergence between the branches at each token."""

from dataclasses import dataclass, replace
from typing import Self

from counterpoint.methods.base import ContextContrast, Ruling, Setting, Step, option
from counterpoint.methods.maths import extrapolate, jsd

SUMMARY_FLOOR = 0.3


@dataclass(frozen=True, kw_only=True)
class AdaCAD(ContextContrast):
    """Favours the context as strongly as it conflicts with the model's memory (Wang et al. 2024)."""

    name = "adacad"

    floor: float | None = option(None, "The least weight: 0, or 0.3 with a summary template.", ge=0)

    def prepare(self, setting: Setting) -> Self:
        """Set the default `floor` for a summary."""
        return replace(self, floor=SUMMARY_FLOOR) if self.floor is None and setting.summary else self

    def rule(self, step: Step) -> Ruling:
        """Extrapolate away from the context-free branch, by their Jensen-Shannon divergence."""
        with_context, without = step.logprobs
        weight = jsd(with_context, without).clamp_min(self.floor or 0.0)
        return Ruling(extrapolate(with_context, without, weight), weight=weight)
