"""ConfCD: context-aware decoding whose weight comes from the branches' top probabilities."""

from dataclasses import dataclass

import torch

from counterpoint.errors import InputError
from counterpoint.methods.base import Branch, ContextContrast, Ruling, Step, option
from counterpoint.methods.maths import confidence, extrapolate


@dataclass(frozen=True, kw_only=True)
class ConfCD(ContextContrast):
    """Weights the context by the confidence of the two branches (Zhao et al. 2024)."""

    name = "confcd"

    irrelevant: str | None = option(None, "An unrelated passage, for the three-branch form.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.irrelevant is not None and not self.irrelevant.strip():
            raise InputError("confcd's irrelevant passage is blank. Give one, or leave the option out.")

    def branches(self) -> tuple[Branch, ...]:
        """Return the two context branches, and a third that reads `irrelevant` if it is given."""
        third = [Branch("irrelevant", context=self.irrelevant)] if self.irrelevant else []
        return *super().branches(), *third

    def rule(self, step: Step) -> Ruling:
        """Weight the contrast by the main branch's confidence, or by the other's doubt if it is surer."""
        with_context, without, *irrelevant = step.logprobs
        sure_with, sure_without = confidence(with_context), confidence(without)
        weight = torch.where(sure_with > sure_without, sure_with, 1 - sure_without)
        if irrelevant:
            return Ruling(without + weight[:, None] * (with_context - irrelevant[0]), weight=weight)
        return Ruling(extrapolate(with_context, without, weight), weight=weight)
