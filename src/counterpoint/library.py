"""The weights that one `LLM` holds: its model, and the other models and adapters that methods name."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from counterpoint.errors import InputError
from counterpoint.extraction.cache import cached_extraction
from counterpoint.methods.base import AdapterFolder, Branch, ExtractedFrom, ServedAdapterOff
from counterpoint.models.adapter import Adapter
from counterpoint.models.adapter_folder import WEIGHTS, AdapterRecord, read_factors, read_record
from counterpoint.models.budget import KVBudget, spare_memory
from counterpoint.models.hub import locate
from counterpoint.models.linear import Quantization
from counterpoint.models.loading import LoadSettings, load_model, load_tokenizer
from counterpoint.models.model import Model, Origin
from counterpoint.models.runner import Variant
from counterpoint.models.selection import RunnerName
from counterpoint.models.served_adapter import Unadapted, unwrap_peft
from counterpoint.names import Name, name_of, unknown_name
from counterpoint.prompts.builder import PromptBuilder

LEAST_PREFIX_MEMORY = 64 * 2**20


@dataclass(frozen=True)
class Weights:
    model: Model
    variant: Variant
    builder: PromptBuilder


class Library:
    """Loads each thing on first use, and keeps it."""

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase | None,
        settings: LoadSettings,
        *,
        runner: RunnerName,
        quantization: Quantization | None,
        max_model_len: int | None,
        kv_memory: int | None,
    ) -> None:
        # The paged runner takes the whole budget as its pool, so only the main model is on it.
        self._runner: RunnerName = "auto" if runner == "paged" else runner
        self._kv_memory = kv_memory
        self._quantization = quantization
        self._lock = threading.Lock()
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
        self.main = Model(
            module,
            tokenizer,
            origin=origin,
            runner=runner,
            quantization=quantization,
            max_model_len=max_model_len,
        )
        self._adopt(self.main)
        self.builder = PromptBuilder(tokenizer, self.main.name)
        self._others: dict[str, tuple[Model, PromptBuilder]] = {}
        self._adapters: dict[Path, tuple[int, AdapterRecord, Adapter]] = {}
        self._extracted: dict[ExtractedFrom, Path] = {}
        self._unadapted: Unadapted | None = None
        self._sealed: dict[Name, Weights] | None = None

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

    def seal(self, named: Mapping[Name, Branch]) -> None:
        """Loads what these branches use. From then on only these names are known, and no file is read."""
        self._sealed = {name: self.weights(replace(own, own_template=True)) for name, own in named.items()}

    def weights(self, branch: Branch) -> Weights:
        if self._sealed is not None and (name := name_of(branch)):
            if name not in self._sealed:
                raise unknown_name(name, self._sealed)
            found = self._sealed[name]
            return found if branch.own_template else replace(found, builder=self.builder)
        with self._lock:
            if branch.model is None:
                return Weights(self.main, self._variant(branch.adapter), self.builder)
            if branch.adapter is not None:
                raise InputError(f"The {branch.name} branch names a model and an adapter. Keep one.")
            model, builder = self._other(locate(branch.model))
            return Weights(model, None, builder if branch.own_template else self.builder)

    def _adopt(self, model: Model) -> None:
        model.runner.budget = self.budget
        self.budget.limit = self._kv_memory or self.budget.used + spare_memory(model.runner.device)

    def _other(self, name: str) -> tuple[Model, PromptBuilder]:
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
            )
            known = {
                token: index for token, index in model.vocabulary.items() if index < model.vocabulary_size
            }
            self.main.check_shares_vocabulary(name, known)
            if model.has_encoder != self.main.has_encoder:
                raise InputError(f"Only one of {self.main.name} and {name} has an encoder. Use two alike.")
            self._adopt(model)
            self._others[name] = model, PromptBuilder(tokenizer, name)
        return self._others[name]

    def _variant(self, wanted: AdapterFolder | ExtractedFrom | ServedAdapterOff | None) -> Variant:
        if wanted is None:
            return None
        if self.main.has_encoder:
            raise InputError(f"Adapters need a decoder-only model, and {self.main.name} has an encoder.")
        if isinstance(wanted, ServedAdapterOff):
            self._unadapted = self._unadapted or Unadapted(self.main.module)
            return self._unadapted
        if self.main.serves_adapter:
            raise InputError(
                f"{self.main.name} is a PEFT adapter, so its base is already loaded. Write lgcd with no "
                "adapter or base."
            )
        if isinstance(wanted, AdapterFolder):
            return self._adapter(Path(wanted.path).expanduser(), wanted.verify)
        if wanted not in self._extracted:
            self._extracted[wanted] = cached_extraction(
                self.main, wanted.base, wanted.rank, wanted.scope, self._settings.trust_remote_code
            )
        return self._adapter(self._extracted[wanted], verify=True)

    def _adapter(self, folder: Path, verify: bool) -> Adapter:
        key = folder.resolve()
        written = (folder / WEIGHTS).stat().st_mtime_ns if (folder / WEIGHTS).is_file() else 0
        if key not in self._adapters or self._adapters[key][0] != written:
            record = read_record(folder)
            self._adapters[key] = (
                written,
                record,
                Adapter(self.main.module, read_factors(folder, record), folder),
            )
        _, record, adapter = self._adapters[key]
        if verify:
            self._check_made_for_main(folder, record)
        return adapter

    def _check_made_for_main(self, folder: Path, record: AdapterRecord) -> None:
        override = f"If it is a quantised copy of {record.adapted.name}, add verify=false to the method."
        if self.main.digests is None:
            raise InputError(
                f"{self.main.name} is quantised, so the adapter {folder} cannot be checked. {override}"
            )
        if not record.digests.items() <= self.main.digests.items():
            raise InputError(
                f"The adapter {folder} was extracted for another model: {record.adapted.name} as it was "
                f"then. The weights of {self.main.name} differ. Run `counterpoint extract` with it as "
                f"--adapted. {override}"
            )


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
