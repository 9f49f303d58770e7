"""Attention for CUDA in half precision: one FlashAttention kernel reads the pages of all branches."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.runners.transformers.attention import AttentionLayer, Span
from counterpoint.runners.transformers.attention_gathered import GatheredAttention
from counterpoint.runners.transformers.page_pool import DISCARD_SLOT, SCRATCH_PAGE, PageLayout, PagePool
from counterpoint.transfers import upload

# FlashAttention 2 takes only pages of a multiple of this, and heads up to this size in steps of 8.
PAGE_TOKENS = 256
MAX_HEAD_SIZE = 256


class FlashAttention(GatheredAttention):
    """The kernel has no soft caps, sinks, chunks or borrowed caches, so it leaves those to its base class.

    A recorded graph needs inputs of a fixed size. For that, `padding` more tokens follow the spans, and
    each span's table is filled up to `width` pages.
    """

    layout = PageLayout(PAGE_TOKENS, by_token=True)

    def __init__(
        self, spans: Sequence[Span], pools: Mapping[int, PagePool], padding: int = 0, width: int = 0
    ) -> None:
        super().__init__(spans, pools)
        self._padding = padding
        self._width = width or self.layout.pages_for(max(span.end for span in spans))
        self._longest = max(span.length for span in spans)
        self._borrows = any(span.borrowed for span in spans)

    def indices(self, pool: PagePool, device: torch.device) -> Tensor:
        """Return the spans' bounds in the row, their ends, their pages and the new slots, as one tensor."""
        return self._once((pool, device), lambda: upload(self._host_indices(pool), device))

    def _host_indices(self, pool: PagePool) -> Tensor:
        lengths = [span.length for span in self.spans] + [1] * self._padding
        ends = [span.end for span in self.spans] + [1] * self._padding
        pages: list[int] = []
        for span in self.spans:
            table = span.cache.tables[pool].indices(0, self.layout.pages_for(span.end))
            pages += table + [SCRATCH_PAGE] * (self._width - len(table))
        pages += [SCRATCH_PAGE] * (self._width * self._padding)
        slots = self._new_slots(pool) + [DISCARD_SLOT] * self._padding
        return torch.tensor([0, *accumulate(lengths), *ends, *pages, *slots], dtype=torch.int32)

    def _parts(self, pool: PagePool, device: torch.device) -> tuple[Tensor, ...]:
        """Views of the four parts of `indices`."""
        count = len(self.spans) + self._padding
        edges = [count + 1, 2 * count + 1, (2 + self._width) * count + 1]
        return self._once(("parts", pool, device), lambda: self.indices(pool, device).tensor_split(edges))

    def _slots(self, pool: PagePool, device: torch.device) -> Tensor:
        return self._parts(pool, device)[3]

    def _attend(
        self, layer: AttentionLayer, pool: PagePool, query: Tensor, entries: Tensor, kept: Tensor | None
    ) -> Tensor:
        if self._borrows or layer.is_chunked or not (layer.has_kernel and takes_heads_of(query.shape[-1])):
            return super()._attend(layer, pool, query, entries, kept)
        bounds, ends, pages, _ = self._parts(pool, query.device)
        # [2, pages, tokens of a page, kv heads, head size]
        stored = pool.layers[layer.cached_as].transpose(1, 2).unflatten(1, (-1, PAGE_TOKENS))
        # Single tokens need no causal mask, and without one the kernel shares out the keys among its cores.
        window = (layer.window - 1, 0) if layer.window else (-1, 0 if self._longest > 1 else -1)
        mixed: Tensor = flash_kernel()(
            query[0].transpose(0, 1),
            stored[0],
            stored[1],
            bounds,
            bounds,  # the kernel insists on bounds for the keys too, and with pages does not use them
            self._longest,
            self._width * PAGE_TOKENS,
            scale=layer.scale,
            window_size=window,
            enable_gqa=True,
            seqused_k=ends,
            block_table=pages.view(-1, self._width),
        )
        return (mixed if kept is None else mixed[kept])[None]


def takes_heads_of(size: int) -> bool:
    """Return whether the kernel takes heads of this size."""
    return size <= MAX_HEAD_SIZE and size % 8 == 0


def flash_obstacle(module: PreTrainedModel) -> str | None:
    """Return why the kernel cannot run this model here, or `None` if it may."""
    if module.dtype == torch.float32 or not all(weight.is_cuda for weight in module.parameters()):
        return "its kernel needs CUDA, in bfloat16 or float16"
    try:
        has_pages = "block_table" in inspect.signature(flash_kernel()).parameters
    except ImportError:
        has_pages = False
    return None if has_pages else "this release of torch has no paged attention, which 2.13 has"


def flash_kernel() -> Callable[..., Any]:
    """Return torch's variable-length FlashAttention."""
    # Imported late: it is slow to import, and older releases of torch lack it.
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn
