"""The tuned runner: every branch's new tokens in one unpadded row, so the weights are read once a step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby

import torch

from counterpoint.models.attention import IMPLEMENTATION, Span
from counterpoint.models.kv_cache import SegmentedCache, capacity_for
from counterpoint.models.runner import Feed, Output, Runner
from counterpoint.models.served_adapter import Unadapted


class PackedRunner(Runner):
    name = "packed"
    lends_caches = True

    def new_cache(self, source: Sequence[int] = ()) -> SegmentedCache:
        return SegmentedCache(self)

    def cache_bytes(self, tokens: int) -> int:
        return capacity_for(tokens) * self.bytes_per_token

    def measure(self) -> None:
        """Learns what a token's keys and values take, from a real pass."""
        cache = self.new_cache()
        cache.reserve(1)
        self.run([Feed(cache, [0])])
        layers = cache.segments[0].layers.values()
        size = sum(entries[:, :, 0].nbytes for entries in layers)
        cache.release()
        self.bytes_per_token = size

    def run(self, feeds: Sequence[Feed]) -> list[Output]:
        starts = [feed.cache.length if feed.borrowed_from is None else feed.borrowed_from for feed in feeds]

        def which_pass(index: int) -> tuple[bool, bool]:
            # PEFT switches an adapter off, and long RoPE picks its frequencies, for a whole pass.
            feed = feeds[index]
            return isinstance(feed.variant, Unadapted), starts[index] + len(feed.tokens) > self.rope_switch

        def place(index: int) -> tuple[object, ...]:
            # Lenders, which have no variant, write before borrowers read. One adapter's tokens lie together.
            variant = feeds[index].variant
            return which_pass(index), 0 if variant is None else id(variant)

        outputs: dict[int, Output] = {}
        for _, group in groupby(sorted(range(len(feeds)), key=place), which_pass):
            indices = list(group)
            results = self._pass([feeds[index] for index in indices], [starts[index] for index in indices])
            outputs.update(zip(indices, results, strict=True))
        return [outputs[index] for index in range(len(feeds))]

    def _pass(self, feeds: list[Feed], starts: list[int]) -> list[Output]:
        tokens: list[int] = []
        positions: list[int] = []
        kept: list[int] = []
        spans = []
        for feed, start in zip(feeds, starts, strict=True):
            assert isinstance(feed.cache, SegmentedCache)
            count = len(feed.tokens)
            spans.append(Span(feed.cache, len(tokens), count, start, feed.borrowed_from is not None))
            tokens += feed.tokens
            positions += range(start, start + count)
            kept += range(len(tokens) - feed.logits, len(tokens))

        with self._packed_attention(), ExitStack() as variants:
            for variant, group in groupby(zip(feeds, spans, strict=True), lambda pair: pair[0].variant):
                if variant is not None:
                    own = [span for _, span in group]
                    variants.enter_context(variant.applied(own[0].offset, own[-1].offset + own[-1].count))
            result = self.module(
                input_ids=torch.tensor([tokens], device=self.device),
                position_ids=torch.tensor([positions], device=self.device),
                logits_to_keep=torch.tensor(kept, dtype=torch.long),
                use_cache=False,
                output_hidden_states=any(feed.hidden or feed.exits for feed in feeds),
                return_dict=True,
                spans=spans,
            )
        self.passes += 1
        self.tokens_fed += len(tokens)

        outputs = []
        logits = result.logits[0].split([feed.logits for feed in feeds])
        for feed, span, rows in zip(feeds, spans, logits, strict=True):
            if not span.borrowed:
                feed.cache.length += span.count
            outputs.append(self._output(feed, rows, result.hidden_states, span.offset + span.count))
        return outputs

    @contextmanager
    def _packed_attention(self) -> Iterator[None]:
        """Only for the pass, so that a model which the user loaded still works in their own code."""
        config = self.module.config.get_text_config(decoder=True)
        usual, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
        try:
            yield
        finally:
            config._attn_implementation = usual
