"""LGCD, LoRA-gated contrastive decoding: a fine-tuned model against the base that it started from."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from counterpoint.errors import InputError
from counterpoint.methods.base import (
    AdapterFolder,
    Branch,
    ExtractedFrom,
    Method,
    Ruling,
    Scope,
    ServedAdapterOff,
    Setting,
    Step,
    option,
)
from counterpoint.methods.maths import confidence, likeliest, plausible
from counterpoint.transfers import upload

# The adaptive threshold reads the last HISTORY confidences, once there are LEAST_HISTORY of them.
HISTORY = 100
LEAST_HISTORY = 10


@dataclass(frozen=True, kw_only=True)
class LGCD(Method):
    """Where a fine-tune is unsure, consults the model that it started from (Jang et al. 2026)."""

    name = "lgcd"

    plausibility: float = option(
        0.0, "Where the gate is open, mask by the base's probabilities in place of the top K.", ge=0, le=1
    )
    adapter: str | None = option(None, "A folder that `counterpoint extract` wrote.", min_length=1)
    base: str | None = option(
        None, "The base model, to extract from on first use. `self` is the sharpening control.", min_length=1
    )
    rank: Annotated[int, Field(ge=1)] | Literal["full"] = option(
        32, "With base: the adapter's rank, or `full` to run the base itself."
    )
    scope: Scope = option("ffn", "With base: the matrices to extract, `ffn`, `qv` or `all`.")
    threshold: Annotated[float, Field(ge=0, le=1)] | Literal["adaptive"] = option(
        0.9, "The gate opens below this confidence, so higher uses the base more. Or `adaptive`."
    )
    alpha: float = option(0.1, "How much of the fine-tune is taken out of the base's term.")
    beta: float = option(1.0, "The weight of the base's term.")
    mix: Annotated[float, Field(gt=0, lt=1)] | None = option(
        None,
        "In place of alpha and beta: average the two models' probabilities, with this share for the base.",
    )
    candidates: int = option(100, "Keep this many of the fine-tune's best tokens, or the mix's.", ge=1)
    cache: Literal["own", "shared"] = option("own", "`shared` reads the fine-tune's cache: approximate.")
    verify: bool = option(True, "Check that the adapter was extracted for this model.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapter and self.base:
            raise InputError("lgcd takes adapter or base, not both.")
        if self.base in (None, "self") and (self.rank, self.scope) != (LGCD.rank, LGCD.scope):
            raise InputError("lgcd's rank and scope apply only with base=MODEL. Leave them out.")
        if self.rank == "full" and self.scope != LGCD.scope:
            raise InputError("lgcd with rank=full runs the whole base model, so it takes no scope.")
        if self.mix is not None and (self.alpha, self.beta) != (LGCD.alpha, LGCD.beta):
            raise InputError("lgcd's mix replaces the rule that has alpha and beta. Leave them out.")
        if self.cache == "shared" and (self.rank == "full" or self.base == "self"):
            raise InputError("lgcd's cache=shared needs an adapter. Drop it with rank=full or base=self.")

    def prepare(self, setting: Setting) -> Self:
        """Refuse a model for which no base is known."""
        if not (self.adapter or self.base or setting.serves_adapter):
            raise InputError(
                "lgcd needs the fine-tune's base. Write lgcd:base=MODEL, or lgcd:adapter=DIR with a folder "
                "from `counterpoint extract`."
            )
        return self

    def branches(self) -> tuple[Branch, ...]:
        """Return the fine-tune, then its base unless that is `self`."""
        if self.base == "self":
            return (Branch(),)
        if self.rank == "full":
            return Branch(), Branch("base", model=self.base)
        adapter: AdapterFolder | ExtractedFrom | ServedAdapterOff = ServedAdapterOff()
        if self.adapter:
            adapter = AdapterFolder(self.adapter, self.verify)
        elif self.base:
            adapter = ExtractedFrom(self.base, self.rank, self.scope)
        return Branch(), Branch("base", adapter=adapter, borrows_cache=self.cache == "shared")

    def control(self) -> "LGCD":
        """Return the same rule with the fine-tune in the base's place, which leaves only its sharpening."""
        shared = ("plausibility", "threshold", "alpha", "beta", "mix", "candidates")
        return LGCD(base="self", **{name: getattr(self, name) for name in shared})

    @property
    def prompt_history(self) -> int:
        """How many of the prompt's confidences start the adaptive threshold's history when scoring."""
        return HISTORY - 1 if self.threshold == "adaptive" else 0

    def initial_state(self, prompt_logprobs: Tensor | None) -> Tensor | None:
        """Return the first history of confidences, or `None` if the threshold is fixed.

        A history is [HISTORY], with NaN where the text is shorter. It stays on the device.
        """
        if self.threshold != "adaptive":
            return None
        known = torch.empty(0) if prompt_logprobs is None else confidence(prompt_logprobs)
        return pad(known, (HISTORY - len(known), 0), value=math.nan)

    def rule(self, step: Step) -> Ruling:
        """Add the base's term wherever the fine-tune's top probability is below the threshold."""
        return self.gated(step, confidence(step.logprobs[0]))

    def gated(self, step: Step, sureness: Tensor) -> Ruling:
        """Apply the rule, with `sureness` [rows] as the confidence that is compared with the threshold."""
        adapted, base = step.logprobs[0], step.logprobs[-1]
        histories = None
        if self.threshold == "adaptive":
            past = torch.stack([upload(history, sureness.device) for history in step.states])
            latest = torch.cat([past[:, 1:], sureness[:, None]], dim=1)
            gate, histories = _is_below_adaptive_threshold(latest), latest.unbind()
        else:
            gate = sureness < self.threshold
        if self.mix is None:
            weight, consulted = self.beta, adapted + self.beta * (base - self.alpha * adapted)
        else:
            # In a sum of log-probabilities, either model can veto a token. Here neither can.
            weight = self.mix
            consulted = torch.logaddexp(adapted + math.log1p(-weight), base + math.log(weight))
        scores = torch.where(gate[:, None], consulted, adapted)
        return Ruling(scores, weight=gate * weight, gate=gate, rival=base, states=histories)

    def mask(self, step: Step, ruling: Ruling) -> Tensor:
        """Keep the best `candidates`. With `plausibility`, the base chooses at an open gate."""
        ranked = step.logprobs[0] if self.mix is None else ruling.scores
        best = likeliest(ranked, self.candidates, step.allowed)
        if not self.plausibility or ruling.gate is None:
            return best
        by_base = plausible(step.logprobs[-1], self.plausibility, step.allowed)
        return torch.where(ruling.gate[:, None], by_base, best)

    def settled(self, ruling: Ruling, candidates: Tensor) -> Tensor:
        """Mark the rows whose gate is shut, where the base is not consulted."""
        assert ruling.gate is not None
        return ~ruling.gate


def _is_below_adaptive_threshold(histories: Tensor) -> Tensor:
    """[rows]: whether each history's last confidence is below its mean less half its deviation.

    That threshold is held between 0.1 and 0.9, and is 0.9 while the history is short.
    """
    now, known = histories[:, -1], ~histories.isnan()
    count = known.sum(-1)
    # Taken from the last confidence, so that rounding cannot open the gate where all are equal.
    above = (histories - now[:, None]).nan_to_num()
    mean = above.sum(-1) / count
    deviation = (((above - mean[:, None]) * known).square().sum(-1) / count).sqrt()
    return (now < 0.9) & ((count < LEAST_HISTORY) | (now < 0.1) | (mean > 0.5 * deviation))
