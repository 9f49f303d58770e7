"""Puts our attention in the place of transformers' own, inside a model's forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from counterpoint.runners.transformers.attention import Attention, AttentionLayer, Span
from counterpoint.runners.transformers.latent import attend_to_latents, is_latent

IMPLEMENTATION = "counterpoint_packed"


def packed_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, kv heads, tokens, head size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Hand a layer to the pass's `attention`. transformers' layers call this to attend."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = AttentionLayer(module.layer_idx, scale, sliding_window, softcap=softcap, sinks=s_aux)
    if is_latent(module):
        return attend_to_latents(module, attention, layer, query, key, value), None
    if getattr(module, "is_kv_shared_layer", False):
        layer = layer._replace(cached_as=_last_storing_layer(module), stores=False)
    if hasattr(module, "attn_temperature_tuning"):
        query, layer = _as_llama_4(module, query, layer, attention.spans)
    return attention(layer, query, torch.cat([key, value])), None


def _last_storing_layer(module: Any) -> int:
    """Gemma 4's last layers read the keys and values of the last layer of their kind that has any."""
    kinds = module.config.layer_types
    storing = range(len(kinds) - module.config.num_kv_shared_layers)
    return max(index for index in storing if kinds[index] == kinds[module.layer_idx])


def _as_llama_4(
    module: Any, query: Tensor, layer: AttentionLayer, spans: Sequence[Span]
) -> tuple[Tensor, AttentionLayer]:
    """Llama 4 states its chunks only in a mask, and scales queries by their places in the pass."""
    if module.config.layer_types[module.layer_idx] == "chunked_attention":
        layer = layer._replace(window=module.config.attention_chunk_size, is_chunked=True)
    if module.attn_temperature_tuning and not module.use_rope:
        in_text = torch.cat([torch.arange(span.position, span.end) for span in spans])
        places = torch.stack([in_text, torch.arange(len(in_text))])
        wanted, applied = ((places + 1) // module.floor_scale).log1p() * module.attn_scale + 1
        query = (query * (wanted / applied)[:, None].to(query.device)).to(query.dtype)
    return query, layer


AttentionInterface.register(IMPLEMENTATION, packed_attention)
