"""Takes a method from raw logits to scores, so that no rule has to deal with bans or infinities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from counterpoint.errors import GenerationError
from counterpoint.methods.base import Method, Ruling, Step

# Stands in for minus infinity: its exponential is exactly 0, and differences of it are not NaN.
LOWEST_LOGPROB = -1e4


@dataclass(frozen=True)
class Verdict:
    """A method's view of some rows."""

    method: Method
    step: Step
    ruling: Ruling

    @cached_property
    def candidates(self) -> Tensor:
        return self.method.mask(self.step, self.ruling) & self.step.allowed

    @cached_property
    def scores(self) -> Tensor:
        """[rows, vocabulary], at minus infinity outside the candidates."""
        return torch.where(self.candidates, self.ruling.scores, -math.inf)

    def state(self, row: int) -> Any:
        states = self.step.states if self.ruling.states is None else self.ruling.states
        return states[row]


def apply_method(
    method: Method,
    logits: Sequence[Tensor],
    *,
    vocabulary_size: int,
    banned: Sequence[Sequence[int] | Tensor] = (),
    eos: tuple[int, ...] = (),
    exits: Sequence[Tensor] = (),
    states: Sequence[Any] | None = None,
) -> Verdict:
    """`logits` has one [rows, head size] tensor for each branch, and `banned` token ids for each row."""
    main = logits[0]
    width = max(branch.shape[-1] for branch in logits)

    def normalise(raw: Tensor) -> Tensor:
        logprobs = raw.to(main.device, torch.float32).log_softmax(-1).clamp_min_(LOWEST_LOGPROB)
        missing = width - raw.shape[-1]
        return pad(logprobs, (0, missing), value=LOWEST_LOGPROB) if missing else logprobs

    logprobs = tuple(map(normalise, logits))
    allowed = logprobs[0] > LOWEST_LOGPROB
    allowed[:, vocabulary_size:] = False
    for row, tokens in enumerate(banned):
        if len(tokens):
            allowed[row].index_fill_(
                0, torch.as_tensor(tokens).to(main.device, non_blocking=main.is_cuda), False
            )
    step = Step(logprobs, allowed, eos, tuple(map(normalise, exits)), states or [None] * len(main))
    ruling = method.rule(step)
    if not isinstance(ruling, Ruling) or ruling.scores.shape != allowed.shape:
        raise GenerationError(f"{method.name}'s rule must return a Ruling with [rows, vocabulary] scores.")
    return Verdict(method, step, ruling)


def no_finite_score(method: Method) -> GenerationError:
    return GenerationError(
        f"{method.name} left no token with a finite score. Either every token is banned, or the model or "
        "the rule overflowed: try dtype float32 or bfloat16, or a smaller weight."
    )
