"""The weights that one `LLM` knows: its model, and the other models and adapters that methods name."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from counterpoint.errors import InputError
from counterpoint.methods.base import AdapterFolder, Branch, ExtractedFrom, ServedAdapterOff
from counterpoint.models.adapter_folder import WEIGHTS, AdapterRecord, read_record
from counterpoint.models.base import Model
from counterpoint.planning.plan import BranchPlan
from counterpoint.prompts.builder import PromptBuilder


class _LoadedAdapter(NamedTuple):
    modified: int
    record: AdapterRecord
    adapter: Any


class ModelStore:
    """Finds the weights for a branch. It loads each adapter on first use, and again if its file changes."""

    def __init__(self, main: Model, second_model: Callable[[str], Model]) -> None:
        """`second_model` returns the model of that name, such as an amateur, and loads it if need be."""
        self._main = main
        self._second_model = second_model
        self._lock = threading.Lock()
        self._builders: dict[Model, PromptBuilder] = {}
        self._adapters: dict[Path, _LoadedAdapter] = {}
        self.main_builder = self._builder(main)

    def resolve(self, branch: Branch) -> BranchPlan:
        """The branch with its model, its adapter and its prompt builder, and as yet no prompt."""
        if branch.model is not None and branch.adapter is not None:
            raise InputError(f"The {branch.name} branch names a model and an adapter. Keep one.")
        with self._lock:
            if branch.model is not None:
                model = self._second_model(branch.model)
                return BranchPlan(
                    branch, model, None, self._builder(model if branch.own_template else self._main)
                )
            adapter = None if branch.adapter is None else self._adapter(branch.adapter)
            return BranchPlan(branch, self._main, adapter, self.main_builder)

    def _builder(self, model: Model) -> PromptBuilder:
        if model not in self._builders:
            self._builders[model] = PromptBuilder(model.tokenizer, model.info.name, model.info.has_encoder)
        return self._builders[model]

    def _adapter(self, wanted: AdapterFolder | ExtractedFrom | ServedAdapterOff) -> Any:
        info = self._main.info
        if info.has_encoder:
            raise InputError(f"Adapters need a decoder-only model, and {info.name} has an encoder.")
        if isinstance(wanted, ServedAdapterOff):
            return self._main.without_served_adapter()
        if info.serves_adapter:
            raise InputError(
                f"{info.name} is a PEFT adapter, so its base is already loaded. Write lgcd with no "
                "adapter or base."
            )
        if isinstance(wanted, ExtractedFrom):
            return self._load(self._main.extract_adapter(wanted)).adapter
        folder = Path(wanted.path).expanduser()
        loaded = self._load(folder)
        if wanted.verify:
            self._check_made_for_main(folder, loaded.record)
        return loaded.adapter

    def _load(self, folder: Path) -> _LoadedAdapter:
        key = folder.resolve()
        modified = (folder / WEIGHTS).stat().st_mtime_ns if (folder / WEIGHTS).is_file() else 0
        if key not in self._adapters or self._adapters[key].modified != modified:
            record = read_record(folder)
            self._adapters[key] = _LoadedAdapter(modified, record, self._main.load_adapter(folder, record))
        return self._adapters[key]

    def _check_made_for_main(self, folder: Path, record: AdapterRecord) -> None:
        name, digests = self._main.info.name, self._main.digests(record.digests)
        override = f"If it is a quantised copy of {record.adapted.name}, add verify=false to the method."
        if digests is None:
            raise InputError(f"{name} is quantised, so the adapter {folder} cannot be checked. {override}")
        if not record.digests.items() <= digests.items():
            raise InputError(
                f"The adapter {folder} was extracted for another model: {record.adapted.name} as it was "
                f"then. The weights of {name} differ. Run `counterpoint extract` with it as "
                f"--adapted. {override}"
            )
