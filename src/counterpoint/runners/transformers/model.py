"""A transformers model made ready for the engine."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Self

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from counterpoint.config import EngineConfig
from counterpoint.errors import InputError
from counterpoint.extraction.cache import ExtractionCache
from counterpoint.methods.base import ExtractedFrom
from counterpoint.models.adapter_folder import AdapterRecord, read_factors
from counterpoint.models.describe import describe_model, no_tokenizer
from counterpoint.models.hub import locate
from counterpoint.models.info import Origin
from counterpoint.models.loading import LoadSettings, check_tokenizer, load_model, load_tokenizer
from counterpoint.models.matrices import fingerprint, matrix_digests, parameter_digests
from counterpoint.models.served_adapter import Unadapted, adapter_layers, unwrap_peft
from counterpoint.runners.model import RunnerModel
from counterpoint.runners.transformers.adapter import Adapter
from counterpoint.runners.transformers.host_memory import return_freed_memory
from counterpoint.runners.transformers.int8 import Int8Linear, check_int8
from counterpoint.runners.transformers.linear import Linear, best_layout, relayout
from counterpoint.runners.transformers.packed import FusedRunner, PackedRunner
from counterpoint.runners.transformers.selection import choose_runner

# Each runner is tried on this at load.
SAMPLE_TEXT = "The old bridge over the river was closed for repairs last spring, and it opened again in May."


class TransformersModel(RunnerModel):
    """A transformers module, on the fastest runner that gives its logits."""

    def __init__(
        self,
        module: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        origin: Origin | None,
        config: EngineConfig,
    ) -> None:
        """`origin` is `None` for a model that the user loaded, whose weights must stay as they are."""
        check_tokenizer(tokenizer)
        name = origin.name if origin else module.name_or_path or type(module).__name__
        generation = getattr(module, "generation_config", None)
        info = describe_model(name, module.config, generation, tokenizer, config.max_model_len)
        embedding_rows = getattr(module.get_input_embeddings(), "num_embeddings", 0) or info.embedding_rows
        info = replace(info, embedding_rows=embedding_rows, serves_adapter=bool(adapter_layers(module)))
        super().__init__(replace(info, has_early_exits=_head_takes_hidden_states(module)), tokenizer)
        self.module = module.eval()
        self.origin = origin
        self._config = config
        self._unadapted: Unadapted | None = None
        self._extractions = ExtractionCache(
            name, origin.revision if origin else None, None if origin else module, config.trust_remote_code
        )

        sample = [token for token in tokenizer.encode(SAMPLE_TEXT) if token < info.vocabulary_size]
        if not sample:
            raise no_tokenizer(name)
        wrapped = info.quantised or info.serves_adapter
        plain_weights = origin is not None and not wrapped
        self.runner = choose_runner(module, config.runner, sample, plain_weights=plain_weights)
        self._digests = None if wrapped else matrix_digests(module)
        self._lay_out_weights(plain_weights)

    @classmethod
    def load(cls, model: object, tokenizer: PreTrainedTokenizerBase | None, config: EngineConfig) -> Self:
        """Loads a hub id or a folder, or takes a model that the user has loaded."""
        if not isinstance(model, str | os.PathLike):
            module = _check_loaded_model(model, config)
            if tokenizer is None:
                raise InputError("A loaded model needs its tokenizer: LLM(model, tokenizer).")
            return cls(module, tokenizer, None, config)
        name, settings = locate(model), _load_settings(config)
        module = load_model(name, settings)
        return cls(module, tokenizer or load_tokenizer(name, settings), Origin(name, config.revision), config)

    def digests(self, layers: Collection[str]) -> dict[str, str] | None:
        """A fingerprint of each matrix as it was loaded, or `None` if they are quantised or adapted."""
        return self._digests

    def fingerprint(self) -> str:
        """A hash of the matrices' digests, or of every parameter's if they are quantised or adapted."""
        return fingerprint(self._digests or parameter_digests(self.module))

    def extract_adapter(self, wanted: ExtractedFrom) -> Path:
        """The folder of the adapter towards a base, extracted on first use."""
        return self._extractions.folder(wanted, self._digests)

    def load_adapter(self, folder: Path, record: AdapterRecord) -> Adapter:
        """Reads an adapter's factors, to be applied to one branch's tokens in a pass."""
        return Adapter(self.module, read_factors(folder, record), folder)

    def without_served_adapter(self) -> Unadapted:
        """The served PEFT adapter switched off. Raises if that would not give the base."""
        self._unadapted = self._unadapted or Unadapted(self.module)
        return self._unadapted

    def _lay_out_weights(self, plain_weights: bool) -> None:
        """Puts the linear layers in the form that is fastest here, or rounds them if that was asked for."""
        can_change = plain_weights and isinstance(self.runner, PackedRunner)
        layout = best_layout(self.module, compact=self._config.compact_weights)
        if self._config.quantization:
            check_int8(self.module, self.info.name, can_change)
            layout = Int8Linear
            self.runner.reason += "; the weights are rounded to int8"
        if isinstance(self.runner, FusedRunner):
            self.runner.decoder.fuse(layout)
        elif can_change and layout is not Linear:
            relayout(self.module, layout)
        return_freed_memory()


def _head_takes_hidden_states(module: PreTrainedModel) -> bool:
    hidden_size = getattr(module.config.get_text_config(decoder=True), "hidden_size", 0)
    return getattr(module.get_output_embeddings(), "in_features", None) == hidden_size


def _load_settings(config: EngineConfig) -> LoadSettings:
    return LoadSettings(
        config.revision, config.dtype, config.device, config.device_map, config.trust_remote_code
    )


def _check_loaded_model(model: object, config: EngineConfig) -> PreTrainedModel:
    module = unwrap_peft(model)
    if not isinstance(module, PreTrainedModel):
        raise InputError(f"The model must be a hub id, a folder or a transformers model, not {model!r:.80}.")
    same_dtype = str(config.dtype).removeprefix("torch.") in (
        "None",
        "auto",
        str(module.dtype).removeprefix("torch."),
    )
    same_device = str(config.device) in ("None", "auto", str(module.device), module.device.type)
    if not (same_dtype and same_device) or config.revision or config.device_map:
        raise InputError(
            f"A loaded model is used as it is ({module.dtype} on {module.device}). Leave out revision, "
            "dtype, device and device_map, or pass the model's name."
        )
    return module
