"""DoLa, decoding by contrasting layers: the model's output against one of its early layers."""

import re
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from counterpoint.errors import InputError
from counterpoint.methods.base import Branch, Contrast, Ruling, Setting, Step, option, plausibility_option

# Without the final norm most of an early layer's probabilities underflow, and that is slow on a CPU.
NEGLIGIBLE = -80


@dataclass(frozen=True, kw_only=True)
class DoLa(Contrast):
    """Contrasts the model's output with that of one of its own early layers (Chuang et al. 2024)."""

    name = "dola"

    plausibility: float = plausibility_option(0.1)
    layers: str | None = option(
        None, 'Candidate layers: `low` (when generating), `high` (when scoring) or a list such as "2,4,6".'
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers is not None and not re.fullmatch(r"low|high| *\d+ *(, *\d+ *)*", self.layers):
            raise InputError(f'dola\'s layers cannot be {self.layers!r}. Give low, high or "2,4,6".')

    def prepare(self, setting: Setting) -> Self:
        """Turn `layers` into a list of layer numbers, and refuse any that the model lacks."""
        choice = self.layers or ("high" if setting.scoring else "low")
        layers = _half(choice, setting) if choice in ("low", "high") else _listed(choice)
        if max(layers) >= setting.layers:
            raise InputError(
                f"dola cannot use layer {max(layers)}: this model's early layers are 0 to "
                f"{setting.layers - 1}. Choose among those with layers=."
            )
        return replace(self, layers=",".join(map(str, layers)))

    def branches(self) -> tuple[Branch, ...]:
        """Return the one branch, with an early exit at each candidate layer."""
        return (Branch(exits=_listed(self.layers or "")),)

    def rule(self, step: Step) -> Ruling:
        """Subtract the early layer that differs most from the output."""
        final = step.logprobs[0]
        shares = _probabilities(final)
        distances = torch.stack([_distance(final, shares, early) for early in step.exits])  # [layers, rows]
        rival = torch.stack(step.exits)[distances.argmax(0), torch.arange(len(final), device=final.device)]
        return Ruling(final - rival, weight=1.0, rival=rival)


def _probabilities(logprobs: Tensor) -> Tensor:
    return logprobs.clamp_min(NEGLIGIBLE).exp_()


def _distance(final: Tensor, final_probabilities: Tensor, early: Tensor) -> Tensor:
    """KL(M || final) + KL(M || early): the directions of the authors' code, which are not the JSD's."""
    middle = _probabilities(early).add_(final_probabilities).div_(2)
    return middle.log().mul_(2).sub_(final).sub_(early).mul_(middle).sum(-1)


def _listed(layers: str) -> tuple[int, ...]:
    return tuple(sorted({int(layer) for layer in layers.split(",")}))


def _half(which: str, setting: Setting) -> tuple[int, ...]:
    """Every second layer of the `low` or `high` half, or of the first or last 20 in a deep model."""
    span = 20 if setting.layers > 40 else None
    if which == "low":
        start, end = 0, span or setting.layers // 2
    else:
        start, end = setting.layers - span if span else setting.layers // 2, setting.layers
    # With tied embeddings, the head applied to the embedding only returns the current token.
    if start == 0 and setting.tied_embeddings:
        start = 2
    return tuple(range(start, end, 2)) or (1,)
