"""The runner for CUDA: a paged cache, fused attention, and recorded graphs for decoding steps."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.runners.transformers.packed import FusedRunner, Row, on_device
from counterpoint.runners.transformers.paged_attention import Queries, flash_kernel, paged_attention
from counterpoint.runners.transformers.paged_cache import (
    PAGE_TOKENS,
    SCRATCH_PAGE,
    PagedCache,
    Pool,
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
    if module.device.type == "cpu":
        return None
    if module.device.type != "cuda" or module.dtype == torch.float32:
        return "its kernel needs CUDA, in bfloat16 or float16"
    try:
        paged = "block_table" in inspect.signature(flash_kernel()).parameters
    except ImportError:
        paged = False
    return None if paged else "this release of torch has no paged attention, which 2.13 has"


class PagedRunner(FusedRunner):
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
        self._pool: Pool | None = None
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._graph_memory = torch.cuda.graph_pool_handle() if self.device.type == "cuda" else None

    def measure(self) -> None:
        self._allocate(PROBE_PAGES)

    def reset(self) -> None:
        super().reset()
        self._pool, self._graphs = None, {}
        self._graph_memory = torch.cuda.graph_pool_handle() if self.device.type == "cuda" else None

    def new_cache(self, source: Sequence[int] = ()) -> PagedCache:
        # Allocated on first use, when the budget is known.
        return PagedCache(self, self._pool or self._allocate(int(self.budget.limit) // self.cache_bytes(1)))

    def cache_bytes(self, tokens: int) -> int:
        return pages_for(tokens) * PAGE_TOKENS * self.bytes_per_token

    def _allocate(self, pages: int) -> Pool:
        decoder = self.decoder
        shape = (len(decoder.blocks), 2, pages + 1, PAGE_TOKENS, decoder.kv_heads, decoder.head_size)
        # The fused kernel loads whole tiles, so stray NaN past a sequence's end must not be there.
        make = torch.zeros if self.device.type == "cuda" else torch.empty
        self._pool = Pool(make(shape, dtype=self._dtype, device=self.device))
        return self._pool

    def _forward(self, row: Row) -> tuple[Tensor, Sequence[Tensor] | None]:
        tables, slots = [], []
        for feed, start in zip(row.feeds, row.starts, strict=True):
            assert isinstance(feed.cache, PagedCache)
            end = start + len(feed.tokens)
            tables.append([page.index for page in feed.cache.pages[: pages_for(end)]])
            slots += [
                tables[-1][at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(start, end)
            ]
        decoding = len(row.kept) == len(row.tokens) <= GRAPH_TOKENS
        if decoding and self._records and not row.wants_states and not row.adapted():
            return self._replay(row, tables, slots), None

        counts = [len(feed.tokens) for feed in row.feeds]
        ends = [start + count for start, count in zip(row.starts, counts, strict=True)]
        attend = partial(self._attend, on_device(slots, self.device), self._queries(counts, ends, tables))
        states: list[Tensor] | None = [] if row.wants_states else None
        tokens, positions = on_device(row.tokens, self.device), on_device(row.positions, self.device)
        trim = row.trim(self.device)
        attend = partial(attend, trim.rows if trim else None)
        return self.decoder(tokens, positions, attend, row.adapted(), trim, states), states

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

    def _replay(self, row: Row, tables: list[list[int]], slots: list[int]) -> Tensor:
        """Each token, a draft's too, is a sequence of its own, so one graph serves any mix of that size."""
        count = len(row.tokens)
        size, width = _power_of_two(count), _power_of_two(max(map(len, tables)))
        # Padding reads and writes the scratch page.
        padding = [0] * (size - count)
        inputs = on_device([*row.tokens, *padding, *row.positions, *padding, *slots, *padding], self.device)
        by_token = [table for feed, table in zip(row.feeds, tables, strict=True) for _ in feed.tokens]
        ends = [position + 1 for position in row.positions + padding]
        queries = self._queries([1] * size, ends, by_token + [[]] * len(padding), width)

        graph = self._graphs.get((size, width))
        if graph is None:
            graph = self._graphs[size, width] = self._record(inputs.view(3, size), queries)
        else:
            graph.inputs.copy_(inputs.view(3, size))
            graph.queries.key_counts.copy_(queries.key_counts)
            graph.queries.pages.copy_(queries.pages)
        return graph.replay()[:count].clone()

    def _record(self, inputs: Tensor, queries: Queries) -> Graph:
        def step() -> Tensor:
            return self.decoder(inputs[0], inputs[1], partial(self._attend, inputs[2], queries, None))

        if self.device.type != "cuda":
            return Graph(inputs, queries, step)
        with torch.cuda.device(self.device):
            # Kernels set themselves up on first use, which must not be recorded. A step can be repeated.
            step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._graph_memory):
                logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return Graph(inputs, queries, replay)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
