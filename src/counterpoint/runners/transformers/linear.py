"""Linear layers laid out for passes of a few rows."""

import math
import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from counterpoint.runners.transformers.host_memory import discard
from counterpoint.runners.transformers.latent import latent_layers

TYPICAL_ROWS = 4

# oneDNN, and torch's wrapper around it, each keep a compiled kernel for the last 1,024 shapes that they saw.
# Our passes have any number of rows, so those caches would grow by hundreds of megabytes of kernels that are
# seldom used again. The sizes are read once, at the first use, and torch has no call that sets them.
CACHED_KERNELS = 64
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, str(CACHED_KERNELS))


class Linear(nn.Module):
    """A linear layer for inference, on any device. Subclasses store the weight in a faster form."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._bias = None if bias is None else bias.detach().clone()
        self._store(weight.detach())

    def _store(self, weight: Tensor) -> None:
        self._weight = weight

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [..., inputs] to [..., outputs]."""
        # A chunk in the middle of a prompt wants no logits, and the packed kernels take no empty input.
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self.out_features)
        return self._multiply(inputs)

    def _multiply(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self._weight, self._bias)


class PrepackedLinear(Linear):
    """A float32 layer in oneDNN's blocked layout, on which a few rows cost little more than one."""

    def _store(self, weight: Tensor) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)

    def _multiply(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            inputs, self._weight, self._bias, "none", [], ""
        )
        return outputs


class HalfStoredLinear(Linear):
    """Float32 arithmetic on weights kept in 16 bits, which halves what a step reads from memory.

    It is for weights that came from a 16-bit checkpoint, and so lose nothing.
    """

    def _store(self, weight: Tensor) -> None:
        scale = _half_scale(weight)
        self._unscale = torch.tensor(1 / scale)
        self._packed = torch.ops.quantized.linear_prepack_fp16((weight * scale).contiguous(), self._bias)

    def _multiply(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(
            inputs * self._unscale, self._packed
        )
        return outputs


Layout = Callable[[Tensor, Tensor | None], Linear]
"""Makes a layer from a weight [outputs, inputs] and a bias."""


def _half_scale(weight: Tensor) -> float:
    """The power of two that takes the largest weight to the top of float16's range."""
    largest = max(abs(float(bound)) for bound in weight.detach().aminmax())
    return math.ldexp(1, min(15 - math.frexp(largest)[1], 40))


def _fits_half(weight: Tensor) -> bool:
    """Whether float16 holds these weights.

    Only weights over 2**29 times smaller than the largest may round, by less than a float32 sum does.
    """
    scale = _half_scale(weight)
    scaled = (rows * scale for rows in weight.detach().split(1024))
    return all((rows.half().float() - rows).abs().max() <= 2**-25 for rows in scaled)


def _for_x86(compact: bool, weight: Tensor, bias: Tensor | None) -> Linear:
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    if compact and has_fbgemm and hasattr(torch.ops.quantized, "linear_dynamic_fp16") and _fits_half(weight):
        return HalfStoredLinear(weight, bias)
    if hasattr(torch.ops.mkldnn, "_reorder_linear_weight") and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return PrepackedLinear(weight, bias)
    return Linear(weight, bias)


def best_layout(module: nn.Module, *, compact: bool = True) -> Layout:
    """Return the fastest layout that keeps this model's weights exact on this machine.

    `compact` allows 16-bit storage, which suits passes of a few rows. Passes of hundreds are quicker without
    it.
    """
    # The operators are private, so each is looked for. Their gain has been measured only on x86.
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    in_float32 = all(weight.is_cpu and weight.dtype == torch.float32 for weight in module.parameters())
    return partial(_for_x86, compact) if on_x86 and in_float32 else Linear


def weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Return a layer's weight as [outputs, inputs], whichever way it is stored, and its bias."""
    weight, bias = layer.get_parameter("weight"), layer.bias
    assert isinstance(bias, Tensor | None)
    return weight.T if isinstance(layer, Conv1D) else weight, bias


def relayout(module: PreTrainedModel, layout: Layout) -> None:
    """Put each linear layer into `layout`, one at a time, so that the weights are never held twice."""
    head = module.get_output_embeddings()
    read_as_matrices = {layer.kv_b_proj for layer in latent_layers(module)}
    names = [name for name, child in module.named_modules() if type(child) in (nn.Linear, Conv1D)]
    for name in names:
        old = module.get_submodule(name)
        if old in read_as_matrices:
            continue
        new = layout(*weight_and_bias(old))
        module.set_submodule(name, new)
        if old is not head:  # the head's weight may be the embedding's
            give_up_weight(old, new)


def give_up_weight(old: nn.Module, new: Linear) -> None:
    """Takes the weight from a layer that `new` replaces, and returns its pages to the system.

    Dropping the tensor is not enough. A checkpoint's mapped file stays resident while any tensor in it lives,
    which would double the memory of a float32 model.
    """
    weight = old.get_parameter("weight")
    del old.weight
    if type(new) is not Linear and weight.is_cpu and weight.is_contiguous():
        discard(weight)
