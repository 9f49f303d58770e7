"""One branch's cache: a sequence of a pool, and what it is charged for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from counterpoint.runners.base import Cache, CacheBlock, Runner
from counterpoint.runners.llamacpp.pool import Pool

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    """Return how many pages that many tokens take."""
    return math.ceil(tokens / PAGE_TOKENS)


class SequenceCache(Cache):
    """A cache in `pool`. It has a sequence only while it has room reserved.

    `state_bytes` is charged for the sequence, on top of its pages.
    """

    def __init__(self, runner: Runner, pool: Pool, state_bytes: int) -> None:
        super().__init__(runner)
        self.pool = pool
        self.sequence: int | None = None
        self._state_bytes = state_bytes
        self._page_bytes = PAGE_TOKENS * runner.bytes_per_token
        self._pages: list[CacheBlock] = []

    @property
    def blocks(self) -> Sequence[CacheBlock]:
        """Its pages. Each is only the charge for `PAGE_TOKENS` tokens, which llama.cpp itself holds."""
        return self._pages

    def fork(self, length: int) -> Self:
        """Return a cache with the first `length` tokens. It is empty if llama.cpp has no sequence left."""
        fork = type(self)(self.runner, self.pool, self._state_bytes)
        length = min(length, self.length)
        if self.sequence is None or not length:
            return fork
        if self.runner.forks_freely:
            fork.sequence = self.pool.take_sequence()
            if fork.sequence is not None:
                fork._pages = [page.share() for page in self._pages[: pages_for(length)]]
        elif length == self.length:  # a recurrent state exists only for the whole text
            fork._make_room(length)
        if fork.sequence is not None:
            self.pool.share(self.sequence, fork.sequence, None if length == self.length else length)
            fork.length = length
        return fork

    def _make_room(self, total: int) -> bool:
        if total <= self.length:
            return True
        # A page that is written into must be this cache's own.
        written = range(self.length // PAGE_TOKENS, len(self._pages))
        shared = [index for index in written if self._pages[index].owners > 1]
        added = max(pages_for(total) - len(self._pages), 0)
        if not self._charge(len(shared) + added):
            return False
        for index in shared:
            self._pages[index].release()
            self._pages[index] = CacheBlock(size=self._page_bytes)
        self._pages += [CacheBlock(size=self._page_bytes) for _ in range(added)]
        return True

    def _charge(self, pages: int) -> bool:
        """Takes new pages, and a sequence if it has none, from the budget and the pool: all or nothing."""
        budget, is_new = self.runner.budget, self.sequence is None
        size = pages * self._page_bytes + (self._state_bytes if is_new else 0)
        if not budget.take(size):
            return False
        most_tokens = budget.limit / max(self.runner.bytes_per_token, 1)
        if pages and not self.pool.take_tokens(pages * PAGE_TOKENS, most_tokens):
            budget.take(-size)
            return False
        if is_new:
            self.sequence = self.pool.take_sequence()
        if self.sequence is None:
            self.pool.tokens -= pages * PAGE_TOKENS
            budget.take(-size)
        return self.sequence is not None

    def _keep(self, length: int) -> None:
        if self.sequence is None:
            return
        self.length = length if self.runner.forks_freely else 0
        if self.length:
            self.pool.truncate(self.sequence, self.length)
        else:
            sequence, self.sequence = self.sequence, None
            self.pool.give_back(sequence)
            self.runner.budget.take(-self._state_bytes)
        while len(self._pages) > pages_for(self.length):
            if self._pages.pop().release():
                self.pool.tokens -= PAGE_TOKENS
                self.runner.budget.take(-self._page_bytes)
