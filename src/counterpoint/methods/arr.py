"""ARR: a context contrast whose sign follows the more confident branch."""

from dataclasses import dataclass

import torch

from counterpoint.methods.base import ContextContrast, Ruling, Step
from counterpoint.methods.maths import LN2, confidence, extrapolate, jsd


@dataclass(frozen=True, kw_only=True)
class ARR(ContextContrast):
    """For contexts that may be wrong: leans to whichever branch is more confident (Jiang et al. 2026)."""

    name = "arr"

    def rule(self, step: Step) -> Ruling:
        """Move towards the more confident branch, by their divergence in bits."""
        with_context, without = step.logprobs
        conflict = jsd(with_context, without) / LN2
        # The paper's t is 1 + weight.
        weight = torch.where(confidence(with_context) > confidence(without), conflict, -conflict)
        return Ruling(extrapolate(with_context, without, weight), weight=weight)
