"""The paged runner's keys and values: fixed pages of one pool, which forks share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from counterpoint.runners.base import Cache, Runner

# FlashAttention 2 takes only multiples of this.
PAGE_TOKENS = 256
SCRATCH_PAGE = 0


def pages_for(tokens: int) -> int:
    """Return how many pages this many tokens need."""
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False)
class Page:
    """One page in use: its `index` in the pool, its `size` in bytes, and how many caches share it."""

    index: int
    size: int
    owners: int = 1


class PagePool:
    """One tensor with the keys and values of every page, and the indices of the free pages."""

    def __init__(self, entries: Tensor) -> None:
        self.entries = entries  # [layers, 2, pages, PAGE_TOKENS, kv heads, head size]
        self.page_bytes = entries[:, :, 0].nbytes
        self.free = list(range(entries.shape[2] - 1, SCRATCH_PAGE, -1))


class PagedCache(Cache):
    """A cache as a list of pages. A shared page is copied before it is written to."""

    def __init__(self, runner: Runner, pool: PagePool) -> None:
        super().__init__(runner)
        self._pool = pool
        self.pages: list[Page] = []

    def fork(self, length: int) -> Self:
        """Share the pages with a new cache."""
        twin = type(self)(self.runner, self._pool)
        twin.length, twin.pages = self.length, list(self.pages)
        for page in twin.pages:
            page.owners += 1
        twin.truncate(length)
        twin._keep(twin.length)
        return twin

    @property
    def blocks(self) -> list[Page]:
        """Its pages."""
        return self.pages

    def _make_room(self, total: int) -> bool:
        if total <= self.length:
            return True
        last = self.length // PAGE_TOKENS
        copies = last < len(self.pages) and self.pages[last].owners > 1
        needed = max(pages_for(total) - len(self.pages), 0) + copies
        if needed > len(self._pool.free) or not self.runner.budget.take(needed * self._pool.page_bytes):
            return False
        fresh = [Page(self._pool.free.pop(), self._pool.page_bytes) for _ in range(needed)]
        if copies:
            shared, self.pages[last] = self.pages[last], fresh.pop()
            self._pool.entries[:, :, self.pages[last].index] = self._pool.entries[:, :, shared.index]
            shared.owners -= 1
        self.pages += fresh
        return True

    def _keep(self, length: int) -> None:
        while len(self.pages) > pages_for(length):
            page = self.pages.pop()
            page.owners -= 1
            if not page.owners:
                self._pool.free.append(page.index)
                self.runner.budget.take(-page.size)
        self.length = length
