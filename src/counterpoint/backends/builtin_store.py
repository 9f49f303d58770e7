"""Loads models and adapters into this process."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from counterpoint.errors import InputError
from counterpoint.models.adapter_folder import AdapterRecord, read_factors
from counterpoint.models.hub import locate
from counterpoint.models.info import Origin
from counterpoint.models.loading import LoadSettings, load_model, load_tokenizer
from counterpoint.models.served_adapter import Unadapted, unwrap_peft
from counterpoint.planning.store import Library
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.runners.budget import KVBudget, spare_memory
from counterpoint.runners.transformers.adapter import Adapter
from counterpoint.runners.transformers.linear import Quantization
from counterpoint.runners.transformers.model import Model
from counterpoint.runners.transformers.selection import RunnerName

LEAST_PREFIX_MEMORY = 64 * 2**20


class OwnLibrary(Library[Model, Adapter | Unadapted]):
    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase | None,
        settings: LoadSettings,
        *,
        runner: RunnerName,
        quantization: Quantization | None,
        compact_weights: bool,
        max_model_len: int | None,
        kv_memory: int | None,
    ) -> None:
        # The paged runner takes the whole budget as its pool, so only the main model is on it.
        self._runner: RunnerName = "auto" if runner == "paged" else runner
        self._kv_memory = kv_memory
        self._quantization = quantization
        self._compact_weights = compact_weights
        self.budget = KVBudget()
        if isinstance(model, str | os.PathLike):
            origin = Origin(locate(model), settings.revision)
            module = load_model(origin.name, settings)
            tokenizer = tokenizer or load_tokenizer(origin.name, settings)
        else:
            origin, module = None, _given_model(model, tokenizer, settings)
            settings = replace(settings, dtype=module.dtype, device=module.device)
        assert tokenizer is not None
        self._settings = replace(settings, revision=None)
        main = Model(
            module,
            tokenizer,
            origin=origin,
            runner=runner,
            quantization=quantization,
            compact_weights=compact_weights,
            max_model_len=max_model_len,
        )
        super().__init__(main, settings.trust_remote_code)
        self._adopt(main)
        self._others: dict[str, tuple[Model, PromptBuilder]] = {}
        self._unadapted: Unadapted | None = None

    @property
    def models(self) -> list[Model]:
        return [self.main, *(model for model, _ in self._others.values())]

    def default_prefix_memory(self) -> int:
        # The user may change a model of their own between calls, which would leave kept caches stale.
        if self.main.origin is None:
            return 0
        if self.main.runner.device.type == "cuda":
            return int(self.budget.limit)
        return max(self.main.runner.weight_bytes // 16, LEAST_PREFIX_MEMORY)

    def _adopt(self, model: Model) -> None:
        model.runner.budget = self.budget
        self.budget.limit = self._kv_memory or self.budget.used + spare_memory(model.runner.device)

    def _other(self, name: str) -> tuple[Model, PromptBuilder]:
        name = locate(name)
        if self.main.origin == Origin(name, None):
            return self.main, self.builder
        if name not in self._others:
            # The tokenizer first, so that a mismatch is refused before the weights are downloaded.
            tokenizer = load_tokenizer(name, self._settings)
            self.main.check_shares_vocabulary(name, tokenizer.get_vocab())
            module = load_model(name, self._settings)
            model = Model(
                module,
                tokenizer,
                origin=Origin(name, None),
                runner=self._runner,
                quantization=self._quantization,
                compact_weights=self._compact_weights,
            )
            known = {
                token: index for token, index in model.vocabulary.items() if index < model.vocabulary_size
            }
            self.main.check_shares_vocabulary(name, known)
            if model.has_encoder != self.main.has_encoder:
                raise InputError(f"Only one of {self.main.name} and {name} has an encoder. Use two alike.")
            self._adopt(model)
            self._others[name] = model, PromptBuilder(tokenizer, name, model.has_encoder)
        return self._others[name]

    def _read_adapter(self, folder: Path, record: AdapterRecord) -> Adapter:
        return Adapter(self.main.module, read_factors(folder, record), folder)

    def _without_served_adapter(self) -> Unadapted:
        self._unadapted = self._unadapted or Unadapted(self.main.module)
        return self._unadapted


def _given_model(model: Any, tokenizer: object, settings: LoadSettings) -> PreTrainedModel:
    module = unwrap_peft(model)
    if not isinstance(module, PreTrainedModel):
        raise InputError(f"The model must be a hub id, a folder or a transformers model, not {model!r:.80}.")
    if tokenizer is None:
        raise InputError("A loaded model needs its tokenizer: LLM(model, tokenizer).")
    same_dtype = str(settings.dtype).removeprefix("torch.") in ("None", "auto", str(module.dtype)[6:])
    same_device = str(settings.device) in ("None", "auto", str(module.device), module.device.type)
    if not (same_dtype and same_device) or settings.revision or settings.device_map:
        raise InputError(
            f"A loaded model is used as it is ({module.dtype} on {module.device}). Leave out revision, "
            "dtype, device and device_map, or pass the model's name."
        )
    return module
