"""Attention for any accelerator, where each call costs much: all pages are gathered into one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from counterpoint.runners.transformers.attention import Attention, AttentionLayer, Span, additive_mask, attend
from counterpoint.runners.transformers.page_pool import SCRATCH_PAGE, ZERO_SLOT, PageLayout, PagePool
from counterpoint.transfers import upload

# A batch is padded to its longest span, so spans go together only up to the same of these lengths.
SPAN_CLASSES = (16, 64, 256)
# The most keys, padding included, that one batch of several spans gathers. It bounds the copy's memory.
MAX_GATHERED = 2**18
# Apple's GPUs compile a kernel for each shape, and their attention misreads tensors that are not contiguous.
MPS_DEVICES = ("mps",)


@dataclass(frozen=True)
class Batch:
    """Spans that attend in one call, as indices on the device."""

    slots: Tensor  # [spans, keys]: the pool's slots that each sees
    tokens: Tensor  # [spans, queries]: the row's tokens. A short span repeats its last.
    mask: Tensor  # [spans, 1, repeats * queries, keys]
    repeats: int
    """How many heads attend as the rows of one."""
    borrowed: bool


@dataclass(frozen=True)
class Batches:
    """All spans of a pass. `order` [tokens] finds each token among the batches' results, laid end to end."""

    batches: list[Batch]
    order: Tensor


class GatheredAttention(Attention):
    """One call for all branches that decode, and a few more for any prompts."""

    layout = PageLayout(tokens=32)

    def _attend(
        self, layer: AttentionLayer, pool: PagePool, query: Tensor, entries: Tensor, kept: Tensor | None
    ) -> Tensor:
        repeats = query.shape[1] // entries.shape[1]
        key = (pool, layer.window, layer.is_chunked, layer.is_latent, repeats, query.device, query.dtype)
        plan = self._once(key, lambda: _plan(self.spans, layer, pool, repeats, query))
        results = []
        for batch in plan.batches:
            # [2, kv heads, spans, keys, head size]
            gathered = pool.layers[layer.cached_as][:, :, batch.slots]
            if batch.borrowed:
                gathered = torch.cat([gathered, entries[:, :, batch.tokens]], dim=3)
            gathered = gathered.transpose(1, 2).expand(-1, -1, query.shape[1] // batch.repeats, -1, -1)
            queries = query[0][:, batch.tokens].transpose(0, 1)
            if query.device.type in MPS_DEVICES:
                gathered, queries = gathered.contiguous(), queries.contiguous()
            mixed = attend(layer, queries, [(gathered[0], gathered[-1])], batch.mask)
            results.append(mixed.transpose(1, 2).flatten(0, 1))
        joined = results[0] if len(results) == 1 else torch.cat(results)
        return joined[plan.order if kept is None else plan.order[kept]][None]


def _plan(
    spans: Sequence[Span], layer: AttentionLayer, pool: PagePool, repeats: int, like: Tensor
) -> Batches:
    batches, order, done = [], [0] * sum(span.length for span in spans), 0
    for group in _groups(spans, layer):
        batches.append(_batch(group, layer, pool, repeats, like))
        rows, queries = batches[-1].tokens.shape
        for row, span in enumerate(group):
            start = done + row * queries
            order[span.offset : span.offset + span.length] = range(start, start + span.length)
        done += rows * queries
    return Batches(batches, upload(order, like.device))


def _groups(spans: Sequence[Span], layer: AttentionLayer) -> list[list[Span]]:
    def kind(span: Span) -> tuple[bool, int]:
        return span.borrowed, sum(span.length > longest for longest in SPAN_CLASSES)

    def keys(span: Span) -> int:
        return span.end - layer.first_visible(span.position)

    groups: list[list[Span]] = []
    for _, alike in groupby(sorted(spans, key=lambda span: (kind(span), -keys(span))), kind):
        groups.append([])
        for span in alike:
            if groups[-1] and (len(groups[-1]) + 1) * keys(groups[-1][0]) > MAX_GATHERED:
                groups.append([])
            groups[-1].append(span)
    return groups


def _batch(spans: Sequence[Span], layer: AttentionLayer, pool: PagePool, repeats: int, like: Tensor) -> Batch:
    size, device = pool.layout.tokens, like.device
    firsts = [layer.first_visible(span.position) // size for span in spans]
    tables = [
        span.cache.tables[pool].indices(first, pool.layout.pages_for(span.end))
        for span, first in zip(spans, firsts, strict=True)
    ]
    width = _rounded_up(max(map(len, tables)))
    rows = [
        [
            span.offset,
            span.position,
            span.length - 1,
            first * size,
            *table,
            *[SCRATCH_PAGE] * (width - len(table)),
        ]
        for span, first, table in zip(spans, firsts, tables, strict=True)
    ]
    longest, on_mps = max(span.length for span in spans), device.type in MPS_DEVICES
    if on_mps:
        rows += rows[-1:] * (_rounded_up(len(rows)) - len(rows))
        longest = _rounded_up(longest)
    offsets, positions, lasts, starts, pages = upload(rows, device).split([1, 1, 1, 1, width], 1)

    places = torch.arange(longest, device=device)
    steps = torch.minimum(places, lasts)  # [spans, queries]
    queries = (positions + steps)[:, :, None]
    keys = starts + torch.arange(width * size, device=device)  # [spans, keys]
    slots = (pages[:, :, None] * size + torch.arange(size, device=device)).flatten(1)
    # A slot past a text's end may hold anything, and a mask does not hide NaN.
    slots = slots.masked_fill(keys > positions + lasts, ZERO_SLOT)
    visible = layer.sees(queries, keys[:, None])
    if spans[0].borrowed:
        visible = torch.cat([visible & (keys[:, None] < queries), steps[:, :, None] == places], dim=2)
    if layer.is_latent and longest > SPAN_CLASSES[0] and not on_mps:
        repeats = 1  # or each of up to 128 heads would take a copy of a prompt's mask
    mask = additive_mask(visible[:, None], repeats, like.dtype)
    return Batch(slots, offsets + steps, mask, repeats, spans[0].borrowed)


def _rounded_up(size: int) -> int:
    """Within a quarter of `size`. Some kernels are compiled or planned again for each shape."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step
