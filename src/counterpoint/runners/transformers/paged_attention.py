"""Variable-length attention over a paged cache: one fused kernel for all branches of a pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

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
    """Attend causally to each sequence's pages, and return a tensor of the shape of `query`.

    `query` is [tokens, heads, head size], and `pool` [2, pages, PAGE_TOKENS, kv heads, head size].
    """
    result: Tensor = flash_kernel()(
        query,
        pool[0],
        pool[1],
        queries.bounds,
        queries.bounds,  # it must have bounds for the keys too, but goes by their counts and pages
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
    """Return torch's variable-length FlashAttention."""
    # Imported late: it is slow to import, and older releases of torch lack it.
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn
