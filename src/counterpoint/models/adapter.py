"""Applies a low-rank adapter to some of a pass's tokens, leaving the model's weights as they are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from counterpoint.errors import InputError
from counterpoint.models.adapter_folder import Factors


class Adapter:
    def __init__(self, module: PreTrainedModel, factors: Mapping[str, Factors], label: Path) -> None:
        layers = dict(module.named_modules())
        self._factors: dict[nn.Module, Factors] = {}
        for name, (down, up) in factors.items():
            shape = _shape(layers[name]) if name in layers else None
            if shape != (len(up), down.shape[1]):
                raise InputError(
                    f"The adapter {label} does not fit this model: it has a {len(up)} x {down.shape[1]} "
                    f"matrix for {name}, where the model has "
                    f"{f'{shape[0]} x {shape[1]}' if shape else 'none'}. Extract one for this model."
                )
            self._factors[layers[name]] = Factors(down, up)

    @contextmanager
    def applied(self, start: int, end: int | None) -> Iterator[None]:
        """Adds the adapter to tokens `start` to `end` of any pass made inside this block."""
        hook = partial(self._add, slice(start, end))
        handles = [layer.register_forward_hook(hook) for layer in self._factors]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _add(self, tokens: slice, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        down, up = self._factors[layer]
        if down.device != output.device or down.dtype != output.dtype:
            down, up = self._factors[layer] = Factors(down.to(output), up.to(output))
        rows = inputs[0][..., tokens, :].to(output)
        output[..., tokens, :] += torch.nn.functional.linear(rows @ down.T, up)


def _shape(layer: nn.Module) -> tuple[object, object] | None:
    if isinstance(layer, Conv1D):
        return layer.nf, layer.nx
    return (layer.out_features, layer.in_features) if hasattr(layer, "in_features") else None
