"""The weights that one `LLM` knows: its model, and the other models and adapters that methods name."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from counterpoint.errors import InputError
from counterpoint.extraction.cache import ExtractionCache
from counterpoint.methods.base import AdapterFolder, Branch, ExtractedFrom, ServedAdapterOff
from counterpoint.models.adapter_folder import WEIGHTS, AdapterRecord, read_record
from counterpoint.models.info import ModelInfo
from counterpoint.planning.names import Name, name_of, unknown_name
from counterpoint.prompts.builder import PromptBuilder

M = TypeVar("M", bound=ModelInfo)
V = TypeVar("V")
"""How a backend holds an adapter."""


@dataclass(frozen=True)
class Weights(Generic[M, V]):
    model: M
    variant: V | None
    builder: PromptBuilder


class Library(ABC, Generic[M, V]):
    """Loads each thing on first use, and keeps it."""

    def __init__(self, main: M, trust_remote_code: bool) -> None:
        self.main = main
        self.builder = PromptBuilder(main.tokenizer, main.name, main.has_encoder)
        self._lock = threading.Lock()
        self._adapters: dict[Path, tuple[int, AdapterRecord, V]] = {}
        revision, module = (main.origin.revision, None) if main.origin else (None, main.module)
        self._extractions = ExtractionCache(main.name, revision, module, trust_remote_code)
        self._sealed: dict[Name, Weights[M, V]] | None = None

    @abstractmethod
    def _other(self, name: str) -> tuple[M, PromptBuilder]: ...

    @abstractmethod
    def _read_adapter(self, folder: Path, record: AdapterRecord) -> V: ...

    @abstractmethod
    def _without_served_adapter(self) -> V: ...

    def seal(self, named: Mapping[Name, Branch]) -> None:
        """Loads what these branches use. From then on only these names are known, and no file is read."""
        self._sealed = {name: self.weights(replace(own, own_template=True)) for name, own in named.items()}

    def weights(self, branch: Branch) -> Weights[M, V]:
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
            model, builder = self._other(branch.model)
            return Weights(model, None, builder if branch.own_template else self.builder)

    def _variant(self, wanted: AdapterFolder | ExtractedFrom | ServedAdapterOff | None) -> V | None:
        if wanted is None:
            return None
        if self.main.has_encoder:
            raise InputError(f"Adapters need a decoder-only model, and {self.main.name} has an encoder.")
        if isinstance(wanted, ServedAdapterOff):
            return self._without_served_adapter()
        if self.main.serves_adapter:
            raise InputError(
                f"{self.main.name} is a PEFT adapter, so its base is already loaded. Write lgcd with no "
                "adapter or base."
            )
        if isinstance(wanted, AdapterFolder):
            return self._adapter(Path(wanted.path).expanduser(), wanted.verify)
        return self._adapter(self._extractions.folder(wanted, self.main.digests), verify=False)

    def _adapter(self, folder: Path, verify: bool) -> V:
        key = folder.resolve()
        written = (folder / WEIGHTS).stat().st_mtime_ns if (folder / WEIGHTS).is_file() else 0
        if key not in self._adapters or self._adapters[key][0] != written:
            record = read_record(folder)
            self._adapters[key] = written, record, self._read_adapter(folder, record)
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
