"""The interface between the engine and a model: caches that fork and truncate, and a call that feeds them.

A runner subclasses `Runner` and `Cache`, and needs no torch module: only its outputs are tensors.
tests/runners/test_contract.py holds every runner to what is promised here.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from counterpoint.runners.budget import KVBudget, spare_memory

CPU_PASS_ROWS = 13
ACCELERATOR_PASS_ROWS = 100

Variant = Hashable
"""Which weights a branch sees, such as an adapter. `None` is the model as it was loaded.

Each runner has its own kinds of variant. The engine only passes them on, and compares them.
"""


@dataclass(eq=False, kw_only=True)
class CacheBlock:
    """A piece of cache memory: its `size` in bytes, and how many caches share it."""

    size: int
    owners: int = 1

    def share(self) -> Self:
        """Count one more owner, and return the block."""
        self.owners += 1
        return self

    def release(self) -> bool:
        """Count one owner fewer, and return whether that was the last."""
        self.owners -= 1
        return not self.owners


class Cache(ABC):
    """A model's state after the first `length` tokens of one branch, such as their keys and values."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.length = 0

    def reserve(self, total: int) -> bool:
        """Make room for `total` tokens, and return whether the budget allowed it.

        The cache may forget its tokens, so read `length` afterwards and feed it from there.
        """
        if 0 < self.length <= self.runner.rope_switch < total:
            self._keep(0)
        return self._make_room(total)

    def truncate(self, length: int) -> None:
        """Keep at most `length` tokens. A state that cannot be wound back keeps none."""
        if length < self.length:
            self._keep(0 if length <= self.runner.rope_switch < self.length else length)

    def release(self) -> None:
        """Forget every token, and give the memory back to the budget."""
        self._keep(0)

    @abstractmethod
    def fork(self, length: int) -> Self:
        """Return a cache with the same tokens, truncated to `length`. Feeding one never changes the other."""

    @property
    def blocks(self) -> Sequence[CacheBlock]:
        """The pieces of memory that this cache may share with its forks."""
        return ()

    @property
    def shortest(self) -> int:
        """The fewest tokens that a fork or a truncation can keep. With fewer, it keeps none."""
        return 0

    def can_slide(self, length: int) -> bool:
        """Whether `slide(length)` would give anything up."""
        return False

    def slide(self, length: int) -> None:  # noqa: B027
        """Give up what has left the layers' windows at `length` tokens. `shortest` may rise to `length`."""

    @abstractmethod
    def _make_room(self, total: int) -> bool:
        """Take memory for `total` tokens from the budget. If there is too little, change nothing."""

    @abstractmethod
    def _keep(self, length: int) -> None:
        """Set `self.length` to `length`, or to 0 if need be, and give back the memory that is freed."""


@dataclass(frozen=True)
class Feed:
    """Tokens that follow those in a cache, and what to return for them."""

    cache: Cache
    tokens: Sequence[int]
    logits: int = 0
    """How many of the last positions to return logits for."""
    hidden: int = 0
    """How many of the last positions to return hidden states for."""
    exits: tuple[int, ...] = ()
    """Early layers whose hidden states also go through the output head, as DoLa needs."""
    variant: Variant = None
    borrowed_from: int | None = None
    """Set when the cache is another branch's: the position of the first token. Nothing is written."""
    hidden_layers: tuple[int, ...] = (-1,)
    """Whose hidden states those are, side by side. 0 is the embeddings, and -1 the last layer."""


@dataclass(frozen=True)
class Output:
    """What the model computed for one feed."""

    logits: Tensor  # [positions, head size]
    exits: tuple[Tensor, ...] = ()  # each [positions, head size]
    hidden: Tensor | None = None  # [positions, hidden layers * hidden size]

    @property
    def size(self) -> int:
        """The bytes that its tensors take."""
        return sum(tensor.nbytes for tensor in (self.logits, *self.exits, self.hidden) if tensor is not None)

    @property
    def rows(self) -> int:
        """How many positions it has logits for."""
        return self.logits.shape[0]

    def part(self, start: int, end: int) -> Output:
        """Return the logits and exits of the positions from `start` up to `end`. Nothing is copied."""
        if (start, end) == (0, self.rows):
            return self
        return Output(self.logits[start:end], tuple(logits[start:end] for logits in self.exits))

    @staticmethod
    def joined(parts: Sequence[Output]) -> Output:
        """Concatenate the outputs of consecutive positions."""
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
    """Runs one model for the engine.

    `device` is where the outputs lie. `weight_bytes` is the model's size, from which the engine estimates
    what a pass costs. `rope_switch` is the length past which LongRoPE changes every position's frequencies,
    so that a cache must be computed again. `reason` tells the user why this runner was chosen, and `run` adds
    to the counters `passes` and `tokens_fed`.
    """

    name: str
    lends_caches: ClassVar[bool] = False
    """Whether a feed may read another branch's cache, as `lgcd` does with `cache=shared`."""
    forks_freely = False
    """Whether a cache forks and winds back at next to no cost, which speculation and prefix reuse need."""
    has_windows = False
    """Whether its caches can `slide`."""
    max_caches: float = math.inf
    """How many caches can hold tokens at once. Past that, a fork is empty and `reserve` refuses."""

    def __init__(self, *, device: torch.device, weight_bytes: int, rope_switch: float = math.inf) -> None:
        self.device = device
        self.weight_bytes = weight_bytes
        self.rope_switch = rope_switch
        self.budget = KVBudget()
        self.pass_rows: float = CPU_PASS_ROWS if device.type == "cpu" else ACCELERATOR_PASS_ROWS
        """The fixed cost of a pass, which is mostly reading the weights, in units of one more row."""
        self.reason = ""
        self.bytes_per_token = 0
        self.tokens_fed = 0
        self.passes = 0

    @abstractmethod
    def new_cache(self, source: Sequence[int] = (), variant: Variant = None) -> Cache:
        """Return an empty cache for feeds of that variant. `source` is an encoder's input."""

    @abstractmethod
    def cache_bytes(self, tokens: int) -> int:
        """Return what an unshared cache of this many tokens takes from the budget."""

    @abstractmethod
    def run(self, feeds: Sequence[Feed]) -> list[Output]:
        """Add each feed's tokens to its cache, and return one output for each feed, in order.

        Each cache must have room reserved, and a feed is no longer than `chunk` allows. After
        an exception the caches are unusable.
        """

    def spare_cache_memory(self) -> int:
        """Return how many more bytes the caches may take, if the user has set no budget."""
        return spare_memory(self.device)

    def share_device(self) -> None:  # noqa: B027
        """From now on, hold little memory that no cache uses, because another model needs the device too."""

    def chunk(self, cached: int, total: int, allowance: int) -> int:
        """Return how many tokens to feed a branch that has `cached` of its `total` tokens in its cache.

        `allowance` is what is left of the step's tokens. A runner that cannot split a prompt may exceed it.
        """
        if cached <= self.rope_switch < total:
            allowance = max(allowance, int(self.rope_switch) + 1 - cached)
        return min(total - cached, allowance)
