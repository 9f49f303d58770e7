"""Variable-length attention over a paged cache: one fused kernel for all branches of a pass."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from counterpoint.runners.transformers.paged_cache import PAGE_TOKENS


@dataclass(frozen=True)
class Queries:
    """Runs of queries, each of which ends at its sequence's last key. The tensors are int32."""

    bounds: Tensor  # [sequences + 1]
    key_counts: Tensor  # [sequences]
    pages: Tensor  # [sequences, most pages]
    longest: int


def paged_attention(
    query: Tensor, pool: Tensor, queries: Queries, scale: float, window: int | None
) -> Tensor:
    """`query` is [tokens, heads, head size], and `pool` [2, pages, PAGE_TOKENS, kv heads, head size]."""
    kernel = flash_kernel() if query.is_cuda else portable_kernel
    result: Tensor = kernel(
        query,
        pool[0],
        pool[1],
        queries.bounds,
        None,
        queries.longest,
        queries.pages.shape[1] * PAGE_TOKENS,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=True,
        seqused_k=queries.key_counts,
        block_table=queries.pages,
    )
    return result


def flash_kernel() -> Callable[..., Any]:
    # Imported late: it is slow to import, and older releases of torch lack it.
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn


def portable_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: None,
    max_q: int,
    max_k: int,
    *,
    scale: float,
    window_size: tuple[int, int],
    enable_gqa: bool,
    seqused_k: Tensor,
    block_table: Tensor,
) -> Tensor:
    """A slow stand-in for torch's `varlen_attn`, so that the paged runner's logic can be tested on a CPU."""
    results = []
    for (start, end), count, pages in zip(
        pairwise(cu_seq_q.numpy()), seqused_k.numpy(), block_table, strict=True
    ):
        assert end - start <= max_q
        assert count <= max_k
        keys, values = (pool[pages].flatten(0, 1)[:count].transpose(0, 1) for pool in (key, value))
        distance = torch.arange(count - (end - start), count)[:, None] - torch.arange(count)
        visible = (distance >= 0) & (distance <= (count if window_size[0] < 0 else window_size[0]))
        own = query[start:end].transpose(0, 1)
        mixed = scaled_dot_product_attention(own, keys, values, visible, scale=scale, enable_gqa=enable_gqa)
        results.append(mixed.transpose(0, 1))
    return torch.cat(results)
