"""Measures how much of KL(base ‖ fine-tune) an adapter removes on a text, and says what would remove more."""

import math
import statistics
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import cast

import torch

from counterpoint.errors import InputError
from counterpoint.extraction.model_pair import ModelPair, Windows
from counterpoint.extraction.scopes import layers_in_scope
from counterpoint.methods.base import Scope
from counterpoint.models.adapter_folder import AdapterRecord, Factors

LITTLE = 0.25
WORTH_ADVISING = 0.05
# Below this many nats for each token, two models differ by rounding alone.
SAME = 1e-5


@dataclass(frozen=True)
class DivergenceCheck:
    """How close an adapter takes the fine-tune to its base on a text of `tokens` tokens.

    The divergences are KL(base ‖ ·), in nats for each token.
    """

    tokens: int
    before: float
    """Of the fine-tune alone."""
    after: float
    """With the adapter."""
    margin: float | None
    """Of `removed`, at about 95%: two standard errors over the windows, if there are several."""
    scope_restored: float
    """With the base's own matrices wherever the adapter has factors, which is what full rank would give."""
    all_restored: float | None
    """The same for scope `all`, unless the model cannot have it."""
    uncalibrated: float | None
    """With the adapter as it was before calibration, if it has just had any."""
    calibrated: bool = False
    """Whether the adapter was ever calibrated."""

    @property
    def removed(self) -> float:
        """The share of the divergence that the adapter removes. It is negative if it adds to it."""
        return self.share(self.after)

    def share(self, divergence: float) -> float:
        """Return the share of the fine-tune's divergence that is gone when `divergence` is left."""
        return 1 - divergence / self.before if self.before > SAME else 0.0

    @property
    def advice(self) -> list[str]:
        """Sentences on what would remove more, if the adapter removes little."""
        if self.uncalibrated is not None and self.after > self.uncalibrated + SAME:
            return [
                "Calibration made the adapter worse on this text. Give more text like it, or leave it out."
            ]
        if self.before <= SAME:
            return ["The two models agree on this text, so LGCD has nothing to restore."]
        if self.removed >= LITTLE:
            return []
        in_scope = self.share(self.scope_restored)
        anywhere = in_scope if self.all_restored is None else self.share(self.all_restored)
        lines = ["That is little, so LGCD will restore little."]
        if in_scope > self.removed + WORTH_ADVISING:
            lines.append(f"A higher --rank leads towards {in_scope:.0%}.")
        if anywhere > max(in_scope, self.removed) + WORTH_ADVISING:
            lines.append(f"--scope all at full rank removes {anywhere:.0%}.")
        if self.calibrated:
            lines.append("More --steps, on more text, may remove more.")
        else:
            lines.append("--calibrate TEXT fits the adapter to the base's predictions.")
        return [*lines, "The method lgcd:base=MODEL,rank=full runs the base itself, at twice the memory."]


@torch.no_grad()
def check_adapter(
    pair: ModelPair,
    record: AdapterRecord,
    factors: Mapping[str, Factors],
    start: Mapping[str, Factors] | None,
    windows: Windows,
) -> DivergenceCheck:
    """Measure the divergences on the `windows`. `start` has the factors from before any calibration."""
    scope = cast(Scope, record.scope)
    try:
        widest: Scope = "all"
        layers_in_scope(pair.adapted, widest, "")
    except InputError:
        widest = scope
    sums = []  # [windows, variants], in nats
    for window in windows:
        target = pair.logprobs(pair.base, window)
        variants: list[AbstractContextManager[None]] = [
            nullcontext(),
            pair.adapted_by(factors),
            pair.restored(scope),
            pair.restored(widest),
        ]
        if start:
            variants.append(pair.adapted_by(start))
        nats = []
        for variant in variants:
            with variant:
                nats.append(float(pair.divergence(target, window)) * len(window))
        sums.append(nats)
    tokens = sum(map(len, windows))
    before, after, in_scope, anywhere, *others = (sum(column) / tokens for column in zip(*sums, strict=True))
    if not math.isfinite(before + after):
        raise InputError("A model overflowed on the text. Use --dtype float32 or bfloat16.")
    margin = None
    if len(sums) > 1 and before > SAME:
        spread = statistics.stdev(nats[1] - after / before * nats[0] for nats in sums)
        margin = 2 * spread * math.sqrt(len(sums)) / (before * tokens)
    return DivergenceCheck(
        tokens,
        before,
        after,
        margin,
        in_scope,
        anywhere if widest == "all" else None,
        others[0] if others else None,
        record.calibration_steps > 0,
    )
