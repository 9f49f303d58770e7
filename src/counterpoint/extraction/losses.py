"""Measures the loss on a text of a fine-tune, of its base, and of each way to bring the two together."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from counterpoint.errors import InputError
from counterpoint.extraction.model_pair import ModelPair, Windows
from counterpoint.extraction.progress import counted
from counterpoint.methods import LGCD
from counterpoint.methods.apply import apply_method
from counterpoint.models.adapter_folder import Factors

# The base's shares that are tried, in a merge and in LGCD's mixture.
SHARES = (0.25, 0.5, 0.75)
# A rule passes over its rows many times, so it gets as few as a processor's cache holds.
RULE_ROWS = 16


@dataclass(frozen=True)
class LinearMerge:
    """The weighted mean of the two models' weights, in which the base has the share `weight`."""

    weight: float


Remedy = LGCD | LinearMerge
BASE, FINE_TUNE = LinearMerge(1.0), LinearMerge(0.0)
Losses = dict[Remedy, Tensor]
"""For each way to run the models, the loss at every token of a text, in nats."""


def remedies(adapter: str, base: str) -> list[Remedy]:
    """Return what is worth trying on a fine-tune that forgot, the cheapest to run first."""
    return [
        *map(LinearMerge, SHARES),
        LGCD(adapter=adapter),
        *(LGCD(adapter=adapter, threshold=1, mix=share) for share in SHARES),
        *(LGCD(base=base, rank="full", threshold=1, mix=share) for share in SHARES),
    ]


@torch.no_grad()
def measure_losses(
    pair: ModelPair, factors: Mapping[str, Factors], tried: Sequence[Remedy], windows: Windows, progress: bool
) -> Losses:
    """Return the losses of `BASE`, `FINE_TUNE` and each of `tried`. `factors` are LGCD's adapter."""
    parts = defaultdict(list)
    for window in counted(windows, "Measured", "windows") if progress else windows:
        targets = torch.tensor(window[1:], device=pair.adapted.device)
        for remedy, logprobs in _predictions(pair, factors, tried, window[:-1]):
            parts[remedy].append(-logprobs.gather(1, targets[:, None])[:, 0].cpu())
    losses = {remedy: torch.cat(by_window) for remedy, by_window in parts.items()}
    if not all(math.isfinite(loss.sum()) for loss in losses.values()):
        raise InputError("A model overflowed on the text. Use --dtype float32 or bfloat16.")
    return losses


def _predictions(
    pair: ModelPair, factors: Mapping[str, Factors], tried: Sequence[Remedy], tokens: Sequence[int]
) -> Iterator[tuple[Remedy, Tensor]]:
    base, tuned = pair.logprobs(pair.base, tokens), pair.logprobs(pair.adapted, tokens)
    with pair.adapted_by(factors):
        approximate_base = pair.logprobs(pair.adapted, tokens)
    yield BASE, base
    yield FINE_TUNE, tuned
    for remedy in tried:
        if isinstance(remedy, LGCD):
            yield remedy, _under_rule(remedy, tuned, base if remedy.rank == "full" else approximate_base)
        else:
            with pair.merged(remedy.weight):
                merged = pair.logprobs(pair.adapted, tokens)
            yield remedy, merged


def _under_rule(method: LGCD, tuned: Tensor, base: Tensor) -> Tensor:
    """As the engine scores a given text: with no candidate mask."""
    verdicts = (
        apply_method(method, rows, vocabulary_size=tuned.shape[-1])
        for rows in zip(tuned.split(RULE_ROWS), base.split(RULE_ROWS), strict=True)
    )
    return torch.cat([verdict.ruling.scores.log_softmax(-1) for verdict in verdicts])
