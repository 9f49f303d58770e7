"""The memory behind the KV cache: tensors of fixed-size pages, which grow and shrink with the load."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from counterpoint.runners.base import CacheBlock
from counterpoint.runners.transformers.host_memory import unwritten
from counterpoint.transfers import upload

# The first page belongs to no text. Padding reads its first slot, which stays zero, and writes its second.
SCRATCH_PAGE = 0
ZERO_SLOT, DISCARD_SLOT = 0, 1
# The free pages that a run of pages is given to grow into.
ROOM_PAGES = 4
# The share of the KV budget that a pool's free pages may take before it shrinks.
IDLE_SHARE = 1 / 16
MOST_IDLE_BYTES = 4 * 2**30
# To grow, a pool copies all its pages. With runs it takes this many times what it needs, so that is seldom.
GROWTH = 4


@dataclass(frozen=True)
class PageLayout:
    """How a kind of attention wants its pages."""

    tokens: int
    in_runs: bool = False
    """Whether a text's pages are kept side by side, so that they can be read as one view.

    That is for a CPU, where the gaps between runs take no real memory until they are written.
    """
    by_token: bool = False
    """Whether a token's heads lie together in memory. Otherwise a head's tokens do."""

    def pages_for(self, tokens: int) -> int:
        """Return how many pages this many tokens need."""
        return -(-tokens // self.tokens)


@dataclass(eq=False)
class Page(CacheBlock):
    """One page in use. Its `index` in the pool may change."""

    index: int


class PagePool:
    """The pages of all layers that have this `window`, or of all that see the whole text if it is `None`.

    `samples` has one token's entries for each layer, as [2, kv heads, head size]. They give that layer's
    shape, dtype and device. A `limit` below is the KV budget in bytes. No step leaves a page without its
    entries, so the pool survives an interruption or a full device.
    """

    def __init__(self, samples: Mapping[int, Tensor], window: int | None, layout: PageLayout) -> None:
        self.window, self.layout = window, layout
        self.page_bytes = layout.tokens * sum(sample.nbytes for sample in samples.values())
        self.layers = {layer: self._allocate(sample, 1) for layer, sample in samples.items()}
        """Each is [2, kv heads, slots, head size]: keys, then values. A slot holds one token.

        A latent layer's is [1, 1, slots, size], because its keys are its values.
        """
        self.version = 0
        """Changes whenever those tensors are replaced."""
        self.shrinks = True
        """Off for the only pool on an accelerator: nothing else wants its memory, and graphs use it."""
        self._taken = bytearray([1])  # for each index, whether a page is there
        self._pages: dict[int, Page] = {}
        self._written: set[int] = set()  # the indices that have had a page since the tensors were made
        self._copies: dict[int, int] = {}  # the source's index, for each target that awaits its entries

    def extend(self, run: Sequence[Page], count: int, limit: float) -> list[Page] | None:
        """Return `count` new pages, or `None` if the device has no room.

        `run` is the last pages of the text, as far as it alone holds them. In a layout with runs the new
        pages follow those, which are moved first if something is in the way.
        """
        start = self._place_for_run(run, count, limit) if self.layout.in_runs else None
        if start is None:
            places = self._lowest_free(count)
        else:
            places = list(range(start + len(run), start + len(run) + count))
        if places[-1] >= len(self._taken) and not self._grow(places[-1] + 1, limit):
            return None
        if start is not None and not _stands_at(run, start):
            self._move(run, range(start, start + len(run)))
        pages = [Page(index, size=self.page_bytes) for index in places]
        for page in pages:
            self._taken[page.index], self._pages[page.index] = 1, page
        self._written.update(places)
        return pages

    def copy(self, sources: Sequence[Page], targets: Sequence[Page]) -> None:
        """Have each source page's entries copied to its target, by `finish_copies` at the latest."""
        for source, target in zip(sources, targets, strict=True):
            # No copy may read what another writes. Then they can be made in any order, or again.
            if source.index in self._copies or target.index in self._copies.values():
                self.finish_copies()
            self._copies[target.index] = source.index

    def finish_copies(self) -> None:
        """Make the copies that wait, all at once. A pass calls this before it reads or writes the pool."""
        if self._copies:
            self._copy(list(self._copies.values()), list(self._copies))
            self._copies = {}

    def release(self, pages: Sequence[Page]) -> int:
        """Give up one share in each page, and return the bytes that this frees."""
        freed = 0
        for page in pages:
            if page.release():
                self._taken[page.index] = 0
                freed += self._pages.pop(page.index).size
        return freed

    def shrink_if_idle(self, limit: float) -> None:
        """Give back the free pages, if they are many."""
        in_memory = len(self._written) if self.layout.in_runs else len(self._taken) - 1
        if self.shrinks and in_memory - len(self._pages) > self._idle_allowance(limit):
            self._shrink()

    def _idle_allowance(self, limit: float) -> int:
        """How many free pages the pool may hold."""
        allowance = (
            int(min(limit * IDLE_SHARE, MOST_IDLE_BYTES)) // self.page_bytes if limit < math.inf else 0
        )
        # A run that has outgrown its place leaves a gap.
        return max(allowance, len(self._pages) // 2 if self.layout.in_runs else 0, 1)

    def _place_for_run(self, run: Sequence[Page], count: int, limit: float) -> int | None:
        """Where `run` and `count` more pages can lie side by side, without too many gaps in the pool."""
        size = len(run) + count
        furthest = max(len(self._taken), len(self._pages) + size + self._idle_allowance(limit))
        if run and _stands_at(run, run[0].index):
            after = run[-1].index + 1
            # A window's run moves along the pool, and from the far end it must start again.
            if after + count <= furthest and not any(self._taken[after : after + count]):
                return run[0].index
        # Room for the neighbour before it, and for itself. All is free past the pool's end.
        gap = bytes(2 * ROOM_PAGES + size + size // 8)
        start = (self._taken + gap).find(gap)
        start += ROOM_PAGES if start > SCRATCH_PAGE + 1 else 0
        return start if start + size <= furthest else None

    def _lowest_free(self, count: int) -> list[int]:
        taken, places = self._taken + bytes(count), [SCRATCH_PAGE]
        for _ in range(count):
            places.append(taken.index(0, places[-1] + 1))
        return places[1:]

    def _grow(self, least: int, limit: float) -> bool:
        """Grows to `least` pages, with some to spare if the device has room for those too."""
        capacities = [least + self._idle_allowance(limit) // 2, least]
        ample = int(min(GROWTH * least, limit / self.page_bytes))
        if self.layout.in_runs and ample > capacities[0]:
            capacities.insert(0, ample)
        for capacity in capacities:
            with suppress(torch.OutOfMemoryError):
                self._reallocate(capacity)
                self._taken += bytes(capacity - len(self._taken))
                return True
        return False

    def _shrink(self) -> None:
        # Runs stay where they are, because the new tensors are written only there.
        capacity = 1 + (max(self._pages, default=0) if self.layout.in_runs else len(self._pages))
        outside = [self._pages[index] for index in sorted(self._pages) if index >= capacity]
        # With no room even for the copy, the pool stays as large as it is.
        with suppress(torch.OutOfMemoryError):
            self._move(outside, self._lowest_free(len(outside)))
            del self._taken[capacity:]
            self._reallocate(capacity)

    @torch.inference_mode()
    def _reallocate(self, capacity: int) -> None:
        self.finish_copies()
        self.version += 1
        runs = consecutive(sorted(self._pages))
        # A layer at a time, so that the old and the new pool are never both held whole.
        for layer, old in self.layers.items():
            new = self._allocate(old[:, :, 0], capacity)
            for first, count in runs if self.layout.in_runs else [(0, max(self._pages, default=0) + 1)]:
                slots = slice(first * self.layout.tokens, (first + count) * self.layout.tokens)
                new[:, :, slots] = old[:, :, slots]
            self.layers[layer] = new
        self._written = set(self._pages)

    def _allocate(self, sample: Tensor, pages: int) -> Tensor:
        kinds, heads, size = sample.shape
        slots = pages * self.layout.tokens
        # A fused kernel loads whole tiles, so it must not meet stray NaN. On a CPU, unwritten memory is free.
        make: Callable[..., Tensor] = partial(unwritten, sample) if sample.is_cpu else sample.new_zeros
        if self.layout.by_token:
            entries = make(kinds, slots, heads, size).transpose(1, 2)
        else:
            entries = make(kinds, heads, slots, size)
        entries[:, :, : self.layout.tokens].zero_()
        return entries

    def _move(self, pages: Sequence[Page], places: Sequence[int]) -> None:
        self.finish_copies()
        self._copy([page.index for page in pages], places)
        self._written.update(places)
        for page, place in zip(pages, places, strict=True):
            self._taken[place], self._pages[place] = 1, page
            left, page.index = page.index, place
            self._taken[left] = 0
            del self._pages[left]

    @torch.inference_mode()
    def _copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if self.layout.in_runs:  # on a CPU, slices are much quicker than indices
            size = self.layout.tokens
            for entries in self.layers.values():
                for source, target in zip(sources, targets, strict=True):
                    entries.narrow(2, target * size, size).copy_(entries.narrow(2, source * size, size))
        elif sources:
            self._copy_by_index(sources, targets)

    def _copy_by_index(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        places = {}
        for entries in self.layers.values():
            if entries.device not in places:
                places[entries.device] = upload([sources, list(targets)], entries.device)
            source, target = places[entries.device]
            by_page = entries.unflatten(2, (-1, self.layout.tokens))
            by_page[:, :, target] = by_page[:, :, source]


def consecutive(indices: Sequence[int]) -> list[tuple[int, int]]:
    """Return the first index and the length of each run of consecutive indices."""
    runs: list[tuple[int, int]] = []
    for index in indices:
        if runs and sum(runs[-1]) == index:
            runs[-1] = runs[-1][0], runs[-1][1] + 1
        else:
            runs.append((index, 1))
    return runs


def _stands_at(run: Sequence[Page], start: int) -> bool:
    return all(page.index == index for index, page in enumerate(run, start))
