"""What the runners of transformers models have in common."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from counterpoint.models.window import rope_settings
from counterpoint.runners.base import Feed, Output, Runner
from counterpoint.runners.budget import spare_memory

# What models call their cache. `past_key_values` and `cache_params` became `cache` after transformers 5.17.
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


class TransformersRunner(Runner):
    """A runner of the transformers model `module`."""

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__(
            device=input_device(module),
            weight_bytes=sum(parameter.nbytes for parameter in module.parameters()),
            rope_switch=_rope_switch(module),
        )
        self.module = module
        self._cache_shares = {self.device: 1.0}

    @abstractmethod
    def prepare_self_test(self) -> None:
        """Get ready to make caches, such as by measuring what a token takes. It is called once, at load."""

    def finish_self_test(self) -> None:
        """Reset the pass and token counters, so that the self-test at load is not counted."""
        self.passes = self.tokens_fed = 0

    def spare_cache_memory(self) -> int:
        """Return how far the caches can grow before the first of the model's devices is full."""
        return int(min(spare_memory(device) / share for device, share in self._cache_shares.items()))

    def _note_cache_devices(self, tensors: Iterable[Tensor]) -> None:
        """Learn from one cache's tensors what share of every cache lies on each device."""
        sizes: Counter[torch.device] = Counter()
        for tensor in tensors:
            if tensor.ndim:  # some caches count their tokens in a tensor on the host
                sizes[tensor.device] += tensor.nbytes
        if sizes.total():
            self._cache_shares = {device: size / sizes.total() for device, size in sizes.items() if size}

    def _outputs(
        self, feeds: Sequence[Feed], ends: Sequence[int], logits: Tensor, states: Sequence[Tensor] | None
    ) -> list[Output]:
        """Share out one pass's results among its feeds, whose tokens stop at `ends`.

        `logits` has the feeds' kept rows in turn. `states` are the hidden states, each [1, tokens, hidden].
        """
        parts = logits.split([feed.logits for feed in feeds])
        if states is None:
            return [Output(part) for part in parts]
        layers = {layer for feed in feeds for layer in feed.exits}
        early = {layer: self._exit_logits(feeds, ends, layer, states[layer][0]) for layer in layers}
        choices = {feed.hidden_layers for feed in feeds if feed.hidden}
        hidden = {chosen: _hidden_states(feeds, ends, chosen, states, logits.device) for chosen in choices}
        outputs = []
        for feed, part in zip(feeds, parts, strict=True):
            exits = tuple(next(early[layer]) for layer in feed.exits)
            outputs.append(Output(part, exits, next(hidden[feed.hidden_layers]) if feed.hidden else None))
        return outputs

    def _exit_logits(
        self, feeds: Sequence[Feed], ends: Sequence[int], layer: int, state: Tensor
    ) -> Iterator[Tensor]:
        """The logits of each exit at this layer in turn, from one call of the output head."""
        rows = [
            state[end - feed.logits : end]
            for feed, end in zip(feeds, ends, strict=True)
            for wanted in feed.exits
            if wanted == layer
        ]
        logits = self.module.get_output_embeddings()(torch.cat(rows))
        parts: Sequence[Tensor] = logits.split([len(some) for some in rows])
        return iter(parts)


def _hidden_states(
    feeds: Sequence[Feed],
    ends: Sequence[int],
    layers: tuple[int, ...],
    states: Sequence[Tensor],
    device: torch.device,
) -> Iterator[Tensor]:
    """The states of each feed that asks for these layers in turn, from one copy for each layer."""
    wanted = [
        slice(end - feed.hidden, end)
        for feed, end in zip(feeds, ends, strict=True)
        if feed.hidden and feed.hidden_layers == layers
    ]
    by_layer = [torch.cat([states[layer][0, rows] for rows in wanted]).to(device) for layer in layers]
    parts: Sequence[Tensor] = torch.cat(by_layer, dim=-1).split([rows.stop - rows.start for rows in wanted])
    return iter(parts)


def usual_kernels(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which torch's attention does not use cuDNN, which plans again for each length."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def input_device(module: PreTrainedModel) -> torch.device:
    """Return where the model takes its tokens. For offloaded weights, `module.device` is `meta`."""
    if module.device.type != "meta":
        return module.device
    hooks = (getattr(child, "_hf_hook", None) for child in module.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((device for device in devices if device is not None), module.device))


def tensors_in(value: Any, seen: set[int] | None = None) -> list[Tensor]:
    """Return each tensor that an object holds, at any depth, once."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return []
    seen.add(id(value))
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return [tensor for item in value for tensor in tensors_in(item, seen)]


def _rope_switch(module: PreTrainedModel) -> float:
    for rope in rope_settings(module.config.get_text_config(decoder=True)):
        if rope["rope_type"] == "longrope":
            return int(rope["original_max_position_embeddings"])
    return math.inf
