"""What the engine needs of a model: caches that fork and truncate, and a way to feed them tokens."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.models.served_adapter import Unadapted
from counterpoint.runners.budget import KVBudget
from counterpoint.runners.transformers.adapter import Adapter

Variant = Adapter | Unadapted | None
"""Which weights a branch sees. `None` is the model as it was loaded."""


class Block(Protocol):
    size: int
    owners: int


class Cache(ABC):
    """A model's state after the first `length` tokens of one branch."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.length = 0

    def reserve(self, total: int) -> bool:
        """Makes room for `total` tokens, if the budget allows. It may forget tokens, to be fed again."""
        if 0 < self.length <= self.runner.rope_switch < total:
            self._keep(0)
        return self._make_room(total)

    def truncate(self, length: int) -> None:
        """Keeps at most `length` tokens. A state that cannot be wound back keeps none."""
        if length < self.length:
            self._keep(0 if length <= self.runner.rope_switch < self.length else length)

    def release(self) -> None:
        self._keep(0)

    @abstractmethod
    def fork(self, length: int) -> Self:
        """A cache with the same tokens, truncated to `length`, which goes its own way from there."""

    @property
    def blocks(self) -> Sequence[Block]:
        """The memory that it may share with its forks."""
        return ()

    @abstractmethod
    def _make_room(self, total: int) -> bool: ...

    @abstractmethod
    def _keep(self, length: int) -> None: ...


@dataclass(frozen=True)
class Feed:
    """Tokens that follow those in a cache, and what to return for them."""

    cache: Cache
    tokens: Sequence[int]
    logits: int = 0
    """How many of the last positions to return logits for."""
    hidden: int = 0
    """How many of the last positions to return the last hidden state for."""
    exits: tuple[int, ...] = ()
    variant: Variant = None
    borrowed_from: int | None = None
    """Set when the cache is another branch's: the position of the first token. Nothing is written."""


@dataclass(frozen=True)
class Output:
    logits: Tensor  # [positions, head size]
    exits: tuple[Tensor, ...] = ()  # each [positions, head size]
    hidden: Tensor | None = None  # [positions, hidden size]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in (self.logits, *self.exits, self.hidden) if tensor is not None)

    def split(self) -> list[Output]:
        """The logits and exits of each position."""
        if len(self.logits) == 1:
            return [self]
        columns = (tensor.split(1) for tensor in (self.logits, *self.exits))
        return [Output(row[0], row[1:]) for row in zip(*columns, strict=True)]

    @staticmethod
    def joined(parts: Sequence[Output]) -> Output:
        if len(parts) == 1:
            return parts[0]
        hidden = [part.hidden for part in parts if part.hidden is not None]
        exits = zip(*(part.exits for part in parts if part.exits), strict=True)
        return Output(
            torch.cat([part.logits for part in parts]),
            tuple(map(torch.cat, exits)),
            torch.cat(hidden) if hidden else None,
        )


class Runner(ABC):
    name: ClassVar[str]
    lends_caches: ClassVar[bool] = False
    forks_freely: ClassVar[bool] = False
    """Whether a cache forks and winds back at next to no cost, which drafts and prefix reuse rest on."""

    def __init__(self, module: PreTrainedModel) -> None:
        self.module = module
        self.device = module.device
        self.budget = KVBudget()
        self.reason = ""
        self.bytes_per_token = 0
        self.rope_switch = _rope_switch(module.config.get_text_config(decoder=True))
        self.tokens_fed = 0
        self.passes = 0
        self.weight_bytes = sum(parameter.nbytes for parameter in module.parameters())

    def reset(self) -> None:
        """Forgets the check at load."""
        self.passes = self.tokens_fed = 0

    @abstractmethod
    def measure(self) -> None:
        """Learns what a cache takes. It is called once, before any is made."""

    @abstractmethod
    def new_cache(self, source: Sequence[int] = ()) -> Cache:
        """`source` is the encoder's input, for a model that has one."""

    @abstractmethod
    def cache_bytes(self, tokens: int) -> int:
        """What an unshared cache of this many tokens takes from the budget."""

    @abstractmethod
    def run(self, feeds: Sequence[Feed]) -> list[Output]:
        """Feeds each cache, which must have room. After an exception the caches are unusable."""

    def chunk(self, cached: int, total: int, allowance: int) -> int:
        """How many of a branch's uncached tokens to feed in a step that has `allowance` tokens left."""
        if cached <= self.rope_switch < total:
            allowance = max(allowance, int(self.rope_switch) + 1 - cached)
        return min(total - cached, allowance)

    def _output(self, feed: Feed, logits: Tensor, states: Sequence[Tensor] | None, end: int) -> Output:
        """`states` are the pass's hidden states, each [1, tokens, hidden], and the feed stops at `end`."""
        if states is None:
            return Output(logits)
        head = self.module.get_output_embeddings()
        exits = tuple(head(states[layer][0, end - feed.logits : end]) for layer in feed.exits)
        return Output(logits, exits, states[-1][0, end - feed.hidden : end] if feed.hidden else None)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for a CUDA device to finish its queue."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def _rope_switch(config: Any) -> float:
    """The length past which long RoPE changes every position's frequencies, and so voids a cache."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            return int(parameters["original_max_position_embeddings"])
    return math.inf
