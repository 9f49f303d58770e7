"""COIECD: context-aware decoding for the head and the tail of the distribution only."""

import math
from dataclasses import dataclass

import torch

from counterpoint.methods.base import ContextContrast, Ruling, Step, option


@dataclass(frozen=True, kw_only=True)
class COIECD(ContextContrast):
    """Applies CAD only to the tokens that an entropy constraint marks as conflicting (Yuan et al. 2024)."""

    name = "coiecd"

    ratio: float = option(0.25, "Sets the bounds of the constraint.", gt=0, le=1)
    alpha: float = option(1.0, "The weight of the contrast. The papers use 0.5 for summaries.")

    def rule(self, step: Step) -> Ruling:
        """Add the contrast to the main branch in the head and tail, and to the context-free one elsewhere."""
        with_context, without = step.logprobs
        margin = -math.log(self.ratio)
        head = with_context > with_context.amax(-1, keepdim=True) - margin
        head &= head.sum(-1, keepdim=True) > 1
        tail = with_context < with_context.amin(-1, keepdim=True) + margin
        start = torch.where(head | tail, with_context, without)
        return Ruling(start + self.alpha * (with_context - without), weight=self.alpha)
