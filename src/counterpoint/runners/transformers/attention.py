"""Attention over one packed row, in which each branch sees only its own cache."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from counterpoint.runners.transformers.kv_cache import SegmentedCache

IMPLEMENTATION = "counterpoint_packed"
# Up to this many new tokens, reading the cache costs more than the arithmetic, so it is never copied.
FEW_TOKENS = 16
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

    def first_visible(self, position: int) -> int:
        """Return the earliest position that the token at `position` sees."""
        if not self.window:
            return 0
        return position - position % self.window if self.is_chunked else max(0, position + 1 - self.window)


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

    def mask(self, layer: AttentionLayer, repeats: int, like: Tensor) -> Tensor | None:
        """Return the mask [repeats * count, keys] to add to the scores, or `None` if nothing is hidden.

        It has the device and dtype of `like`, and is made once for all layers of one kind.
        """
        if self.count == 1:
            return None
        key = (layer.window, layer.is_chunked, repeats, like.device, like.dtype)
        if key not in self._masks:
            end = self.position + self.count
            queries = torch.arange(self.position, end, device=like.device)[:, None]
            distance = queries - torch.arange(layer.first_visible(self.position), end, device=like.device)
            reach = queries % layer.window + 1 if layer.window and layer.is_chunked else layer.window or end
            visible = (distance >= 0) & (distance < reach)
            if self.borrowed:
                # The lender's entries for the earlier positions, then the borrower's for this one.
                itself = torch.eye(self.count, dtype=torch.bool, device=like.device)
                visible = torch.cat([(visible & (distance > 0))[:, :-1], itself], dim=1)
            mask = like.new_zeros(visible.shape).masked_fill_(~visible, -math.inf)
            self._masks[key] = mask.repeat(repeats, 1)
        return self._masks[key]


def packed_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, kv heads, tokens, head size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    spans: list[Span],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Attend within each of the `spans`. transformers' layers call this as their attention function."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = AttentionLayer(module.layer_idx, scale, sliding_window, softcap=softcap, sinks=s_aux)
    if getattr(module, "is_kv_shared_layer", False):
        layer = layer._replace(cached_as=_last_storing_layer(module), stores=False)
    if hasattr(module, "attn_temperature_tuning"):
        query, layer = _as_llama_4(module, query, layer, spans)
    return attend_spans(spans, layer, query, torch.cat([key, value])), None


def _last_storing_layer(module: Any) -> int:
    """Gemma 4's last layers read the keys and values of the last layer of their kind that has any."""
    kinds = module.config.layer_types
    storing = range(len(kinds) - module.config.num_kv_shared_layers)
    return max(index for index in storing if kinds[index] == kinds[module.layer_idx])


def _as_llama_4(
    module: Any, query: Tensor, layer: AttentionLayer, spans: list[Span]
) -> tuple[Tensor, AttentionLayer]:
    """Llama 4 states its chunks only in a mask, and scales queries by their places in the pass."""
    if module.config.layer_types[module.layer_idx] == "chunked_attention":
        layer = layer._replace(window=module.config.attention_chunk_size, is_chunked=True)
    if module.attn_temperature_tuning and not module.use_rope:
        in_text = torch.cat([torch.arange(span.position, span.position + span.count) for span in spans])
        places = torch.stack([in_text, torch.arange(len(in_text))])
        wanted, applied = ((places + 1) // module.floor_scale).log1p() * module.attn_scale + 1
        query = (query * (wanted / applied)[:, None].to(query.device)).to(query.dtype)
    return query, layer


def attend_spans(
    spans: list[Span],
    layer: AttentionLayer,
    query: Tensor,  # [1, heads, tokens, head size]
    entries: Tensor,  # [2, kv heads, tokens, head size]: keys, then values
    trimmed: bool = False,
) -> Tensor:
    """Store the new keys and values in each span's cache, and attend to that cache.

    Returns [1, tokens, heads, head size]. With `trimmed`, it has only each span's kept tokens.
    """
    results = [query.new_empty(1, 0, query.shape[1], query.shape[3])] if trimmed else []
    for span in spans:
        new = entries.narrow(2, span.offset, span.count)
        if layer.stores and not span.borrowed:
            span.cache.segments[-1].write(layer.cached_as, span.position, new)
        if trimmed:
            if not span.kept:
                continue
            span = span.kept_part()
        first, end = layer.first_visible(span.position), span.position + span.count
        parts = span.cache.read(layer.cached_as, first, end - span.borrowed)
        if span.borrowed:
            parts.append(new)
        queries = query.narrow(2, span.offset, span.count)
        results.append(_attend(queries, parts, span, layer).transpose(1, 2))
    return torch.cat(results, dim=1)


def _attend(query: Tensor, parts: list[Tensor], span: Span, layer: AttentionLayer) -> Tensor:
    has_kernel = layer.softcap is None and layer.sinks is None
    if span.count > FEW_TOKENS and has_kernel:
        keys, values = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)).split(1)
        causal = span.position == 0 and not span.borrowed and span.count <= (layer.window or span.count)
        mask = None if causal else span.mask(layer, 1, query)
        return scaled_dot_product_attention(
            query, keys, values, mask, is_causal=causal, scale=layer.scale, enable_gqa=True
        )

    # Heads that share keys become extra rows of one head, so that those keys are read once.
    kv_heads = parts[0].shape[1]
    grouped = query.reshape(1, kv_heads, -1, query.shape[-1])
    mask = span.mask(layer, query.shape[1] // kv_heads, query)
    if len(parts) == 1 and has_kernel:
        result = scaled_dot_product_attention(grouped, parts[0][:1], parts[0][1:], mask, scale=layer.scale)
        return result.reshape(query.shape)

    # Scores are large and close together, so half precision would lose their differences.
    grouped = grouped.float() * layer.scale
    sinks = (
        None if layer.sinks is None else layer.sinks.repeat_interleave(span.count).view(1, kv_heads, -1, 1)
    )
    step = max(MAX_SCORES // (kv_heads * (span.position + span.count)), 1)
    if grouped.shape[2] <= step:
        return _attend_in_parts(grouped, parts, mask, layer.softcap, sinks).reshape(query.shape)
    results = []
    for start in range(0, grouped.shape[2], step):
        rows = ..., slice(start, start + step), slice(None)
        some_mask, some_sinks = (None if whole is None else whole[rows] for whole in (mask, sinks))
        results.append(_attend_in_parts(grouped[rows], parts, some_mask, layer.softcap, some_sinks))
    return torch.cat(results, dim=2).reshape(query.shape)


def _attend_in_parts(
    query: Tensor, parts: list[Tensor], mask: Tensor | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attention written out, with float32 scores. `query` is [1, kv heads, rows, head size], and scaled."""
    scores = torch.cat([query @ part[:1].float().mT for part in parts], dim=-1)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores += mask
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        weights = torch.cat([scores, sinks.float()], dim=-1).softmax(-1)[..., :-1]
    shares = weights.to(parts[0].dtype).split([part.shape[2] for part in parts], dim=-1)
    return torch.stack([share @ part[1:] for share, part in zip(shares, parts, strict=True)]).sum(0)


AttentionInterface.register(IMPLEMENTATION, packed_attention)
