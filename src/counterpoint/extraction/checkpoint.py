"""Reads a model's weights one tensor at a time."""

import json
from abc import ABC, abstractmethod
from pathlib import Path, PureWindowsPath

import torch
from accelerate.utils import align_module_device
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from counterpoint.errors import InputError
from counterpoint.models.hub import WEIGHT_FILES, auto_class, find_file, loading, locate, read_config
from counterpoint.models.matrices import linear_layers, matrix_digests, sample_digest, sample_step
from counterpoint.models.peft_folder import peft_base

FLOAT_TYPES = (
    "F64",
    "F32",
    "F16",
    "BF16",
    "torch.float64",
    "torch.float32",
    "torch.float16",
    "torch.bfloat16",
)


class WeightSource(ABC):
    """A model's linear layers, by module name. `shapes` has the shape of each layer's weight."""

    name: str
    revision: str | None = None
    module: PreTrainedModel
    """Gives the structure. It may have no weights."""
    shapes: dict[str, tuple[int, ...]]

    @abstractmethod
    def read(self, layer: str) -> Tensor:
        """Return a layer's weight as it is stored, on the CPU. It must not be changed."""

    @abstractmethod
    def digests(self) -> dict[str, str]:
        """Return what `matrix_digests` gives for the loaded model."""

    @abstractmethod
    def stamp(self) -> str:
        """Return a text that is quick to get, and changes when the weights are written again."""


class LoadedWeights(WeightSource):
    """The weights of a model in memory."""

    def __init__(self, name: str, module: PreTrainedModel) -> None:
        self.name, self.module = name, module
        self._layers = linear_layers(module)
        self.shapes = {name: tuple(layer.weight.shape) for name, layer in self._layers.items()}

    def read(self, layer: str) -> Tensor:
        """Return the layer's weight, fetched first if it is offloaded."""
        with align_module_device(self._layers[layer]):
            return self._layers[layer].weight.detach().cpu()

    def digests(self) -> dict[str, str]:
        """Return the digests of the weights as they are now."""
        return matrix_digests(self.module)

    def stamp(self) -> str:
        """Return each weight's address, and torch's count of the changes made to it."""
        weights = [layer.weight for layer in self._layers.values()]
        # A tensor that was made in inference mode has no such count.
        return str([(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights])


class Checkpoint(WeightSource):
    """The weights in the files of a folder or hub id. The model is never loaded."""

    def __init__(self, name: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        self.name, self.revision = locate(name), revision
        if peft_base(self.name, revision):
            raise InputError(
                f"{self.name} is a PEFT adapter, which needs no extraction. Load it as the model, and use "
                "lgcd with no adapter or base."
            )
        config = read_config(self.name, revision, trust_remote_code)
        if getattr(config, "quantization_config", None) is not None:
            raise refuse_quantised(self.name)
        if config.is_encoder_decoder:
            raise InputError(f"{self.name} has an encoder. Extraction is for decoder-only models.")
        with loading(self.name), torch.device("meta"):
            self.module = auto_class(config).from_config(config, trust_remote_code=trust_remote_code)

        self.files = self._weight_files()
        self.shapes = {}
        self._places: dict[str, tuple[Path, str]] = {}
        self._find_layers()

    def _find_layers(self) -> None:
        """Note each linear layer's shape, and the file and key under which it is stored."""
        transforms = get_model_conversion_mapping(self.module)
        renamings = [item for item in transforms if isinstance(item, WeightRenaming)]
        converters = [item for item in transforms if isinstance(item, WeightConverter)]
        parameters, layers = self.module.state_dict(), linear_layers(self.module)
        for file in self.files:
            with loading(self.name):
                contents = _contents(file)
            for key, (shape, dtype) in contents.items():
                # A checkpoint's names can differ from the modules', as in GPT-2 and multimodal models.
                renamed, converted = rename_source_key(
                    key, renamings, converters, self.module.base_model_prefix, parameters
                )
                layer = renamed.removesuffix(".weight")
                if layer in layers and not converted:
                    if dtype not in FLOAT_TYPES:
                        raise refuse_quantised(f"{self.name} ({key} is {dtype})")
                    self.shapes[layer], self._places[layer] = shape, (file, key)

    def read(self, layer: str, step: int = 1) -> Tensor:
        """Return every `step`th row of the layer's weight."""
        # The file is mapped anew each time, so pages that were read leave memory with their tensor.
        file, key = self._places[layer]
        with loading(self.name):
            if file.suffix == ".safetensors":
                with safe_open(file, framework="pt") as tensors:
                    tensor: Tensor = tensors.get_tensor(key)
            else:
                tensor = _map_pickle(file)[key]
        return tensor[::step]

    def digests(self) -> dict[str, str]:
        """Return the digests, reading only the sampled rows."""
        return {
            layer: sample_digest(self.read(layer, sample_step(shape[0])))
            for layer, shape in self.shapes.items()
        }

    def stamp(self) -> str:
        """Return each file's path, size and times of change."""
        stats = {str(file): file.stat() for file in self.files}
        return str([(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()])

    def _weight_files(self) -> list[Path]:
        for name in WEIGHT_FILES:
            if file := self._find(name):
                return [file]
            if index := self._find(f"{name}.index.json"):
                shards = self._shard_names(index)
                files = [self._find(shard) for shard in shards]
                if None in files:
                    raise InputError(f"{self.name} lacks its shard {shards[files.index(None)]}. Copy it in.")
                return [file for file in files if file]
        raise InputError(
            f"{self.name} has no weights. Expected {' or '.join(WEIGHT_FILES)}, or their shards."
        )

    def _shard_names(self, index: Path) -> list[str]:
        try:
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            # Windows paths read both kinds of slash.
            outside = [s for s in shards if PureWindowsPath(s).anchor or ".." in PureWindowsPath(s).parts]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{index} is not an index of shards ({error!r}). Save the model again."
            ) from None
        if outside:
            raise InputError(f"{index} names the shard {outside[0]}, outside the model's folder. Move it in.")
        return shards

    def _find(self, file: str) -> Path | None:
        return find_file(self.name, file, self.revision)


def refuse_quantised(name: str) -> InputError:
    """Return the error for extracting from the quantised model `name`."""
    return InputError(
        f"{name} is quantised, and rounding would swamp the difference. Extract from the unquantised "
        "checkpoints, then use lgcd:adapter=DIR,verify=false on the quantised model."
    )


def _map_pickle(file: Path) -> dict[str, Tensor]:
    try:
        tensors: dict[str, Tensor] = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except RuntimeError as error:
        raise ValueError(
            f"{file.name} is damaged, or older than PyTorch 1.6. Save it as safetensors."
        ) from error
    return tensors


def _contents(file: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each tensor's shape and type."""
    if file.suffix != ".safetensors":
        return {key: (tuple(tensor.shape), str(tensor.dtype)) for key, tensor in _map_pickle(file).items()}
    with safe_open(file, framework="pt") as tensors:
        slices = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118
        return {key: (tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()}
