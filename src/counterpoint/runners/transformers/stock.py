"""The stock runner, for any model: each branch has the model's own cache and a forward pass of its own."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from enum import Enum
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import DynamicLayer, PreTrainedModel

from counterpoint.runners.base import Cache, Feed, Output, Runner, Variant
from counterpoint.runners.transformers.adapter import variant_applied
from counterpoint.runners.transformers.base import (
    CACHE_ARGUMENTS,
    TransformersRunner,
    tensors_in,
    usual_kernels,
)


class Reuse(Enum):
    """How far a model's own cache can be trusted, best first."""

    CHUNKS = "its own cache"
    TOKENS = "its own cache, a token at a time"
    NEVER = "no cache, so every token recomputes the whole text"


class StockCache(Cache):
    """Holds the model's own cache object (`state`), and any encoder's output (`encoded`)."""

    def __init__(self, runner: Runner, source: Sequence[int]) -> None:
        super().__init__(runner)
        self.source = source
        self.tokens: list[int] = []
        self.state: Any = None
        self.encoded: Any = None
        self._reserved = 0

    def fork(self, length: int) -> Self:
        """Copy the whole state into a new cache."""
        twin = type(self)(self.runner, self.source)
        twin.length, twin.tokens, twin.encoded = self.length, list(self.tokens), self.encoded
        twin.state = copy.deepcopy(self.state)
        # The copy exists already, so it is charged even past the limit. The next `reserve` then fails.
        twin._reserved = self._reserved
        self.runner.budget.used += self._reserved
        twin.truncate(length)
        return twin

    def _make_room(self, total: int) -> bool:
        size = max(self.runner.cache_bytes(total + len(self.source)), self._reserved)
        if not self.runner.budget.take(size - self._reserved):
            return False
        self._reserved = size
        return True

    def _keep(self, length: int) -> None:
        layers = getattr(getattr(self.state, "self_attention_cache", self.state), "layers", ())
        if length and layers and all(type(layer) is DynamicLayer for layer in layers):
            self.state.crop(length - self.length)
        else:
            length, self.state, self.encoded = 0, None, None
            self.runner.budget.take(-self._reserved)
            self._reserved = 0
        self.length = length
        del self.tokens[length:]


class StockRunner(TransformersRunner):
    """Calls the model as transformers' `generate` does, once for each feed. `reuse` says how."""

    name = "stock"

    def __init__(self, module: PreTrainedModel, reuse: Reuse) -> None:
        super().__init__(module)
        self.reuse = reuse
        self._fixed_bytes = 0
        self._uncalled: set[nn.Module] = set()
        self._arguments = inspect.signature(module.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in self._arguments), "cache")

    def new_cache(self, source: Sequence[int] = (), variant: Variant = None) -> StockCache:
        """Return an empty cache. `source` is encoded at the first feed."""
        return StockCache(self, source)

    def cache_bytes(self, tokens: int) -> int:
        """Return the measured size of the model's state after this many tokens."""
        return self._fixed_bytes + tokens * self.bytes_per_token

    def prepare_self_test(self) -> None:
        """Measure the state's size from real passes. Recurrent layers have a part that never grows."""
        cache = self.new_cache([0])
        sizes = []
        for _ in range(2):
            self._uncalled |= self._layers_not_called(Feed(cache, [0]))
            sizes.append(sum(tensor.nbytes for tensor in tensors_in(cache.state)))
        self._note_cache_devices(tensors_in(cache.state))
        self.bytes_per_token = max(sizes[1] - sizes[0], 0)
        self._fixed_bytes = max(sizes[0] - self.bytes_per_token, 0)

    def _layers_not_called(self, feed: Feed) -> set[nn.Module]:
        """Runs the feed, and returns the linear layers that it went around, as Mamba does one."""
        layers: set[nn.Module] = {layer for layer in self.module.modules() if type(layer) is nn.Linear}
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda called, _: layers.discard(called)))
            self.run([feed])
        return layers

    def chunk(self, cached: int, total: int, allowance: int) -> int:
        """Split a prompt over steps only if the model's cache can be trusted with chunks."""
        return super().chunk(cached, total, allowance) if self.reuse is Reuse.CHUNKS else total - cached

    def run(self, feeds: Sequence[Feed]) -> list[Output]:
        """Run the feeds one after another."""
        with usual_kernels(self.device):
            return [self._feed(feed) for feed in feeds]

    def _feed(self, feed: Feed) -> Output:
        cache = feed.cache
        assert isinstance(cache, StockCache)
        if self.reuse is Reuse.NEVER:
            chunks = [[*cache.tokens, *feed.tokens]]
        elif self.reuse is Reuse.TOKENS and cache.length:
            chunks = [[token] for token in feed.tokens]
        else:
            chunks = [list(feed.tokens)]
        with variant_applied(feed.variant, slice(None), self._uncalled):
            results = [self._forward(cache, chunk, feed) for chunk in chunks]
        logits = torch.cat([logits for logits, _ in results])
        states = None
        if feed.hidden or feed.exits:
            by_chunk = [chunk_states for _, chunk_states in results]
            states = [torch.cat(layer, dim=1) for layer in zip(*by_chunk, strict=True)]
        return self._outputs([feed], [sum(map(len, chunks))], logits[len(logits) - feed.logits :], states)[0]

    def _forward(self, cache: StockCache, tokens: list[int], feed: Feed) -> tuple[Tensor, Sequence[Tensor]]:
        keeps_state = self.reuse is not Reuse.NEVER
        start = cache.length if keeps_state else 0
        kept = min(max(feed.logits, 1), len(tokens))
        optional: dict[str, Any] = {"logits_to_keep": kept}
        if keeps_state:
            optional["position_ids"] = torch.arange(start, start + len(tokens), device=self.device)[None]
        arguments: dict[str, Any] = {name: optional[name] for name in optional if name in self._arguments}
        if cache.state is not None:
            arguments[self._cache_argument] = cache.state
        if feed.hidden or feed.exits:
            arguments["output_hidden_states"] = True
        ids = torch.tensor([tokens], device=self.device)
        if self.module.config.is_encoder_decoder:
            if cache.encoded is None:
                source = torch.tensor([cache.source], device=self.device)
                cache.encoded = self.module.get_encoder()(input_ids=source, return_dict=True)
            arguments |= {"encoder_outputs": cache.encoded, "decoder_input_ids": ids}
        else:
            arguments["input_ids"] = ids
        result = self.module(**arguments, use_cache=keeps_state, return_dict=True)

        self.passes += 1
        self.tokens_fed += len(tokens)
        if keeps_state:
            cache.state = next(result[name] for name in CACHE_ARGUMENTS if name in result)
        cache.tokens[start:] = tokens
        cache.length = len(cache.tokens)
        return result.logits[0, -kept:], result.get("hidden_states") or result.get("decoder_hidden_states")
