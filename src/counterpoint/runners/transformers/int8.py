"""Linear layers with int8 weights, on PyTorch's FBGEMM kernels."""

import warnings

import torch
from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.errors import InputError
from counterpoint.runners.transformers.linear import Linear

# Activations get 7 bits, because AVX2 sums pairs of products in 16.
ACTIVATION_LIMIT = 63
RESIDUAL_SCALE = 2 * ACTIVATION_LIMIT
KERNEL = "linear_with_input_q_dq_qweight_dq_output_fp32"


class Int8Linear(Linear):
    """A linear layer whose weights are rounded to int8, with one scale for each output.

    The kernel rounds activations too, and a language model's outliers would wreck that. So each row is scaled
    by itself and sent twice: rounded, and what the rounding left over.
    """

    def _store(self, weight: Tensor) -> None:
        scales = weight.abs().amax(1).clamp_min(1e-12) / 127
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # torch deprecates its quantised tensor type
            rounded = torch.quantize_per_channel(
                weight.contiguous(),
                scales.double(),
                torch.zeros_like(scales, dtype=torch.long),
                0,
                torch.qint8,
            )
        self._packed = torch.ops.quantized.linear_prepack(rounded, None)
        self._kernel = getattr(torch.ops.quantized, KERNEL).default

    def _multiply(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        steps = rows.abs().amax(-1, keepdim=True).clamp_min_(1e-30).div_(ACTIVATION_LIMIT)
        scaled = rows / steps
        coarse = scaled.round()
        both = torch.cat([coarse, scaled.sub_(coarse).mul_(RESIDUAL_SCALE)])
        high, low = self._kernel(both, 1.0, ACTIVATION_LIMIT + 1, self._packed).chunk(2)
        outputs = torch.add(high, low, alpha=1 / RESIDUAL_SCALE).mul_(steps)
        if self._bias is not None:
            outputs += self._bias
        return outputs.view(*inputs.shape[:-1], self.out_features)


def check_int8(module: PreTrainedModel, name: str, rearrangeable: bool) -> None:
    """Refuse int8 where it cannot run. `rearrangeable` says that we may replace the model's layers."""
    if not rearrangeable:
        raise InputError(
            f"int8 needs an unquantised model that is loaded by name and runs on the packed runner, and "
            f"{name} is not one. Leave out the quantization."
        )
    if not all(weight.is_cpu and weight.dtype == torch.float32 for weight in module.parameters()):
        raise InputError("int8 starts from float32 on a CPU. Set device cpu and dtype float32.")
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not hasattr(torch.ops.quantized, KERNEL):
        raise InputError(
            "int8 needs an x86 CPU and a build of torch with FBGEMM. Leave out the quantization."
        )
