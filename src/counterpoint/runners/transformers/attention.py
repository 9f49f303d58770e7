"""Attention over one packed row, in which each branch sees only its own cache."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from counterpoint.runners.transformers.kv_cache import SegmentedCache

IMPLEMENTATION = "counterpoint_packed"
# Up to this many new tokens, reading the cache costs more than the arithmetic, so it is never copied.
FEW_TOKENS = 16


@dataclass
class Span:
    """One branch's tokens in the packed row."""

    cache: SegmentedCache
    offset: int
    """Where they start in the row."""
    count: int
    position: int
    """Where they start in the branch's text."""
    borrowed: bool
    """Whether the cache is another branch's, which is read and not written."""
    kept: int
    """How many of its last tokens need logits."""
    _masks: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    def kept_part(self) -> Span:
        """Return the span of only the tokens that need logits."""
        skip = self.count - self.kept
        return Span(self.cache, self.offset + skip, self.kept, self.position + skip, self.borrowed, self.kept)

    def first_visible(self, window: int | None) -> int:
        """Return the earliest position that its first token sees under a sliding `window`."""
        return max(0, self.position + 1 - window) if window else 0

    def mask(self, window: int | None, repeats: int, like: Tensor) -> Tensor | None:
        """Return the mask [repeats * count, keys] to add to the scores, or `None` if nothing is hidden.

        It has the device and dtype of `like`, and is made once for all layers of one kind.
        """
        if self.count == 1:
            return None
        key = (window, repeats, like.device, like.dtype)
        if key not in self._masks:
            end = self.position + self.count
            queries = torch.arange(self.position, end, device=like.device)[:, None]
            distance = queries - torch.arange(self.first_visible(window), end, device=like.device)
            visible = (distance >= 0) & (distance < (window or end))
            if self.borrowed:
                # The lender's entries for the earlier positions, then the borrower's for this one.
                itself = torch.eye(self.count, dtype=torch.bool, device=like.device)
                visible = torch.cat([(visible & (distance > 0))[:, :-1], itself], dim=1)
            mask = like.new_zeros(visible.shape).masked_fill_(~visible, -math.inf)
            self._masks[key] = mask.repeat(repeats, 1)
        return self._masks[key]


def packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, kv heads, tokens, head size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    spans: list[Span],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Attend within each of the `spans`. transformers' layers call this as their attention function."""
    layer: int = module.layer_idx  # type: ignore[assignment]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attend_spans(spans, layer, query, torch.cat([key, value]), scale, sliding_window, softcap), None


def attend_spans(
    spans: list[Span],
    layer: int,
    query: Tensor,  # [1, heads, tokens, head size]
    entries: Tensor,  # [2, kv heads, tokens, head size]: keys, then values
    scale: float,
    window: int | None,
    softcap: float | None,
    trimmed: bool = False,
) -> Tensor:
    """Store the new keys and values in each span's cache, and attend to that cache.

    Returns [1, tokens, heads, head size]. With `trimmed`, it has only each span's kept tokens.
    """
    results = [query.new_empty(1, 0, query.shape[1], query.shape[3])] if trimmed else []
    for span in spans:
        new = entries.narrow(2, span.offset, span.count)
        if not span.borrowed:
            span.cache.segments[-1].write(layer, span.position, new)
        if trimmed:
            if not span.kept:
                continue
            span = span.kept_part()
        first, end = span.first_visible(window), span.position + span.count
        parts = span.cache.read(layer, first, end - span.borrowed)
        if span.borrowed:
            parts.append(new)
        queries = query.narrow(2, span.offset, span.count)
        results.append(_attend(queries, parts, span, window, scale, softcap).transpose(1, 2))
    return torch.cat(results, dim=1)


def _attend(
    query: Tensor, parts: list[Tensor], span: Span, window: int | None, scale: float, softcap: float | None
) -> Tensor:
    if span.count > FEW_TOKENS and softcap is None:
        keys, values = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)).split(1)
        causal = span.position == 0 and not span.borrowed and span.count <= (window or span.count)
        mask = None if causal else span.mask(window, 1, query)
        return scaled_dot_product_attention(
            query, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=True
        )

    # Heads that share keys become extra rows of one head, so that those keys are read once.
    kv_heads = parts[0].shape[1]
    grouped = query.reshape(1, kv_heads, -1, query.shape[-1])
    mask = span.mask(window, query.shape[1] // kv_heads, query)
    if len(parts) == 1 and softcap is None:
        result = scaled_dot_product_attention(grouped, parts[0][:1], parts[0][1:], mask, scale=scale)
    elif len(parts) == 1:
        result = _attend_in_parts(grouped * scale, parts, mask, softcap)
    else:
        # Scores are large and close together, so half precision would lose their differences.
        result = _attend_in_parts(grouped.float() * scale, parts, mask, softcap)
    return result.reshape(query.shape)


def _attend_in_parts(
    query: Tensor, parts: list[Tensor], mask: Tensor | None, softcap: float | None
) -> Tensor:
    """Attention written out. The scores are computed in the dtype of `query`."""
    scores = torch.cat([query @ part[:1].to(query.dtype).mT for part in parts], dim=-1)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores += mask
    weights = scores.softmax(-1, dtype=torch.float32).to(parts[0].dtype)
    shares = weights.split([part.shape[2] for part in parts], dim=-1)
    return torch.stack([share @ part[1:] for share, part in zip(shares, parts, strict=True)]).sum(0)


AttentionInterface.register(IMPLEMENTATION, packed_attention)
