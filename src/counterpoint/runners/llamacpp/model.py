"""A GGUF model made ready for the engine."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import llama_cpp
import torch

from counterpoint.config import EngineConfig
from counterpoint.errors import InputError, warn
from counterpoint.methods.base import ExtractedFrom
from counterpoint.models.adapter_folder import AdapterRecord, read_factors
from counterpoint.models.describe import lowered_window
from counterpoint.models.gguf import gguf_files
from counterpoint.models.info import ModelInfo, Origin
from counterpoint.runners.llamacpp.adapter import MatrixLayout, load_lora
from counterpoint.runners.llamacpp.pool import Pool
from counterpoint.runners.llamacpp.runner import LlamaCppRunner
from counterpoint.runners.llamacpp.tokenizer import GgufTokenizer
from counterpoint.runners.llamacpp.trial import try_model
from counterpoint.runners.llamacpp.weights import ALL_LAYERS, Weights
from counterpoint.runners.model import RunnerModel

SAMPLED_PLACES = 256
SAMPLED_BYTES = 1024


class GgufModel(RunnerModel):
    """A GGUF file on llama.cpp. `name` is its absolute path, or its name on the hub."""

    runner: LlamaCppRunner

    def __init__(self, name: str, config: EngineConfig) -> None:
        gpu_layers = choose_gpu_layers(config)
        self._files = gguf_files(name, config.revision)
        self._threads = torch.get_num_threads()
        facts = try_model(name, self._files, self._threads)
        try:
            self._weights = Weights(self._files, gpu_layers)
            self.runner = LlamaCppRunner(self._weights, facts, self._threads)
            self.runner.pool.open()
        except (InputError, MemoryError) as error:
            raise InputError(
                f"llama.cpp cannot load {name}: {error}.\nIf it does not fit in memory, lower --gpu-layers "
                "(gpu_layers in Python), or use a smaller quantisation."
            ) from None
        tokenizer = GgufTokenizer(self._weights, name)
        info = _describe(name, self._weights, tokenizer, config.max_model_len)
        super().__init__(replace(info, hidden_states="last" if facts.gives_states else "none"), tokenizer)
        self.origin = Origin(name, config.revision)
        self.runner.reason = _reason(self._weights, gpu_layers)
        self._digests: dict[frozenset[str], dict[str, str]] = {}
        _warn_of_missing_rules(name, self._weights)

    def digests(self, layers: Collection[str]) -> dict[str, str] | None:
        """The digests that those layers had before the model was converted, or `None` if it is quantised."""
        layout, key = self._layout, frozenset(layers)
        if self.info.quantised:
            return None
        if key not in self._digests:
            self._digests[key] = layout.digests(self._files, layers)
        return self._digests[key]

    def fingerprint(self) -> str:
        """A hash of samples from all over the files. Each quantisation of a model has its own."""
        hasher = hashlib.sha256()
        for path in self._files:
            size = path.stat().st_size
            with path.open("rb") as file:
                for place in range(SAMPLED_PLACES):
                    file.seek(place * size // SAMPLED_PLACES)
                    hasher.update(file.read(SAMPLED_BYTES))
        return hasher.hexdigest()[:16]

    def extract_adapter(self, wanted: ExtractedFrom) -> NoReturn:
        """Always raises, because extraction reads the checkpoints that GGUF files are made from."""
        raise InputError(
            f"An adapter cannot be extracted from the GGUF model {self.info.name}. Run `counterpoint "
            "extract` on the original checkpoints and write lgcd:adapter=DIR, or add rank=full."
        )

    def load_adapter(self, folder: Path, record: AdapterRecord) -> Pool:
        """Converts the adapter, and returns a pool whose passes apply it."""
        lora = load_lora(self._weights, self._layout, read_factors(folder, record), folder)
        pool = Pool(self._weights, self._threads, lora)
        try:
            pool.open()
        except MemoryError as error:
            raise InputError(f"The adapter {folder} does not fit in memory: {error}.") from None
        return pool

    def without_served_adapter(self) -> NoReturn:
        """Always raises, because a GGUF model is never a PEFT adapter."""
        raise InputError("On a GGUF model, lgcd needs an adapter. Write lgcd:adapter=DIR.")

    @cached_property
    def _layout(self) -> MatrixLayout:
        return MatrixLayout(self._weights, self.info.name)


def load_gguf_tokenizer(name: str, revision: str | None) -> GgufTokenizer:
    """Load a GGUF model's tokenizer, and none of its matrices."""
    files = gguf_files(name, revision)
    try_model(name, files, torch.get_num_threads())
    return GgufTokenizer(Weights(files, gpu_layers=0, only_vocabulary=True), name)


def choose_gpu_layers(config: EngineConfig) -> int:
    """Return how many layers llama.cpp is to put on the GPU. Asking for a GPU that it lacks is refused."""
    if config.gpu_layers and not llama_cpp.llama_supports_gpu_offload():
        raise InputError(
            f"gpu_layers is {config.gpu_layers}, but this build of llama-cpp-python finds no GPU. Leave it "
            "out, or build the package for your GPU, such as with CMAKE_ARGS=-DGGML_CUDA=on."
        )
    if str(config.device) == "cpu":
        return 0
    return ALL_LAYERS if config.gpu_layers is None else config.gpu_layers


def _describe(name: str, weights: Weights, tokenizer: GgufTokenizer, max_model_len: int | None) -> ModelInfo:
    return ModelInfo(
        name=name,
        model_type=weights.architecture,
        layers=weights.layers,
        window=lowered_window(name, weights.window or None, max_model_len),
        vocabulary_size=tokenizer.vocabulary_size,
        embedding_rows=weights.tokens,
        eos=tokenizer.end_tokens,
        quantised=weights.is_quantised,
    )


def _reason(weights: Weights, gpu_layers: int) -> str:
    place = "on the CPU"
    if weights.uses_gpu:
        count = "all" if gpu_layers == ALL_LAYERS or gpu_layers > weights.layers else gpu_layers
        place = f"with {count} layers on the GPU"
    return f"a GGUF file of {weights.architecture}, {weights.precision}, {place}"


def _warn_of_missing_rules(name: str, weights: Weights) -> None:
    if weights.metadata("tokenizer.ggml.model") == "gpt2" and not weights.metadata("tokenizer.ggml.pre"):
        warn(
            f"{name} does not say how to split text into words, so its answers may suffer. Convert it again."
        )
