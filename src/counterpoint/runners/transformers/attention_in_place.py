"""Attention for a CPU, where a copy costs more than a call: each branch reads its pages where they lie."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from counterpoint.runners.transformers.attention import Attention, AttentionLayer, Span, additive_mask, attend
from counterpoint.runners.transformers.page_pool import DISCARD_SLOT, PageLayout, PagePool, consecutive

# Up to this many new tokens, reading the cache costs more than the arithmetic, so it is not copied.
FEW_TOKENS = 16
# Each run of pages costs a few calls. Past this many, as beams gather them, all but the first are copied.
MAX_RUNS = 4


class InPlaceAttention(Attention):
    """One call for each branch, on views of the pool."""

    layout = PageLayout(tokens=32, in_runs=True)

    def _store(self, stored: Tensor, pool: PagePool, entries: Tensor) -> None:
        """Copies whole runs, which is many times as quick as placing each token."""
        for offset, slot, length in self._once(pool, partial(self._new_runs, pool)):
            stored.narrow(2, slot, length).copy_(entries.narrow(2, offset, length))

    def _new_runs(self, pool: PagePool) -> list[tuple[int, int, int]]:
        """For each stretch of new tokens: its place in the row, its first slot and its length."""
        runs, offset = [], 0
        for slot, length in consecutive(self._new_slots(pool)):
            if slot != DISCARD_SLOT:
                runs.append((offset, slot, length))
            offset += length
        return runs

    def _attend(
        self, layer: AttentionLayer, pool: PagePool, query: Tensor, entries: Tensor, kept: Tensor | None
    ) -> Tensor:
        stored = pool.layers[layer.cached_as]
        sources = stored[:1], stored[1:]
        results = [query.new_empty(1, 0, query.shape[1], query.shape[3])] if kept is not None else []
        spans = self.spans if kept is None else [span.kept_part() for span in self.spans if span.kept]
        for span in spans:
            key = (span.offset, span.length, pool, layer.window, layer.is_chunked)
            runs = self._once(key, partial(_visible_runs, layer, pool, span))
            parts = [(sources[0].narrow(2, *run), sources[1].narrow(2, *run)) for run in runs]
            if span.borrowed:
                own = entries.narrow(2, span.offset, span.length)
                parts.append((own[:1], own[1:]))
            queries = query.narrow(2, span.offset, span.length)
            results.append(self._attend_span(layer, span, queries, parts).transpose(1, 2))
        return torch.cat(results, dim=1)

    def _attend_span(
        self, layer: AttentionLayer, span: Span, query: Tensor, parts: list[tuple[Tensor, Tensor]]
    ) -> Tensor:
        if span.length > FEW_TOKENS and layer.has_kernel:
            causal = span.position == 0 and not span.borrowed and span.length <= (layer.window or span.length)
            mask = None if causal else self._mask(layer, span, 1, query)
            return scaled_dot_product_attention(
                query, *_joined(parts), mask, is_causal=causal, scale=layer.scale, enable_gqa=True
            )
        if len(parts) > MAX_RUNS:
            parts = [parts[0], _joined(parts[1:])]
        repeats = query.shape[1] // parts[0][0].shape[1]
        return attend(
            layer, query, parts, None if span.length == 1 else self._mask(layer, span, repeats, query)
        )

    def _mask(self, layer: AttentionLayer, span: Span, repeats: int, like: Tensor) -> Tensor:
        def make() -> Tensor:
            queries = torch.arange(span.position, span.end, device=like.device)[:, None]
            keys = torch.arange(layer.first_visible(span.position), span.end, device=like.device)
            visible = layer.sees(queries, keys)
            if span.borrowed:
                itself = torch.eye(span.length, dtype=torch.bool, device=like.device)
                visible = torch.cat([(visible & (keys < queries))[:, :-1], itself], dim=1)
            return additive_mask(visible, repeats, like.dtype)

        key = (span.offset, span.length, layer.window, layer.is_chunked, repeats, like.device, like.dtype)
        return self._once(key, make)


def _visible_runs(layer: AttentionLayer, pool: PagePool, span: Span) -> list[tuple[int, int]]:
    """The first slot and the length of each stretch of the pool that a span sees, in the text's order."""
    size, start, end = pool.layout.tokens, layer.first_visible(span.position), span.end - span.borrowed
    position, runs = start - start % size, []
    for index, pages in consecutive(
        span.cache.tables[pool].indices(start // size, pool.layout.pages_for(end))
    ):
        first, last = max(start, position), min(end, position + pages * size)
        if first < last:
            runs.append((index * size + first - position, last - first))
        position += pages * size
    return runs


def _joined(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    if len(parts) == 1:
        return parts[0]
    keys, values = zip(*parts, strict=True)
    return torch.cat(keys, dim=2), torch.cat(values, dim=2)
