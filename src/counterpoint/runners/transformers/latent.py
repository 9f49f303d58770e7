"""Multi-head latent attention, as in DeepSeek-V3, computed on the latents that transformers caches too.

A layer's `kv_b_proj` expands one latent into every head's key and value, which are 71 times its size in
DeepSeek-V3. That map is linear. So its keys' half is applied to the queries and its values' half to the
result, and all heads attend to one cached vector for each token.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from counterpoint.runners.transformers.attention import Attention, AttentionLayer


def is_latent(module: nn.Module) -> bool:
    """Return whether this module is a layer of latent attention."""
    return hasattr(module, "kv_b_proj")


def latent_layers(model: nn.Module) -> list[Any]:
    """Return the model's layers of latent attention. Most models have none."""
    return list(filter(is_latent, model.modules()))


@contextmanager
def unexpanded(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Inside this block, the layers hand attention their latents as keys, and their rotary keys as values."""
    try:
        for layer in layers:
            vars(layer)["expand_kv"] = lambda latents, rotary_keys: (latents, rotary_keys)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("expand_kv", None)


def attend_to_latents(
    module: Any,
    attention: Attention,
    layer: AttentionLayer,
    query: Tensor,  # [1, heads, tokens, plain size + rotary size]
    latents: Tensor,  # [1, 1, tokens, latent size]
    rotary_keys: Tensor,  # [1, 1, tokens, rotary size]
) -> Tensor:
    """Store the new latents and attend to each span's. Returns [1, tokens, heads, value size]."""
    plain_size, latent_size = module.qk_nope_head_dim, latents.shape[-1]
    by_head = _matrix(module.kv_b_proj, latents).unflatten(0, (query.shape[1], -1))
    to_keys, to_values = by_head[:, :plain_size], by_head[:, plain_size:]
    query = torch.cat([query[..., :plain_size] @ to_keys, query[..., plain_size:]], dim=-1)
    entries = torch.cat([latents, rotary_keys], dim=-1)
    mixed = attention(layer._replace(is_latent=True), query, entries)[..., :latent_size]
    values: Tensor = mixed.transpose(1, 2) @ to_values.mT
    return values.transpose(1, 2)


def _matrix(projection: nn.Module, inputs: Tensor) -> Tensor:
    """What a layer with no bias multiplies by, as [outputs, inputs]."""
    is_wrapped = bool(projection._forward_hooks) or "forward" in vars(projection)
    if type(projection) is nn.Linear and type(projection.weight) is nn.Parameter and not is_wrapped:
        return projection.weight
    # It is adapted, quantised or placed by accelerate, so only a call gives the matrix.
    columns: Tensor = projection(torch.eye(inputs.shape[-1], dtype=inputs.dtype, device=inputs.device))
    return columns.T
