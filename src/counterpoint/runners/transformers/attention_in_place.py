"""Attention for a CPU, where a copy costs more than a call: each branch reads its pages where they lie."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from counterpoint.runners.transformers.attention import Attention, AttentionLayer, Span, additive_mask, attend
from counterpoint.runners.transformers.page_pool import DISCARD_SLOT, PageLayout, PagePool, consecutive

# Up to this many new tokens, reading the cache costs more than the arithmetic, so it is not copied.
FEW_TOKENS = 16
# The kernel scores many keys that a token cannot see. A prompt is read in pieces, each given only its keys.
PIECE_TOKENS = 192
# A longer span stays whole. It would gain little, and from a text's start it then needs no mask.
LONGEST_IN_PIECES = 2048
# Each run of pages costs a few calls. Past this many, as beams gather them, all but the first are copied.
MAX_RUNS = 4
# Branches that begin with at least this many of the same slots read them together.
WORTH_SHARING = 128
# Copying keys and values, and then reading the copy, takes as long as this many reads.
READS_FOR_A_COPY = 3

Run = tuple[int, int]
"""A stretch of a pool: its first slot and its length."""
Parts = list[tuple[Tensor, Tensor]]


class _Group(NamedTuple):
    """Spans that all see the run `shared`, each with the runs that it sees after that."""

    shared: Run
    members: dict[Span, list[Run]]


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
        sources = stored[:1], stored[-1:]
        key = (pool, layer.window, layer.is_chunked, layer.has_kernel, kept is None)
        runs_of, groups = self._once(key, partial(self._plan, layer, pool, query, kept is not None))
        found: dict[Span, Tensor] = {}
        for group in groups:
            found.update(self._attend_group(layer, group, query, sources))
        results = [query.new_empty(1, 0, query.shape[1], query.shape[3])] if kept is not None else []
        for span, runs in runs_of.items():
            if span not in found:
                parts = _views(sources, runs)
                if span.borrowed:
                    own = entries.narrow(2, span.offset, span.length)
                    parts.append((own[:1], own[-1:]))
                found[span] = self._attend_span(layer, span, query.narrow(2, span.offset, span.length), parts)
            results.append(found[span].transpose(1, 2))
        return torch.cat(results, dim=1)

    def _plan(
        self, layer: AttentionLayer, pool: PagePool, query: Tensor, only_kept: bool
    ) -> tuple[dict[Span, list[Run]], list[_Group]]:
        """The runs that each span sees, in the row's order, and which spans share their first."""
        spans = [span.kept_part() for span in self.spans if span.kept] if only_kept else self.spans
        runs_of = {piece: _visible_runs(layer, pool, piece) for span in spans for piece in _pieces(span)}
        # In half precision, joining two results would round twice.
        can_share = layer.has_kernel and not layer.window and query.is_cpu and query.dtype == torch.float32
        return runs_of, list(_groups(runs_of)) if can_share else []

    def _attend_group(
        self, layer: AttentionLayer, group: _Group, query: Tensor, sources: tuple[Tensor, Tensor]
    ) -> Iterator[tuple[Span, Tensor]]:
        """Reads the shared run once for all members, and weighs that against what each finds in its own."""
        kv_heads, size = sources[0].shape[1], query.shape[3]
        repeats = query.shape[1] // kv_heads
        queries, own = [], []
        for span, runs in group.members.items():
            queries.append(query.narrow(2, span.offset, span.length).reshape(1, kv_heads, -1, size))
            mask = None if span.length == 1 else self._mask(layer, span, repeats, query)[:, group.shared[1] :]
            own.append(_with_log_total(layer, queries[-1], _joined(_views(sources, runs)), mask))
        (shared,) = _views(sources, [group.shared])
        from_shared, shared_total = _with_log_total(layer, torch.cat(queries, dim=2), shared, None)
        from_own, own_total = (torch.cat(column, dim=2) for column in zip(*own, strict=True))
        mixed = from_shared.lerp(from_own, (own_total - shared_total).sigmoid()[..., None])
        for span, rows in zip(
            group.members, mixed.split([len(part[0, 0]) for part in queries], 2), strict=True
        ):
            yield span, rows.reshape(1, -1, span.length, size)

    def _attend_span(self, layer: AttentionLayer, span: Span, query: Tensor, parts: Parts) -> Tensor:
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


def _pieces(span: Span) -> list[Span]:
    if not PIECE_TOKENS < span.length <= LONGEST_IN_PIECES:
        return [span]
    return [
        span.part(start, min(start + PIECE_TOKENS, span.length))
        for start in range(0, span.length, PIECE_TOKENS)
    ]


def _groups(runs_of: dict[Span, list[Run]]) -> Iterator[_Group]:
    """The short spans whose texts begin with the same pages, as beams and questions on one document do."""
    by_slot: dict[int, list[Span]] = defaultdict(list)
    for span, runs in runs_of.items():
        if (
            span.length <= FEW_TOKENS
            and not span.borrowed
            and min(runs[0][1], span.position) >= WORTH_SHARING
        ):
            by_slot[runs[0][0]].append(span)
    for slot, spans in by_slot.items():
        length = min(min(runs_of[span][0][1], span.position) for span in spans)
        members = {}
        for span in spans:
            (_, first_length), *later = runs_of[span]
            own = [(slot + length, first_length - length), *later] if first_length > length else later
            # A member's own runs are copied into one, which must cost less than sharing saves.
            if len(own) == 1 or READS_FOR_A_COPY * sum(size for _, size in own) <= length:
                members[span] = own
        if len(members) > 1:
            yield _Group((slot, length), members)


def _with_log_total(
    layer: AttentionLayer, query: Tensor, part: tuple[Tensor, Tensor], mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Attention's result, and the log of each row's summed weights, which only this private call returns."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    result: tuple[Tensor, Tensor] = kernel(query, *part, attn_mask=mask, scale=layer.scale)
    return result


def _views(sources: tuple[Tensor, Tensor], runs: Sequence[Run]) -> Parts:
    return [(sources[0].narrow(2, *run), sources[1].narrow(2, *run)) for run in runs]


def _visible_runs(layer: AttentionLayer, pool: PagePool, span: Span) -> list[Run]:
    """The runs that a span sees, in the text's order."""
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


def _joined(parts: Parts) -> tuple[Tensor, Tensor]:
    if len(parts) == 1:
        return parts[0]
    keys, values = zip(*parts, strict=True)
    return torch.cat(keys, dim=2), torch.cat(values, dim=2)
