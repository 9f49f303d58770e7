"""The packed runner: every branch's new tokens in one unpadded row, so the weights are read once a step."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.models.served_adapter import Unadapted
from counterpoint.runners.base import Feed, Output, Variant
from counterpoint.runners.transformers.adapter import Adapter, variant_applied
from counterpoint.runners.transformers.attention import MAX_SCORES, Attention, AttentionLayer, Span
from counterpoint.runners.transformers.attention_flash import FlashAttention
from counterpoint.runners.transformers.attention_hook import IMPLEMENTATION
from counterpoint.runners.transformers.attention_in_place import InPlaceAttention
from counterpoint.runners.transformers.base import TransformersRunner, usual_kernels
from counterpoint.runners.transformers.fused import AdaptedRows, FusedDecoder, Trim
from counterpoint.runners.transformers.kv_cache import WINDOW_CHUNK, PagedCache, pages_held
from counterpoint.runners.transformers.latent import latent_layers, unexpanded
from counterpoint.runners.transformers.page_pool import PagePool
from counterpoint.transfers import upload


@dataclass(frozen=True)
class PackedBatch:
    """The feeds of one pass, laid end to end."""

    feeds: list[Feed]
    starts: list[int]
    """The position of each feed's first token in its text."""
    offsets: list[int]
    """Where each feed starts in `tokens`."""
    tokens: list[int]
    positions: list[int]
    kept: list[int]
    """The indices of the tokens whose logits are wanted."""

    @staticmethod
    def of(feeds: list[Feed], starts: list[int]) -> "PackedBatch":
        """Pack the feeds, whose first tokens stand at the positions `starts`."""
        batch = PackedBatch(feeds, starts, [], [], [], [])
        for feed, start in zip(feeds, starts, strict=True):
            batch.offsets.append(len(batch.tokens))
            batch.tokens.extend(feed.tokens)
            batch.positions.extend(range(start, start + len(feed.tokens)))
            batch.kept.extend(range(len(batch.tokens) - feed.logits, len(batch.tokens)))
        return batch

    @property
    def wants_states(self) -> bool:
        """Whether any feed needs hidden states."""
        return any(feed.hidden or feed.exits for feed in self.feeds)

    def variants(self, *, among_kept: bool = False) -> Iterator[tuple[Variant, slice]]:
        """Yield each variant with its slice of the tokens, or with `among_kept` of the kept tokens."""
        start = 0
        for variant, feeds in groupby(self.feeds, lambda feed: feed.variant):
            end = start + sum(feed.logits if among_kept else len(feed.tokens) for feed in feeds)
            yield variant, slice(start, end)
            start = end

    def adapted(self, *, among_kept: bool = False) -> AdaptedRows:
        """Return those of the `variants` that are extracted adapters."""
        variants = self.variants(among_kept=among_kept)
        return [(variant, rows) for variant, rows in variants if isinstance(variant, Adapter)]

    def trim(self, device: torch.device) -> Trim | None:
        """Return the tokens that the last layer must compute, or `None` if that is all of them."""
        if len(self.kept) == len(self.tokens):
            return None
        return Trim(upload(self.kept, device, torch.long), self.adapted(among_kept=True))

    def spans(self) -> list[Span]:
        """Return where each feed lies in the row and in its cache, for attention."""
        spans = []
        for feed, offset, start in zip(self.feeds, self.offsets, self.starts, strict=True):
            assert isinstance(feed.cache, PagedCache)
            borrowed = feed.borrowed_from is not None
            spans.append(Span(feed.cache, offset, len(feed.tokens), start, borrowed, feed.logits))
        return spans


class _Survey(InPlaceAttention):
    """Stands in for attention in the first pass, to learn what each layer stores."""

    def __init__(self, spans: Sequence[Span]) -> None:
        super().__init__(spans, {})
        self.samples: dict[int | None, dict[int, Tensor]] = defaultdict(dict)
        """One token's entries, by the layer's window and then by its index."""

    def __call__(
        self, layer: AttentionLayer, query: Tensor, entries: Tensor, kept: Tensor | None = None
    ) -> Tensor:
        if layer.stores:
            self.samples[layer.window][layer.cached_as] = entries[:, :, 0]
        return query.transpose(1, 2).contiguous()


class PackedRunner(TransformersRunner):
    """Runs the model's own forward pass, with `attention` in the place of its own."""

    lends_caches = True
    forks_freely = True

    def __init__(self, module: PreTrainedModel, attention: type[Attention]) -> None:
        super().__init__(module)
        self.name = "paged" if attention is FlashAttention else "packed"
        self.pools: list[PagePool] = []
        self._pool_of_layer: dict[int, PagePool] = {}
        self._attention_kind = attention
        self._survey: _Survey | None = None
        self._latent_layers = latent_layers(module)

    def new_cache(self, source: Sequence[int] = (), variant: Variant = None) -> PagedCache:
        """Return an empty cache. No packed model has an encoder, so `source` is unused."""
        return PagedCache(self, self.pools)

    def cache_bytes(self, tokens: int) -> int:
        """Return the size of the pages that this many tokens hold at most."""
        return sum(pages_held(pool, tokens) * pool.page_bytes for pool in self.pools)

    def chunk(self, cached: int, total: int, allowance: int) -> int:
        """See `Runner.chunk`. A window's pages, and a mask, have room for only so many new tokens."""
        if self.has_windows:
            allowance = min(allowance, WINDOW_CHUNK)
        if self.device.type != "cpu":  # a mask has a number for each new token and each key
            allowance = min(allowance, max(MAX_SCORES // max(cached, 1), 1))
        return super().chunk(cached, total, allowance)

    def share_device(self) -> None:
        """See `Runner.share_device`."""
        for pool in self.pools:
            pool.shrinks = True
            pool.shrink_if_idle(self.budget.limit)

    def prepare_self_test(self) -> None:
        """Make the pools, from what the layers store in a real pass."""
        cache = self.new_cache()
        batch = PackedBatch.of([Feed(cache, [0], logits=1)], [0])
        survey = self._survey = _Survey(batch.spans())
        self._forward(batch)
        self._survey = None
        by_window = survey.samples
        by_layer = {layer: sample for samples in by_window.values() for layer, sample in samples.items()}
        if math.isfinite(self.rope_switch):
            # Such a prompt cannot be read in chunks, so no page can be dropped.
            by_window = {None: by_layer}
        for window, samples in by_window.items():
            self.pools.append(PagePool(samples, window, self._attention_kind.layout))
            self.pools[-1].shrinks = self.device.type == "cpu" or len(by_window) > 1
            self._pool_of_layer |= dict.fromkeys(samples, self.pools[-1])
        self.has_windows = any(pool.window for pool in self.pools)
        self._measure(cache, list(by_layer.values()))

    def _measure(self, cache: PagedCache, first_token: Sequence[Tensor]) -> None:
        self.bytes_per_token = sum(entries.nbytes for entries in first_token)
        self._note_cache_devices(first_token)

    def _attention(self, batch: PackedBatch) -> Attention:
        return self._survey or self._attention_kind(batch.spans(), self._pool_of_layer)

    def _needs_own_pass(self, variant: Variant) -> bool:
        """PEFT switches an adapter off for a whole pass, and a pass expands all latents by one matrix."""
        if isinstance(variant, Adapter):
            return variant.covers(layer.kv_b_proj for layer in self._latent_layers)
        return isinstance(variant, Unadapted)

    def run(self, feeds: Sequence[Feed]) -> list[Output]:
        """Run all the feeds in one pass, or in one for each group that cannot share a pass."""
        for pool in self.pools:
            pool.finish_copies()
        starts = [feed.cache.length if feed.borrowed_from is None else feed.borrowed_from for feed in feeds]

        def which_pass(index: int) -> tuple[int, bool]:
            feed = feeds[index]
            apart = id(feed.variant) if self._needs_own_pass(feed.variant) else 0
            # Long RoPE picks its frequencies for a whole pass.
            return apart, starts[index] + len(feed.tokens) > self.rope_switch

        def place(index: int) -> tuple[object, ...]:
            # Lenders, which have no variant, write before borrowers read. One adapter's tokens lie together.
            variant = feeds[index].variant
            return which_pass(index), 0 if variant is None else id(variant)

        outputs: dict[int, Output] = {}
        for _, group in groupby(sorted(range(len(feeds)), key=place), which_pass):
            indices = list(group)
            batch = PackedBatch.of([feeds[index] for index in indices], [starts[index] for index in indices])
            with usual_kernels(self.device):
                logits, states = self._forward(batch)
            self.passes += 1
            self.tokens_fed += len(batch.tokens)
            for feed in batch.feeds:
                if feed.borrowed_from is None:
                    feed.cache.length += len(feed.tokens)
            ends = [*batch.offsets[1:], len(batch.tokens)]
            outputs.update(zip(indices, self._outputs(batch.feeds, ends, logits, states), strict=True))
        return [outputs[index] for index in range(len(feeds))]

    def _forward(self, batch: PackedBatch) -> tuple[Tensor, Sequence[Tensor] | None]:
        """The kept tokens' logits, and every token's hidden states if any feed wants some."""
        with self._packed_attention(), unexpanded(self._latent_layers), ExitStack() as stack:
            for variant, rows in batch.variants():
                if variant is not None:
                    is_alone = self._needs_own_pass(variant)
                    stack.enter_context(variant_applied(variant, slice(None) if is_alone else rows))
            result = self.module(
                input_ids=upload(batch.tokens, self.device)[None],
                position_ids=upload(batch.positions, self.device)[None],
                # A list: accelerate would move a tensor to the first device, and the head is on the last.
                logits_to_keep=batch.kept,
                use_cache=False,
                output_hidden_states=batch.wants_states,
                return_dict=True,
                attention=self._attention(batch),
            )
        return result.logits[0], result.hidden_states

    @contextmanager
    def _packed_attention(self) -> Iterator[None]:
        """Only for the pass, so that a model which the user loaded still works in their own code."""
        config = self.module.config.get_text_config(decoder=True)
        usual, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
        try:
            yield
        finally:
            config._attn_implementation = usual


class FusedRunner(PackedRunner):
    """The packed runner on Counterpoint's fused forward pass."""

    def __init__(self, module: PreTrainedModel, attention: type[Attention]) -> None:
        super().__init__(module, attention)
        self.decoder = FusedDecoder(module)

    def _forward(self, batch: PackedBatch) -> tuple[Tensor, Sequence[Tensor] | None]:
        states: list[Tensor] | None = [] if batch.wants_states else None
        tokens, positions = upload(batch.tokens, self.device), upload(batch.positions, self.device)
        attention, trim = self._attention(batch), batch.trim(self.device)
        return self.decoder(tokens, positions, attention, batch.adapted(), trim, states), states
