"""Gets the systems ready: the controls that they need, their identities, and one model at a time."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterpoint.backends.registry import backend_of, loading_for
from counterpoint.batch.cluster import Answer, Assignment, Cluster
from counterpoint.batch.identity import (
    checkers_identity,
    digest,
    method_identity,
    model_identity,
    weights_identity,
)
from counterpoint.errors import InputError
from counterpoint.evaluation.config import Evaluation, System
from counterpoint.evaluation.controls import with_controls
from counterpoint.evaluation.merging import check_merge, merged_model
from counterpoint.evaluation.results import method_names
from counterpoint.llm import LLM
from counterpoint.methods import load_methods, parse_method
from counterpoint.methods.released import released_spec, with_released_defaults
from counterpoint.planning.checks import outline_branches

# Drafts would make methods ask different things of one text, and most of a batch only waits for its leaders.
TOGETHER: dict[str, Any] = {
    "output_memory": "1GB",
    "prefix_memory": "1GB",
    "speculation": False,
    "max_batch": 192,
    "compact_weights": False,
}


def ready_systems(evaluation: Evaluation, *, released_defaults: bool) -> list[System]:
    """The systems to run, with their controls. Raises for a method or a model that does not exist.

    With `released_defaults`, each method means what it did in format 1 of the output folder.
    """
    for path in evaluation.comparison.method_files:
        load_methods(path)
    systems = with_controls(evaluation.systems)
    for system in systems:
        identity(system)
        loading_for([system.method], system.loading)
        if system.merge:
            check_merge(system.merge)
    return list(map(under_released_defaults, systems)) if released_defaults else systems


def under_released_defaults(system: System) -> System:
    """The system as format 1 ran it. If its spec means something else today, its name says what ran."""
    method = parse_method(system.method)
    released = with_released_defaults(method, sampling=bool(system.options.get("temperature")))
    spec = system.method if released == method else str(released)
    name = spec if system.name == system.method else system.name
    return system.model_copy(update={"name": name, "released_method": spec})


def find_baseline(systems: Sequence[System], name: str | None) -> System:
    """The system with that name. With no name: the first plain one, or else the first."""
    if name is None:
        plain = [
            system for system in systems if method_names(system.method) == {"plain"} and not system.merge
        ]
        return (plain or systems)[0]
    for system in systems:
        if system.is_called(name):
            return system
    names = ", ".join(system.name for system in systems)
    raise InputError(f"The baseline {name!r} is not among the systems: {names}.")


def identity(system: System) -> dict[str, Any]:
    """All that decides a system's predictions, besides what it is asked."""
    merge = system.merge and system.merge.model_dump() | {"base": weights_identity(system.merge.base)}
    method = method_identity(parse_method(system.method))
    if system.released_method:
        method["spec"] = released_spec(parse_method(system.method))
    found = {"model": model_identity(system.model, system.loading), "method": method}
    return found | checkers_identity(system.options) | ({"merge": merge} if merge else {})


def file_name(name: str, content: object) -> str:
    """A name that any file system takes, and that changes with `content`."""
    return f"{re.sub(r'[^A-Za-z0-9.=-]+', '_', name).strip('._')[:60]}-{digest(content)[:10]}"


def by_models(systems: Sequence[System]) -> list[list[System]]:
    """Groups the systems that share their models."""
    keys = [_models_of(system) for system in systems]
    groups = defaultdict(list)
    for key, system in zip(keys, systems, strict=True):
        groups[keys.index(key)].append(system)
    return list(groups.values())


def in_loading_order(systems: Sequence[System]) -> list[System]:
    """The systems in an order that loads each model once."""
    return [system for group in by_models(systems) for system in group]


def _models_of(system: System) -> object:
    others = {branch.model for branch in outline_branches(parse_method(system.method))}
    return system.model, system.merge, loading_for([system.method], system.loading), others


@dataclass
class Stage:
    """Holds the models of one system, and frees them before it loads another's."""

    folder: Path
    cluster: Cluster | None = None
    together: bool = False
    _models: object = None
    _llm: LLM | None = None

    def ask(self, systems: Sequence[System], answer: Answer, items: Sequence[Any]) -> Iterator[Any]:
        """Calls `answer(llm, items)` here or on the cluster, with the models that `systems` share."""
        if self.cluster:
            specs = [system.spec for system in systems]
            return self.cluster.spread(Assignment(*self._arguments(systems[0]), specs, answer), items)
        return iter(answer(self.load(systems[0]), items))

    def activity(self) -> str:
        """How much work the model that is held here has done, for a progress bar."""
        llm = self._llm
        return f"{llm.stats.tokens_fed:,} tokens computed" if llm else ""

    def _arguments(self, system: System) -> tuple[str, dict[str, Any]]:
        model, loading = system.model, loading_for([system.method], system.loading)
        if self.together and backend_of(loading).has_logits_cache:
            loading = TOGETHER | loading
        if system.merge:
            name = file_name(system.merge.method, {**identity(system), "method": None})
            model = merged_model(
                model, loading.pop("revision", None), system.merge, self.folder / "merges" / name
            )
        return model, loading

    def load(self, system: System) -> LLM:
        """The system's model, with no prefix cached. It is loaded unless it is the one already held."""
        if self._llm is None or self._models != _models_of(system):
            self.clear()
            model, loading = self._arguments(system)
            print(f"Loading {model}", file=sys.stderr)
            self._llm, self._models = LLM(model, **loading), _models_of(system)
        self._llm.clear_prefixes()
        return self._llm

    def clear(self) -> None:
        """Frees the models."""
        if self._llm is not None:
            self._llm.close()
            self._llm = None
