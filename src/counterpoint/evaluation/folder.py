"""An evaluation's output folder: who may write to it, and the last steps that every evaluation shares."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from counterpoint.datasets.output import exclusive, read_versioned, write_json
from counterpoint.errors import CounterpointWarning, InputError, warn, warn_of_idle_gate
from counterpoint.evaluation.config import Comparison, Evaluation, System
from counterpoint.evaluation.controls import link_controls
from counterpoint.evaluation.earlier import EarlierReport
from counterpoint.evaluation.report import write_report
from counterpoint.evaluation.results import FORMAT_VERSION, Results, entries_of, summarise
from counterpoint.evaluation.runs import SystemRun, group_by_dataset
from counterpoint.evaluation.systems import find_baseline, ready_systems
from counterpoint.redaction import without_secrets

MARKER = "evaluation.json"
WRITTEN_FILES = (
    "results.json", "report.html", "rows.jsonl", "table.csv", "table.md", "table.tex", "summary.md",
    "predictions", "cache",
)  # fmt: skip


@dataclass
class Folder:
    """An output folder that this process has locked."""

    path: Path
    released_defaults: bool
    """Whether it was begun in format 1, and so keeps that release's defaults."""
    earlier: EarlierReport
    warnings: dict[str, None] = field(default_factory=dict)

    def ready_systems(self, evaluation: Evaluation) -> list[System]:
        """The systems to run, with their controls. Raises for an unknown method, model or baseline."""
        systems = ready_systems(evaluation, released_defaults=self.released_defaults)
        for name in filter(None, [evaluation.comparison.baseline, *evaluation.comparison.also_against]):
            if name not in self.earlier.system_names():
                find_baseline(systems, name)
        return systems

    def compared(self, runs: Sequence[SystemRun], comparison: Comparison) -> list[SystemRun]:
        """`runs` and the earlier runs on the same rows, each linked to its baseline and ready to measure."""
        compared = []
        for group in group_by_dataset(runs).values():
            joined = self.earlier.joining(group)
            systems = [run.system for run in (*group, *joined)]
            baseline = find_baseline(systems, comparison.baseline)
            first = next(run for run in (*group, *joined) if run.system is baseline)
            link_controls([*group, *joined])
            for run in (*joined, *group):
                run.baseline = None if run is first else first
                compared.append(run)
        return compared

    def publish(self, runs: Sequence[SystemRun], comparison: Comparison, settings: Any) -> Results:
        """Writes the report of the measured `runs` and of the earlier tables, and returns its results."""
        for run in runs:
            _warn_of_gaps(run)
        kept = self.earlier.kept(runs)
        entries = [entry for table in kept for entry in table.entries] + entries_of(runs, comparison)
        metrics = [metric for run in runs for metric in run.columns]
        names = {metric.name for metric in metrics}
        metrics += [metric for metric in self.earlier.metrics if metric.name not in names]
        results = summarise(entries, metrics, comparison)
        results["released_defaults"] = self.released_defaults
        results |= {"warnings": list(self.warnings), "settings": without_secrets(settings)}
        write_report(self.path, runs, [record for table in kept for record in table.records], results)
        return results


@contextmanager
def opened(path: Path) -> Iterator[Folder]:
    """Locks the folder, or refuses one that holds other files. Warnings are noted for the report."""
    released_defaults = False
    if (path / MARKER).exists():
        marker = read_versioned(path / MARKER, FORMAT_VERSION)
        released_defaults = marker["format_version"] == 1 or marker["released_defaults"]
    elif taken := [name for name in WRITTEN_FILES if (path / name).exists()]:
        raise InputError(f"{path} holds a {taken[0]} that no evaluation wrote. Choose another --output.")

    with exclusive(path, path / ".lock"), warnings.catch_warnings():
        write_json(path / MARKER, {"format_version": FORMAT_VERSION, "released_defaults": released_defaults})
        folder, show = Folder(path, released_defaults, EarlierReport(path)), warnings.showwarning

        def note(message: Warning | str, category: type[Warning], *details: Any, **more: Any) -> None:
            if issubclass(category, CounterpointWarning):
                folder.warnings[str(message)] = None
            show(message, category, *details, **more)

        warnings.showwarning = note
        yield folder


def _warn_of_gaps(run: SystemRun) -> None:
    name = f"{run.system.name} on {run.dataset.name}"
    if errors := [prediction["error"] for prediction in run.predictions if prediction.get("error")]:
        warn(f"{len(errors)} rows of {name} failed. The first: {errors[0]}")
    if unparsed := run.unparsed.total():
        warn(f"{unparsed} of the judge's replies for {name} could not be read, and are left out.")
    texts = [found["text"] for _, row, found in run.answers() if "text" in found and not row.unanswerable]
    empty = sum(not text.strip() for text in texts)
    if empty > len(texts) / 2:
        warn(
            f"{empty} of {len(texts)} answers of {name} are empty, so its figures say little. "
            "The prompt may not suit the model: a chat model needs its chat template."
        )
    rates = [found["gate_rate"] for _, _, found in run.answers() if found.get("gate_rate") is not None]
    if rates and not any(rates):
        warn_of_idle_gate(name)
