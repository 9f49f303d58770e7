"""The packed runner for hybrids, in which some layers keep a recurrent or convolution state."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from counterpoint.runners.base import Runner, Variant
from counterpoint.runners.transformers.adapter import Adapter
from counterpoint.runners.transformers.attention import Attention
from counterpoint.runners.transformers.base import CACHE_ARGUMENTS, tensors_in
from counterpoint.runners.transformers.kv_cache import PagedCache
from counterpoint.runners.transformers.packed import PackedBatch, PackedRunner
from counterpoint.runners.transformers.page_pool import PagePool
from counterpoint.transfers import upload

STATEFUL_LAYER_TYPES = frozenset({"conv", "linear_attention"})
# Where transformers keeps a layer's states. Each is a mapping to tensors of [batch, ...], or to `None`.
_STATES = ("conv_states", "recurrent_states")
_DELTA_RULE = "torch_recurrent_gated_delta_rule"
# That rule makes several copies of its states. On a CPU it is several times as fast if they fit in the cache.
CPU_GROUP_BYTES = 2**21

States = dict[int, Any]
"""transformers' cache layer for each stateful layer, by its index."""


class HybridCache(PagedCache):
    """The attention layers' keys and values, and the other layers' `states`, which cannot be wound back."""

    def __init__(self, runner: Runner, pools: Sequence[PagePool]) -> None:
        super().__init__(runner, pools)
        self.states: States = {}
        self._state_bytes = 0

    def fork(self, length: int) -> Self:
        """Share the keys and values with a new cache, and copy the states."""
        twin = super().fork(length)
        if twin.length:
            twin.states = copy.deepcopy(self.states)
            # The copy exists already, so it is charged even past the limit. The next `reserve` then fails.
            twin._state_bytes = self._state_bytes
            self.runner.budget.used += self._state_bytes
        return twin

    def _make_room(self, total: int) -> bool:
        lacking = self.runner.cache_bytes(0) - self._state_bytes
        if not self.runner.budget.take(lacking):
            return False
        if not super()._make_room(total):
            self.runner.budget.take(-lacking)
            return False
        self._state_bytes += lacking
        return True

    def _keep(self, length: int) -> None:
        if length < self.length or not length:
            self.runner.budget.take(-self._state_bytes)
            length, self.states, self._state_bytes = 0, {}, 0
        super()._keep(length)


class HybridRunner(PackedRunner):
    """Runs the packed row through the model, and takes it apart at each stateful layer.

    There, the branches that advance by one token form a batch. A chunk of a prompt goes alone.
    """

    lends_caches = False
    forks_freely = False

    def __init__(self, module: PreTrainedModel, attention: type[Attention]) -> None:
        super().__init__(module, attention)
        self._config = module.config.get_text_config(decoder=True)
        self._mixers = _stateful_mixers(module, self._config.layer_types)
        self._state_bytes = 0

    def new_cache(self, source: Sequence[int] = (), variant: Variant = None) -> HybridCache:
        """Return an empty cache."""
        return HybridCache(self, self.pools)

    def cache_bytes(self, tokens: int) -> int:
        """Return the size of the states, and of this many tokens' keys and values."""
        return self._state_bytes + super().cache_bytes(tokens)

    def _measure(self, cache: PagedCache, first_token: Sequence[Tensor]) -> None:
        assert isinstance(cache, HybridCache)
        super()._measure(cache, first_token)
        self._state_bytes = sum(tensor.nbytes for tensor in tensors_in(cache.states))

    def _needs_own_pass(self, variant: Variant) -> bool:
        """An adapter finds its tokens by their places in the row, which a stateful layer does not keep."""
        if isinstance(variant, Adapter) and any(variant.covers(mixer.modules()) for mixer in self._mixers):
            return True
        return super()._needs_own_pass(variant)

    def _forward(self, batch: PackedBatch) -> tuple[Tensor, Sequence[Tensor] | None]:
        with self._mixers_by_branch(batch), self._delta_rule_in_groups():
            return super()._forward(batch)

    @contextmanager
    def _delta_rule_in_groups(self) -> Iterator[None]:
        """On a CPU, and only for the pass, has Qwen's delta rule take a few branches at a time."""
        code = vars(sys.modules[type(self._mixers[0]).__module__])
        rule = code.get(_DELTA_RULE)
        if rule is None or self.device.type != "cpu":
            yield
            return
        code[_DELTA_RULE] = partial(_in_groups, rule)
        try:
            yield
        finally:
            code[_DELTA_RULE] = rule

    @contextmanager
    def _mixers_by_branch(self, batch: PackedBatch) -> Iterator[None]:
        """Only for the pass, so that a model which the user loaded still works in their own code."""
        # accelerate and PEFT may have put a `forward` of their own on the instance.
        overrides = [vars(mixer).get("forward") for mixer in self._mixers]
        # A mixer takes a whole cache, and uses the layer of its own index.
        holder = DynamicCache(config=self._config)
        for mixer in self._mixers:
            vars(mixer)["forward"] = partial(_mix, mixer.forward, mixer.layer_idx, holder, batch)
        try:
            yield
        finally:
            for mixer, override in zip(self._mixers, overrides, strict=True):
                del vars(mixer)["forward"]
                if override:
                    vars(mixer)["forward"] = override


def _stateful_mixers(module: PreTrainedModel, layer_types: Sequence[str]) -> list[Any]:
    """The modules that hold a layer's convolution, and with it any recurrence."""
    return [
        child
        for child in module.get_decoder().modules()
        if hasattr(child, "layer_idx")
        and layer_types[child.layer_idx] in STATEFUL_LAYER_TYPES
        and any(isinstance(getattr(part, "base_layer", part), nn.Conv1d) for part in child.children())
    ]


def _mix(
    forward: Callable[..., Tensor],
    index: int,
    holder: Any,
    batch: PackedBatch,
    hidden_states: Tensor,  # [1, tokens, hidden size]
    **given: Any,
) -> Tensor:
    """Stands in for the `forward` of the mixer in layer `index`, and gives each branch its own state."""
    keyword = next(name for name in CACHE_ARGUMENTS if name in given)
    blank = holder.layers[index]

    def run(rows: Tensor, state: Any) -> Tensor:
        holder.layers[index] = state
        return forward(rows, **{keyword: holder})

    result = torch.empty_like(hidden_states)
    stepping: dict[int, Any] = {}  # the states of the branches that advance by one token, by their places
    for feed, offset in zip(batch.feeds, batch.offsets, strict=True):
        assert isinstance(feed.cache, HybridCache)
        states, places = feed.cache.states, slice(offset, offset + len(feed.tokens))
        if len(feed.tokens) == 1 and index in states:
            stepping[offset] = states[index]
        else:
            states[index] = states.get(index) or copy.deepcopy(blank)
            result[:, places] = run(hidden_states[:, places], states[index])
    if stepping:
        offsets = upload(list(stepping), hidden_states.device)
        with _stacked(list(stepping.values())) as state:
            result[0, offsets] = run(hidden_states[0, offsets, None], state)[:, 0].to(result)
    return result


def _in_groups(rule: Callable[..., Any], *inputs: Tensor, **given: Any) -> Any:
    """Calls transformers' recurrent rule on a few rows of the batch at a time. It gives the same result."""
    states = given.get("initial_state")
    if states is None or states.nbytes <= CPU_GROUP_BYTES or not given.get("output_final_state"):
        return rule(*inputs, **given)
    outputs, count = [], max(CPU_GROUP_BYTES // states[0].nbytes, 1)
    for start in range(0, len(states), count):
        rows = slice(start, start + count)
        some = {name: given[name][rows] for name in ("g", "beta", "initial_state")}
        output, states[rows] = rule(*(tensor[rows] for tensor in inputs), **given | some)
        outputs.append(output)
    return torch.cat(outputs), states


@contextmanager
def _stacked(states: Sequence[Any]) -> Iterator[Any]:
    """Yields one layer's states of several branches as a batch, and then gives each its row back."""
    if len(states) == 1:
        yield states[0]
        return
    stack = copy.copy(states[0])
    for name, value in vars(states[0]).items():
        setattr(stack, name, copy.copy(value) if name in _STATES else copy.deepcopy(value))
    held = [
        (name, key) for name in _STATES for key, value in getattr(stack, name).items() if value is not None
    ]
    for name, key in held:
        getattr(stack, name)[key] = torch.cat([getattr(state, name)[key] for state in states])
    yield stack
    for name, key in held:
        rows = getattr(stack, name)[key].split(1)
        torch._foreach_copy_([getattr(state, name)[key] for state in states], rows)
