"""Contrastive Decoding: a large model (the expert) against a small one (the amateur)."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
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
    amateur_temperature: float | None = option(
        None, "Applied to the amateur before the contrast: 0.5, or 1 with beta.", gt=0
    )
    amateur_window: Annotated[int, Field(ge=1)] | Literal["all"] | None = option(
        None, "How many of the prompt's last tokens the amateur reads: 1, or `all` with beta."
    )
    beta: float | None = option(None, "Use O'Brien and Lewis's form with this weight. They use 0.5.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.amateur:
            raise InputError("cd needs a small model to contrast with. Write cd:amateur=MODEL.")

    def branches(self) -> tuple[Branch, ...]:
        """Return the expert, and the amateur with its part of the prompt."""
        window = self.amateur_window or (1 if self.beta is None else "all")
        amateur = Branch("amateur", model=self.amateur, window=None if window == "all" else window)
        return Branch("expert"), amateur

    def rule(self, step: Step) -> Ruling:
        """Subtract the amateur from the expert, or with `beta` extrapolate away from it."""
        expert, amateur = step.logprobs
        temperature = self.amateur_temperature or (0.5 if self.beta is None else 1.0)
        if temperature != 1:
            amateur = (amateur / temperature).log_softmax(-1)
        if self.beta is None:
            return Ruling(expert - amateur, weight=1.0)
        return Ruling(extrapolate(expert, amateur, self.beta), weight=self.beta)

    def mask(self, step: Step, ruling: Ruling) -> Tensor:
        """Keep the expert's plausible tokens, or only its EOS where that is its best token."""
        candidates = super().mask(step, ruling)
        if not step.eos:
            return candidates
        # The contrast could outvote the expert's EOS for ever, so an EOS that leads is the only candidate.
        best = step.logprobs[0].masked_fill(~step.allowed, -math.inf).argmax(-1, keepdim=True)
        ends = torch.stack([best == token for token in step.eos]).any(0)
        return torch.where(ends, torch.zeros_like(candidates).scatter_(-1, best, True), candidates)

    def settled(self, ruling: Ruling, candidates: Tensor) -> Tensor:
        """Mark the rows with a single candidate, which the amateur cannot change."""
        return candidates.sum(-1) == 1
