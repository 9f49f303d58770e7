"""One branch's keys and values: lists of pages, which forks share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from counterpoint.runners.base import Cache, Runner
from counterpoint.runners.budget import KVBudget
from counterpoint.runners.transformers.page_pool import SCRATCH_PAGE, Page, PagePool

# The most tokens that a layer with a window takes in at once.
WINDOW_CHUNK = 1024
# Where pages lie in runs, a fork copies up to this many shared ones, as one run is quicker to read than two.
WORTH_COPYING = 3


def pages_held(pool: PagePool, tokens: int) -> int:
    """Return the most pages that a text of this many tokens holds in a pool."""
    pages = pool.layout.pages_for(tokens)
    if pool.window is None:
        return pages
    return min(pages, pool.layout.pages_for(pool.window + WINDOW_CHUNK) + 2)


class PageTable:
    """One text's pages in one pool, in order. The first `dropped` of them have left the pool's window."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages: list[Page] = []
        self.dropped = 0

    @property
    def shortest(self) -> int:
        """The least length, other than 0, from which the text can go on."""
        return self.dropped and self.dropped * self.pool.layout.tokens + (self.pool.window or 0)

    def indices(self, first: int, end: int) -> list[int]:
        """Return where the text's pages from `first` to `end` are in the pool."""
        held = self.pages[max(first - self.dropped, 0) : end - self.dropped]
        return [SCRATCH_PAGE] * (self.dropped - first) + [page.index for page in held]

    def slots(self, start: int, end: int) -> list[int]:
        """Return the pool's slot for each position from `start` to `end`."""
        size, pages, dropped = self.pool.layout.tokens, self.pages, self.dropped
        return [
            pages[position // size - dropped].index * size + position % size for position in range(start, end)
        ]

    def shared(self) -> PageTable:
        """Return another table with the same pages."""
        twin = PageTable(self.pool)
        twin.pages, twin.dropped = [page.share() for page in self.pages], self.dropped
        return twin

    def truncate(self, length: int, budget: KVBudget) -> None:
        """Give up the pages that hold nothing of the first `length` tokens."""
        self.dropped = self.dropped if length else 0
        self._release(slice(self.pool.layout.pages_for(length) - self.dropped, None), budget)

    def passed(self, length: int) -> int:
        """Return how many of its pages a text of this length no longer sees."""
        if self.pool.window is None:
            return 0
        return max((length - self.pool.window) // self.pool.layout.tokens - self.dropped, 0)

    def slide(self, length: int, budget: KVBudget) -> None:
        """Give up those pages."""
        passed = self.passed(length)
        self.dropped += passed
        self._release(slice(passed), budget)

    def bytes_lacking(self, length: int, total: int) -> int:
        """Return what `make_room` takes from the budget."""
        kept, wanted = self._plan(length, total)
        return (wanted - kept) * self.pool.page_bytes

    def make_room(self, length: int, total: int, budget: KVBudget) -> bool:
        """Take pages for the positions from `length` to `total`, and return whether the device had them."""
        kept, wanted = self._plan(length, total)
        if kept == wanted:
            return True
        first_own = kept
        while self.pool.layout.in_runs and first_own and self.pages[first_own - 1].owners == 1:
            first_own -= 1
        fresh = self.pool.extend(self.pages[first_own:kept], wanted - kept, budget.limit)
        if fresh is None:
            return False
        budget.used += sum(page.size for page in fresh)
        replaced = self.pages[kept:]
        self.pool.copy(replaced, fresh[: len(replaced)])
        self.pages[kept:] = fresh
        self._give_back(replaced, budget)
        return True

    def _plan(self, length: int, total: int) -> tuple[int, int]:
        """How many of its pages stay, and how many it needs. A shared page is copied before it is written."""
        layout = self.pool.layout
        end = total if self.pool.window is None else min(total, length + WINDOW_CHUNK)
        wanted = max(layout.pages_for(end) - self.dropped, len(self.pages))
        written = length // layout.tokens - self.dropped
        is_short = layout.in_runs and len(self.pages) <= WORTH_COPYING
        checked = range(0 if is_short else written, len(self.pages))
        return next((index for index in checked if self.pages[index].owners > 1), len(self.pages)), wanted

    def _release(self, which: slice, budget: KVBudget) -> None:
        pages = self.pages[which]
        del self.pages[which]
        self._give_back(pages, budget)

    def _give_back(self, pages: Sequence[Page], budget: KVBudget) -> None:
        freed = self.pool.release(pages)
        budget.used -= freed
        if freed:  # last, because it takes long enough for Ctrl-C to land in it
            self.pool.shrink_if_idle(budget.limit)


class PagedCache(Cache):
    """A cache with one `PageTable` for each of its runner's `pools`."""

    def __init__(self, runner: Runner, pools: Sequence[PagePool]) -> None:
        super().__init__(runner)
        self.tables = {pool: PageTable(pool) for pool in pools}

    def fork(self, length: int) -> Self:
        """Share the pages with a new cache. Nothing is copied until one of the two is fed."""
        twin = type(self)(self.runner, ())
        twin.length, twin.tables = self.length, {pool: table.shared() for pool, table in self.tables.items()}
        twin.truncate(length)
        twin._keep(twin.length)
        return twin

    @property
    def blocks(self) -> list[Page]:
        """Its pages."""
        return [page for table in self.tables.values() for page in table.pages]

    @property
    def shortest(self) -> int:
        """See `Cache.shortest`. It is above 0 once pages have left a window."""
        return max((table.shortest for table in self.tables.values()), default=0)

    def can_slide(self, length: int) -> bool:
        """Whether a whole page lies before the window at `length`."""
        return any(table.passed(length) for table in self.tables.values())

    def slide(self, length: int) -> None:
        """Give up the pages that lie before the window at `length`."""
        for table in self.tables.values():
            table.slide(min(length, self.length), self.runner.budget)

    def _make_room(self, total: int) -> bool:
        if total <= self.length:
            return True
        budget, tables = self.runner.budget, self.tables.values()
        lacking = sum(table.bytes_lacking(self.length, total) for table in tables)
        if lacking and budget.used + lacking > budget.limit:
            return False
        return not lacking or all(table.make_room(self.length, total, budget) for table in tables)

    def _keep(self, length: int) -> None:
        self.length = length if length >= self.shortest else 0
        for table in self.tables.values():
            table.truncate(self.length, self.runner.budget)
