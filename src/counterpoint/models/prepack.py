"""Linear layers in oneDNN's blocked layout, on which a few rows cost little more than one."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

TYPICAL_ROWS = 4


class PrepackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), TYPICAL_ROWS)
        self._bias = None if bias is None else bias.detach().clone()

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self.out_features)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
        return outputs


def can_prepack(module: nn.Module) -> bool:
    # The operators are private, and their gain has been measured only on x86.
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and all(p.device.type == "cpu" and p.dtype == torch.float32 for p in module.parameters())
    )


def prepack(module: nn.Module) -> None:
    """Replaces the layers one at a time, so that each original is freed before the next is copied."""
    for name in [name for name, child in module.named_modules() if type(child) in (nn.Linear, Conv1D)]:
        layer = module.get_submodule(name)
        weight, bias = layer.get_parameter("weight"), layer.bias
        assert isinstance(bias, Tensor | None)
        module.set_submodule(name, PrepackedLinear(weight.T if isinstance(layer, Conv1D) else weight, bias))
