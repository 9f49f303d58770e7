"""What the runners of transformers models have in common."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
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

    def _output(self, feed: Feed, logits: Tensor, states: Sequence[Tensor] | None, end: int) -> Output:
        """`states` are the pass's hidden states, each [1, tokens, hidden], and the feed stops at `end`."""
        if states is None:
            return Output(logits)
        head = self.module.get_output_embeddings()
        exits = tuple(head(states[layer][0, end - feed.logits : end]) for layer in feed.exits)
        if not feed.hidden:
            return Output(logits, exits)
        hidden = [states[layer][0, end - feed.hidden : end].to(logits.device) for layer in feed.hidden_layers]
        return Output(logits, exits, torch.cat(hidden, dim=-1))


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
