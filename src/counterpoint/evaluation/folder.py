"""An evaluation's output folder: who may write to it, and the last steps that every evaluation shares."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from counterpoint.datasets.output import exclusive, read_versioned, write_json
from counterpoint.errors import CounterpointWarning, InputError, warn, warn_of_idle_gate
from counterpoint.evaluation.config import Comparison, System
from counterpoint.evaluation.report import write_report
from counterpoint.evaluation.results import FORMAT_VERSION, Results, summarise
from counterpoint.evaluation.runs import Cell

MARKER = "evaluation.json"
OWN_FILES = (
    "results.json",
    "report.html",
    "rows.jsonl",
    "table.csv",
    "table.md",
    "table.tex",
    "summary.md",
    "predictions",
    "cache",
)


@dataclass
class Folder:
    path: Path
    warnings: dict[str, None] = field(default_factory=dict)

    def publish(
        self, cells: Sequence[Cell], baseline: System, comparison: Comparison, settings: Any
    ) -> Results:
        for cell in cells:
            _warn_of_gaps(cell)
        results = summarise(cells, baseline.name, comparison)
        results |= {"warnings": list(self.warnings), "settings": settings}
        write_report(self.path, cells, results)
        return results


@contextmanager
def opened(path: Path) -> Iterator[Folder]:
    """Also notes our warnings as they are shown, for the report."""
    folder, show = Folder(path), warnings.showwarning

    def note(message: Warning | str, category: type[Warning], *details: Any, **more: Any) -> None:
        if issubclass(category, CounterpointWarning):
            folder.warnings[str(message)] = None
        show(message, category, *details, **more)

    if (path / MARKER).exists():
        read_versioned(path / MARKER, FORMAT_VERSION)
    elif taken := [name for name in OWN_FILES if (path / name).exists()]:
        raise InputError(f"{path} holds a {taken[0]} that no evaluation wrote. Choose another --output.")
    with exclusive(path, path / ".lock"), warnings.catch_warnings():
        write_json(path / MARKER, {"format_version": FORMAT_VERSION})
        warnings.showwarning = note
        yield folder


def link_baselines(cells: Sequence[Cell], baseline: System) -> None:
    baselines = {cell.dataset: cell for cell in cells if cell.system is baseline}
    for cell in cells:
        cell.baseline = None if cell.system is baseline else baselines[cell.dataset]


def _warn_of_gaps(cell: Cell) -> None:
    name = f"{cell.system.name} on {cell.dataset.name}"
    if errors := [prediction["error"] for prediction in cell.predictions if prediction.get("error")]:
        warn(f"{len(errors)} rows of {name} failed, and are left out of its figures. The first: {errors[0]}")
    if unparsed := cell.unparsed.total():
        warn(f"{unparsed} of the judge's replies for {name} could not be read, and are left out.")
    texts = [own["text"] for _, _, own in cell.answers() if "text" in own]
    if (empty := sum(not text.strip() for text in texts)) > len(texts) / 2:
        warn(
            f"{empty} of {len(texts)} answers of {name} are empty, so its figures say little. "
            "The prompt may not suit the model: a chat model needs its chat template."
        )
    rates = [own["gate_rate"] for _, _, own in cell.answers() if own.get("gate_rate") is not None]
    if rates and not any(rates):
        warn_of_idle_gate(name)
