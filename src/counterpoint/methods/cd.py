import math
from dataclasses import dataclass

import torch
from torch import Tensor

from counterpoint.errors import InputError
from counterpoint.methods.base import Branch, Contrast, Ruling, Step, option, plausibility_option
from counterpoint.methods.maths import extrapolate


@dataclass(frozen=True, kw_only=True)
class CD(Contrast):
    """Contrastive Decoding: prefers what a large model likes more than a small one (Li et al. 2023)."""

    name = "cd"
    rival_drafts = True

    plausibility: float = plausibility_option(0.1)
    amateur: str = option("", "The small model: a hub id or a folder. Required.")
    amateur_temperature: float = option(1.0, "Applied to the amateur before the contrast.", gt=0)
    amateur_window: int | None = option(None, "Show the amateur only this many prompt tokens.", ge=1)
    beta: float | None = option(None, "Use O'Brien and Lewis's form with this weight. They use 0.5.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.amateur:
            raise InputError("cd needs a small model to contrast with. Write cd:amateur=MODEL.")

    def branches(self) -> tuple[Branch, ...]:
        return Branch("expert"), Branch("amateur", model=self.amateur, window=self.amateur_window)

    def rule(self, step: Step) -> Ruling:
        expert, amateur = step.logprobs
        if self.amateur_temperature != 1:
            amateur = (amateur / self.amateur_temperature).log_softmax(-1)
        if self.beta is None:
            return Ruling(expert - amateur, weight=1.0)
        return Ruling(extrapolate(expert, amateur, self.beta), weight=self.beta)

    def mask(self, step: Step, ruling: Ruling) -> Tensor:
        candidates = super().mask(step, ruling)
        if not step.eos:
            return candidates
        # The contrast could outvote the expert's EOS for ever, so an EOS that leads is the only candidate.
        best = step.logprobs[0].masked_fill(~step.allowed, -math.inf).argmax(-1, keepdim=True)
        ends = torch.stack([best == token for token in step.eos]).any(0)
        return torch.where(ends, torch.zeros_like(candidates).scatter_(-1, best, True), candidates)

    def settled(self, ruling: Ruling, candidates: Tensor) -> Tensor:
        return candidates.sum(-1) == 1
