"""Attention over one packed row, in which each branch sees only its own cache.

Every kind of device has the same paged cache, and its own subclass of `Attention` to read it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from counterpoint.runners.transformers.kv_cache import PagedCache
from counterpoint.runners.transformers.page_pool import DISCARD_SLOT, PageLayout, PagePool
from counterpoint.transfers import upload

T = TypeVar("T")

# Where scores are written out, at most this many are held at once.
MAX_SCORES = 2**25


class AttentionLayer(NamedTuple):
    """How one layer attends."""

    cached_as: int
    """The index under which its keys and values are cached."""
    scale: float
    window: int | None = None
    """The most positions that a token sees, its own included."""
    is_chunked: bool = False
    """Whether the text is cut into windows, as in Llama 4. Otherwise the window slides."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of a key that has no value, as in gpt-oss."""
    stores: bool = True
    """False for a layer that reads an earlier layer's keys and values, as in Gemma 4."""
    is_latent: bool = False
    """Whether all heads share one entry for each token, which is both key and value, as in DeepSeek-V3."""

    @property
    def has_kernel(self) -> bool:
        """Whether torch's fused kernels can compute it."""
        return self.softcap is None and self.sinks is None

    def first_visible(self, position: int) -> int:
        """Return the earliest position that the token at `position` sees."""
        if not self.window:
            return 0
        return position - position % self.window if self.is_chunked else max(0, position + 1 - self.window)

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return whether a token at each position of `queries` sees the one at that position of `keys`."""
        if not self.window:
            return keys <= queries
        first = queries - queries % self.window if self.is_chunked else queries + 1 - self.window
        return (keys >= first) & (keys <= queries)


class Span(NamedTuple):
    """One branch's tokens in the packed row."""

    cache: PagedCache
    offset: int
    """Where they start in the row."""
    length: int
    position: int
    """Where they start in the branch's text."""
    borrowed: bool
    """Whether the cache is another branch's. A token then sees that branch's earlier entries, and its own."""
    kept: int
    """How many of its last tokens need logits."""

    @property
    def end(self) -> int:
        """The length of the branch's text after this pass."""
        return self.position + self.length

    def part(self, start: int, end: int) -> Span:
        """Return the span of its tokens from `start` to `end`."""
        kept = max(end - max(start, self.length - self.kept), 0)
        return Span(self.cache, self.offset + start, end - start, self.position + start, self.borrowed, kept)

    def kept_part(self) -> Span:
        """Return the span of only the tokens that need logits."""
        return self.part(self.length - self.kept, self.length)


class Attention(ABC):
    """The attention of one pass over `spans`. `pools` has the pool of each layer that stores entries."""

    layout: ClassVar[PageLayout]

    def __init__(self, spans: Sequence[Span], pools: Mapping[int, PagePool]) -> None:
        self.spans = spans
        self._pools = pools
        self._made: dict[Hashable, Any] = {}

    def __call__(
        self,
        layer: AttentionLayer,
        query: Tensor,  # [1, heads, tokens, head size]
        entries: Tensor,  # [2, kv heads, tokens, head size]: keys, then values. See also `is_latent`.
        kept: Tensor | None = None,
    ) -> Tensor:
        """Store the new keys and values in each span's cache, and attend to that cache.

        Returns [1, tokens, heads, head size]. `kept` may have the places of the spans' kept tokens, and then
        only their rows are returned.
        """
        pool = self._pools[layer.cached_as]
        stored = pool.layers[layer.cached_as]
        if layer.stores:
            self._store(stored, pool, entries)
        elif stored.device != query.device:
            # The layer whose cache it reads is on another device. The query is far smaller than that cache.
            mixed = self._attend(layer, pool, query.to(stored.device), entries.to(stored.device), kept)
            return mixed.to(query.device)
        return self._attend(layer, pool, query, entries, kept)

    def _store(self, stored: Tensor, pool: PagePool, entries: Tensor) -> None:
        stored[:, :, self._slots(pool, entries.device)] = entries

    @abstractmethod
    def _attend(
        self, layer: AttentionLayer, pool: PagePool, query: Tensor, entries: Tensor, kept: Tensor | None
    ) -> Tensor:
        """The second half of a call, once the entries are in the pool."""

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What is the same for all layers of a kind is worked out for the first of them."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def _slots(self, pool: PagePool, device: torch.device) -> Tensor:
        return self._once((pool, device), lambda: upload(self._new_slots(pool), device))

    def _new_slots(self, pool: PagePool) -> list[int]:
        """Where each token of the row is stored."""
        slots: list[int] = []
        for span in self.spans:
            table = span.cache.tables[pool]
            slots += [DISCARD_SLOT] * span.length if span.borrowed else table.slots(span.position, span.end)
        return slots


def additive_mask(visible: Tensor, repeats: int, dtype: torch.dtype) -> Tensor:
    """Turn booleans [..., tokens, keys] into what to add to the scores [..., repeats * tokens, keys]."""
    mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)
    return torch.cat([mask] * repeats, dim=-2)


def attend(
    layer: AttentionLayer, query: Tensor, parts: Sequence[tuple[Tensor, Tensor]], mask: Tensor | None
) -> Tensor:
    """Attend to keys and values that come in `parts`, each [batch, kv heads, keys, head size].

    `query` is [batch, heads, tokens, head size], and so is the result. Heads that share keys become more rows
    of one head, so that those keys are read once. `mask` has a row for each of those.
    """
    batch, kv_heads = parts[0][0].shape[:2]
    grouped = query.reshape(batch, kv_heads, -1, query.shape[-1])
    if len(parts) == 1 and layer.has_kernel:
        return scaled_dot_product_attention(grouped, *parts[0], mask, scale=layer.scale).reshape(query.shape)

    # Scores are large and close together, so half precision would lose their differences.
    grouped = grouped.float() * layer.scale
    sinks = None
    if layer.sinks is not None:
        sinks = layer.sinks.float()[:, None].expand(batch, -1, query.shape[2]).reshape(batch, kv_heads, -1, 1)
    step = max(MAX_SCORES // (batch * kv_heads * sum(keys.shape[2] for keys, _ in parts)), 1)
    if grouped.shape[2] <= step:
        return _written_out(grouped, parts, mask, layer.softcap, sinks).reshape(query.shape)
    results = []
    for start in range(0, grouped.shape[2], step):
        rows = ..., slice(start, start + step), slice(None)
        some_mask, some_sinks = (None if whole is None else whole[rows] for whole in (mask, sinks))
        results.append(_written_out(grouped[rows], parts, some_mask, layer.softcap, some_sinks))
    return torch.cat(results, dim=2).reshape(query.shape)


def _written_out(
    query: Tensor,  # [batch, kv heads, rows, head size], scaled and in float32
    parts: Sequence[tuple[Tensor, Tensor]],
    mask: Tensor | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    scores = torch.cat([query @ keys.float().mT for keys, _ in parts], dim=-1)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores += mask
    weights = (
        scores.softmax(-1) if sinks is None else torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    )
    shares = weights.to(parts[0][1].dtype).split([keys.shape[2] for keys, _ in parts], dim=-1)
    return torch.stack([share @ values for share, (_, values) in zip(shares, parts, strict=True)]).sum(0)
