"""Applies a low-rank adapter to some of a pass's tokens, leaving the model's weights as they are."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from counterpoint.errors import InputError
from counterpoint.models.adapter_folder import Factors
from counterpoint.models.served_adapter import Unadapted
from counterpoint.runners.base import Variant


class Adapter:
    """An extracted adapter, bound to the layers of `module`.

    `factors` are by layer name, and must fit those layers. `label` names the adapter if they do not.
    """

    def __init__(self, module: PreTrainedModel, factors: Mapping[str, Factors], label: Path) -> None:
        layers = dict(module.named_modules())
        self._factors: dict[nn.Module, Factors] = {}
        for name, (down, up) in factors.items():
            shape = _shape(layers[name]) if name in layers else None
            if shape != (len(up), down.shape[1]):
                found = f"{shape[0]} x {shape[1]}" if shape else "none"
                raise InputError(
                    f"The adapter {label} does not fit this model: it has a {len(up)} x {down.shape[1]} "
                    f"matrix for {name}, where the model has {found}. Extract one for this model."
                )
            self._factors[layers[name]] = Factors(down, up)

    def covers(self, layers: Iterable[nn.Module]) -> bool:
        """Return whether the adapter changes any of these layers."""
        return any(layer in self._factors for layer in layers)

    def add(self, layer: nn.Module, inputs: Tensor, outputs: Tensor) -> None:
        """Add the adapter's change to a layer's `outputs`, in place. Both tensors are [tokens, features]."""
        if layer in self._factors:
            down, up = self._factors[layer]
            if down.device != outputs.device or down.dtype != outputs.dtype:
                down, up = self._factors[layer] = Factors(down.to(outputs), up.to(outputs))
            outputs.addmm_(inputs.to(outputs) @ down.T, up.T)

    @contextmanager
    def applied(self, tokens: slice, uncalled: Collection[nn.Module] = ()) -> Iterator[None]:
        """Add the adapter to those tokens of any forward pass of the model inside this block.

        The model reads the weights of the `uncalled` layers itself. So those are replaced, for every token.
        """

        def hook(layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
            self.add(layer, inputs[0].flatten(0, -2)[tokens], outputs.flatten(0, -2)[tokens])

        handles = [layer.register_forward_hook(hook) for layer in self._factors if layer not in uncalled]
        weights = {layer: layer.get_parameter("weight") for layer in self._factors if layer in uncalled}
        try:
            for layer, weight in weights.items():
                down, up = self._factors[layer]
                layer.weight = nn.Parameter(weight + (up @ down).to(weight), requires_grad=False)
            yield
        finally:
            for layer, weight in weights.items():
                layer.weight = weight
            for handle in handles:
                handle.remove()


def variant_applied(
    variant: Variant, tokens: slice, uncalled: Collection[nn.Module] = ()
) -> AbstractContextManager[None]:
    """Return a context in which those tokens of the model's own forward pass see the variant's weights."""
    if variant is None:
        return nullcontext()
    if isinstance(variant, Adapter):
        return variant.applied(tokens, uncalled)
    assert isinstance(variant, Unadapted)
    return variant.applied(tokens)


def _shape(layer: nn.Module) -> tuple[object, object] | None:
    if isinstance(layer, Conv1D):
        return layer.nf, layer.nx
    return (layer.out_features, layer.in_features) if hasattr(layer, "in_features") else None
