"""Converts an adapter that `extract` wrote into a LoRA that llama.cpp can apply to a GGUF model."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import torch
from torch import Tensor

from counterpoint.errors import InputError, writing
from counterpoint.models.adapter_folder import Factors
from counterpoint.models.matrices import sample_digest, sample_step
from counterpoint.runners.llamacpp.weights import Weights, take_error

# llama.cpp's converter may rearrange a matrix, and an adapter must follow it. These are the architectures for
# which we know how: it leaves the matrices as they are, or it reorders the rows of the queries and keys.
AS_THEY_ARE = ("gemma", "gemma2", "gemma3", "gpt2", "olmo2", "phi3", "qwen2", "qwen3", "qwen3moe")
REORDERED = ("granite", "llama", "mistral3", "smollm3")
_HEAD_COUNTS = {"attn_q": "head_count", "attn_k": "head_count_kv"}
_STORED_TRANSPOSED = ("gpt2",)


class MatrixLayout:
    """Where the matrices of a transformers model are in its GGUF file, and in which order their rows are."""

    def __init__(self, weights: Weights, name: str) -> None:
        if weights.architecture not in AS_THEY_ARE + REORDERED:
            raise InputError(
                f"An adapter cannot be converted for {name}, whose architecture is {weights.architecture}. "
                "Convert the base to GGUF too, and write lgcd:base=BASE.gguf,rank=full."
            )
        self._weights = weights
        architectures = {spelling: key for key, spelling in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(architectures[weights.architecture], weights.layers)

    def tensor_name(self, layer: str) -> str | None:
        """Return the GGUF name of a transformers layer's matrix, or `None` if it has none."""
        # A model that also reads images keeps its text layers one level deeper.
        found = self._names.get_name(layer.replace("language_model.", ""))
        return f"{found}.weight" if found else None

    def row_order(self, tensor_name: str, rows: int) -> Tensor:
        """Return, for each row of the GGUF matrix, which row of the transformers matrix it is."""
        order, count = torch.arange(rows), _HEAD_COUNTS.get(tensor_name.split(".")[-2])
        if count is None or self._weights.architecture not in REORDERED:
            return order
        prefix = f"{self._weights.architecture}.attention"
        heads = int(
            self._weights.metadata(f"{prefix}.{count}") or self._weights.metadata(f"{prefix}.head_count") or 1
        )
        if rows % (2 * heads):
            return order  # another model's matrix, which llama.cpp then refuses for its shape
        # RoPE pairs a head's two halves in transformers, and neighbouring rows in llama.cpp.
        return order.view(heads, 2, -1).transpose(1, 2).flatten()

    def digests(self, files: Sequence[Path], layers: Iterable[str]) -> dict[str, str]:
        """Return the digests that these layers had in transformers. The files must hold floats."""
        tensors = {tensor.name: tensor for file in files for tensor in gguf.GGUFReader(file).tensors}
        digests = {}
        for layer in layers:
            tensor = tensors.get(self.tensor_name(layer) or "")
            if tensor is not None:
                matrix = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
                matrix = matrix[self.row_order(tensor.name, len(matrix)).argsort()]
                if self._weights.architecture in _STORED_TRANSPOSED:
                    matrix = matrix.T
                digests[layer] = sample_digest(matrix[:: sample_step(len(matrix))])
        return digests


def load_lora(weights: Weights, layout: MatrixLayout, factors: Mapping[str, Factors], label: Path) -> Any:
    """Return llama.cpp's handle of the adapter, which lives as long as `weights`. `label` is for messages."""
    with writing(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "adapter.gguf"
        writer = gguf.GGUFWriter(path, weights.architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # llama.cpp then leaves the product unscaled
        for layer, (down, up) in factors.items():
            name = layout.tensor_name(layer)
            if name is None:
                raise _does_not_fit(label, f"it has a matrix for {layer}, which the model lacks")
            writer.add_tensor(f"{name}.lora_a", down.float().numpy())
            writer.add_tensor(f"{name}.lora_b", up[layout.row_order(name, len(up))].float().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        with weights.lock:
            lora = llama_cpp.llama_adapter_lora_init(weights.pointer, os.fsencode(path))
    if not lora:
        raise _does_not_fit(label, take_error())
    return lora


def _does_not_fit(label: Path, cause: str) -> InputError:
    return InputError(f"The adapter {label} does not fit this model: {cause}. Extract one for this model.")
