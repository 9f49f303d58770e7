"""The runner for CUDA: a paged cache, fused attention, and recorded graphs for decoding steps."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.runners.base import Variant
from counterpoint.runners.transformers.packed import FusedRunner, PackedBatch, on_device
from counterpoint.runners.transformers.paged_attention import Queries, flash_kernel, paged_attention
from counterpoint.runners.transformers.paged_cache import (
    PAGE_TOKENS,
    SCRATCH_PAGE,
    PagedCache,
    PagePool,
    pages_for,
)

GRAPH_TOKENS = 256
PROBE_PAGES = 4


@dataclass(frozen=True)
class Graph:
    """A decoding step of one size. It reads its inputs from these tensors, and its output is overwritten."""

    inputs: Tensor  # [3, tokens]: ids, positions and slots
    queries: Queries
    replay: Callable[[], Tensor]


def paging_obstacle(module: PreTrainedModel) -> str | None:
    """Return why the paged attention kernel cannot run this model here, or `None` if it can."""
    if module.device.type != "cuda" or module.dtype == torch.float32:
        return "its kernel needs CUDA, in bfloat16 or float16"
    try:
        paged = "block_table" in inspect.signature(flash_kernel()).parameters
    except ImportError:
        paged = False
    return None if paged else "this release of torch has no paged attention, which 2.13 has"


class PagedRunner(FusedRunner):
    """The fused pass with one attention kernel for all branches. Its pool takes the whole KV budget."""

    name = "paged"
    lends_caches = False

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__(module)
        decoder = self.decoder
        self._dtype = module.dtype
        self.bytes_per_token = len(decoder.blocks) * 2 * decoder.kv_heads * decoder.head_size
        self.bytes_per_token *= self._dtype.itemsize
        # These kinds of RoPE read positions back from the device, which a graph cannot record.
        rope = (getattr(module.config, "rope_parameters", None) or {}).get("rope_type")
        self._records = rope not in ("dynamic", "longrope")
        self._pool: PagePool | None = None
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._graph_memory: Any = None

    def prepare_self_test(self) -> None:
        """Allocate a small pool, because the budget is not yet known."""
        self._allocate(PROBE_PAGES)

    def finish_self_test(self) -> None:
        """Drop the self-test's pool, and the graphs that point into it."""
        super().finish_self_test()
        self._pool, self._graphs, self._graph_memory = None, {}, None

    def new_cache(self, source: Sequence[int] = (), variant: Variant = None) -> PagedCache:
        """Return an empty cache. The first call allocates the pool, now that the budget is known."""
        return PagedCache(self, self._pool or self._allocate(int(self.budget.limit) // self.cache_bytes(1)))

    def cache_bytes(self, tokens: int) -> int:
        """Return the size of the whole pages that this many tokens need."""
        return pages_for(tokens) * PAGE_TOKENS * self.bytes_per_token

    def _allocate(self, pages: int) -> PagePool:
        decoder = self.decoder
        shape = (len(decoder.blocks), 2, pages + 1, PAGE_TOKENS, decoder.kv_heads, decoder.head_size)
        # The fused kernel loads whole tiles, so stray NaN past a sequence's end must not be there.
        make = torch.zeros if self.device.type == "cuda" else torch.empty
        self._pool = PagePool(make(shape, dtype=self._dtype, device=self.device))
        return self._pool

    def _forward(self, batch: PackedBatch) -> tuple[Tensor, Sequence[Tensor] | None]:
        # Each feed's pages, and the place in the pool of each new token's keys and values.
        tables, slots = [], []
        for feed, start in zip(batch.feeds, batch.starts, strict=True):
            assert isinstance(feed.cache, PagedCache)
            end = start + len(feed.tokens)
            table = [page.index for page in feed.cache.pages[: pages_for(end)]]
            tables.append(table)
            slots += [table[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(start, end)]
        decoding = len(batch.kept) == len(batch.tokens) <= GRAPH_TOKENS
        if decoding and self._records and not batch.wants_states and not batch.adapted():
            return self._replay(batch, tables, slots), None

        counts = [len(feed.tokens) for feed in batch.feeds]
        ends = [start + count for start, count in zip(batch.starts, counts, strict=True)]
        queries = self._queries(counts, ends, tables)
        states: list[Tensor] | None = [] if batch.wants_states else None
        tokens, positions = on_device(batch.tokens, self.device), on_device(batch.positions, self.device)
        trim = batch.trim(self.device)
        attend = partial(self._attend, on_device(slots, self.device), queries, trim.rows if trim else None)
        return self.decoder(tokens, positions, attend, batch.adapted(), trim, states), states

    def _attend(
        self,
        slots: Tensor,
        queries: Queries,
        kept: Tensor | None,
        layer: int,
        query: Tensor,
        entries: Tensor,
        scale: float,
        window: int | None,
        trimmed: bool,
    ) -> Tensor:
        assert self._pool is not None
        pool = self._pool.entries[layer]
        pool.flatten(1, 2).index_copy_(1, slots, entries.transpose(0, 1))
        mixed = paged_attention(query, pool, queries, scale, window).flatten(1)
        return mixed[kept] if trimmed else mixed

    def _queries(
        self, counts: list[int], ends: list[int], tables: list[list[int]], width: int = 0
    ) -> Queries:
        width = width or max(map(len, tables))
        pages = [index for table in tables for index in table + [SCRATCH_PAGE] * (width - len(table))]
        parts = (on_device(part, self.device).int() for part in ([0, *accumulate(counts)], ends, pages))
        bounds, key_counts, flat = parts
        return Queries(bounds, key_counts, flat.view(-1, width), max(counts))

    def _replay(self, batch: PackedBatch, tables: list[list[int]], slots: list[int]) -> Tensor:
        """Each token, a draft's too, is a sequence of its own, so one graph serves any mix of that size."""
        count = len(batch.tokens)
        size, width = _power_of_two(count), _power_of_two(max(map(len, tables)))
        # Padding reads and writes the scratch page.
        padding = [0] * (size - count)
        inputs = on_device(
            [*batch.tokens, *padding, *batch.positions, *padding, *slots, *padding], self.device
        )
        by_token = [table for feed, table in zip(batch.feeds, tables, strict=True) for _ in feed.tokens]
        ends = [position + 1 for position in batch.positions + padding]
        queries = self._queries([1] * size, ends, by_token + [[]] * len(padding), width)

        graph = self._graphs.get((size, width))
        if graph is None:
            inputs = inputs.view(3, size)
            attend = partial(self._attend, inputs[2], queries, None)
            step = partial(self.decoder, inputs[0], inputs[1], attend)
            graph = self._graphs[size, width] = Graph(inputs, queries, self._record(step))
        else:
            graph.inputs.copy_(inputs.view(3, size))
            graph.queries.key_counts.copy_(queries.key_counts)
            graph.queries.pages.copy_(queries.pages)
        return graph.replay()[:count].clone()

    def _record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record `step` as a CUDA graph, and return a function that replays it."""
        self._graph_memory = self._graph_memory or torch.cuda.graph_pool_handle()
        with torch.cuda.device(self.device):
            # Kernels set themselves up on first use, which must not be recorded. A step can be repeated.
            step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._graph_memory):
                logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
