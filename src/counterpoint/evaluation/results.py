"""Turns cells into the record that `results.json` holds, and from which every table is made."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from counterpoint.errors import InputError
from counterpoint.evaluation.config import Comparison
from counterpoint.evaluation.intervals import Estimate, combined
from counterpoint.evaluation.measures.diagnostics import RHO, by_step
from counterpoint.evaluation.runs import Cell, Dataset, Metric, Preference

FORMAT_VERSION = 1
MAX_GROUPS = 200
NO_DIFFERENCE = "no clear difference"
Results = dict[str, Any]
Differences = dict[Metric, Estimate]


@dataclass
class Figures:
    estimates: dict[Metric, Estimate] = field(default_factory=dict)
    differences: Differences = field(default_factory=dict)
    also_against: dict[str, Differences] = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        values = self.estimates.items()
        return {
            "metrics": {metric.name: own.value for metric, own in values if not metric.diagnostic},
            "diagnostics": {metric.name: own.value for metric, own in values if metric.diagnostic},
            "intervals": {metric.name: vars(own) for metric, own in values},
            "differences": _with_verdicts(self.differences),
            "also_against": {name: _with_verdicts(own) for name, own in self.also_against.items()},
        }


def _with_verdicts(differences: Differences) -> dict[str, Any]:
    return {metric.name: vars(own) | {"verdict": verdict(metric, own)} for metric, own in differences.items()}


def verdict(metric: Metric, difference: Estimate) -> str:
    if not difference.sign:
        return NO_DIFFERENCE
    if metric.better:
        return "better" if difference.sign == metric.better else "worse"
    return "higher" if difference.sign > 0 else "lower"


def check_comparison(datasets: Sequence[Dataset], comparison: Comparison) -> None:
    names = [dataset.name for dataset in datasets]
    for column in comparison.group_by:
        if not any(groups(dataset, column) for dataset in datasets):
            known = dict.fromkeys(name for dataset in datasets for row in dataset.rows for name in row.cells)
            raise InputError(
                f"There is no column {column!r} to group by. The columns are: {', '.join(known)}."
            )
    chosen = [comparison.conflicting, comparison.agreeing]
    if any(chosen) and not all(name in names for name in chosen):
        raise InputError(f"--conflicting and --agreeing each name one of the data sets: {', '.join(names)}.")


def groups(dataset: Dataset, column: str) -> dict[str, list[int]]:
    labels = [row.label(column) for row in dataset.rows]
    found = defaultdict(list)
    if any(label is not None for label in labels):
        for index, label in enumerate(labels):
            found[label or "(blank)"].append(index)
    if len(found) > MAX_GROUPS:
        raise InputError(
            f"{column!r} has {len(found)} values in {dataset.name}, over the limit of {MAX_GROUPS} groups."
        )
    return dict(sorted(found.items()))


def summarise(cells: Sequence[Cell], baseline: str, comparison: Comparison) -> Results:
    further = [cell for cell in cells if cell.system.name in comparison.also_against]
    figures = {cell: _figures(cell, range(len(cell.dataset.rows)), further) for cell in cells}
    metrics = dict.fromkeys(metric for cell in cells for metric in cell.columns)
    return {
        "format_version": FORMAT_VERSION,
        "counterpoint": version("counterpoint"),
        "baseline": baseline,
        "measures": {metric.name: vars(metric) for metric in sorted(metrics, key=lambda own: own.diagnostic)},
        "results": [_result(cell, figures[cell], comparison, further) for cell in cells],
        "averages": _averages(figures),
        "sensitivity": _sensitivity(figures, comparison),
    }


def _figures(cell: Cell, rows: Sequence[int], further: Sequence[Cell]) -> Figures:
    estimates = {metric: column.estimate(metric, rows) for metric, column in cell.columns.items()}
    return Figures(
        {metric: own for metric, own in estimates.items() if own},
        _differences(cell, cell.baseline, rows) if cell.baseline else {},
        {
            other.system.name: _differences(cell, other, rows)
            for other in further
            if other.dataset is cell.dataset and other is not cell
        },
    )


def _differences(cell: Cell, other: Cell, rows: Sequence[int]) -> Differences:
    # The judge has compared each system with the baseline alone.
    shared = (
        metric
        for metric, column in cell.columns.items()
        if metric in other.columns and (other is cell.baseline or not isinstance(column, Preference))
    )
    found = {
        metric: cell.columns[metric].difference(metric, other.columns[metric], rows) for metric in shared
    }
    return {metric: own for metric, own in found.items() if own}


def _result(cell: Cell, figures: Figures, comparison: Comparison, further: Sequence[Cell]) -> dict[str, Any]:
    done = [prediction for _, _, prediction in cell.answers()]
    errors = [prediction["error"] for prediction in cell.predictions if prediction.get("error")]
    timed = [prediction for prediction in done if "seconds" in prediction]
    seconds = sum(prediction["seconds"] for prediction in timed)
    return {
        "dataset": cell.dataset.name,
        "task": cell.dataset.task,
        "system": cell.system.name,
        "model": cell.system.model,
        "method": cell.system.method,
        "rows": len(cell.predictions),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "cut_off": sum(prediction.get("finish_reason") == "length" for prediction in done),
        "unparsed": dict(cell.unparsed),
        "tokens_per_second": sum(prediction["tokens"] for prediction in timed) / seconds if seconds else None,
        "predictions": cell.file,
        **figures.record(),
        "divergence_by_step": [vars(own) for own in by_step(cell, "divergence").values()],
        "groups": [
            {"column": column, "value": value, "rows": len(rows), **_figures(cell, rows, further).record()}
            for column in comparison.group_by
            for value, rows in groups(cell.dataset, column).items()
        ],
    }


def _averages(figures: dict[Cell, Figures]) -> list[dict[str, Any]]:
    """Each data set counts alike. A system lacking a figure that another has gets no average of it."""
    holders = defaultdict(set)
    for cell, own in figures.items():
        for metric in own.estimates:
            holders[metric].add(cell.dataset)

    def averaged(tables: list[dict[Metric, Estimate]]) -> dict[Metric, Estimate]:
        found = {metric: [table[metric] for table in tables if metric in table] for metric in holders}
        whole = {metric: own for metric, own in found.items() if len(own) == len(holders[metric]) > 1}
        return {metric: combined([(1 / len(own), item) for item in own]) for metric, own in whole.items()}

    averages = []
    for name in dict.fromkeys(cell.system.name for cell in figures):
        mine = [own for cell, own in figures.items() if cell.system.name == name]
        average = Figures(
            averaged([own.estimates for own in mine]),
            averaged([own.differences for own in mine]),
            {other: averaged([own.also_against[other] for own in mine]) for other in mine[0].also_against},
        )
        if average.estimates:
            averages.append({"system": name, **average.record()})
    return averages


def _sensitivity(figures: dict[Cell, Figures], comparison: Comparison) -> list[dict[str, Any]]:
    """The rank correlation on agreeing contexts, less that on conflicting ones."""
    names = list(dict.fromkeys(cell.dataset.name for cell in figures))

    def only(*words: str) -> str | None:
        fitting = [name for name in names if any(word in name.lower() for word in words)]
        return fitting[0] if len(fitting) == 1 else None

    conflicting, agreeing = (
        comparison.conflicting or only("swap"),
        comparison.agreeing or only("synth", "agree"),
    )
    rhos = {(cell.system.name, cell.dataset.name): own.estimates.get(RHO) for cell, own in figures.items()}
    gaps = []
    for system in dict.fromkeys(name for name, _ in rhos):
        low, high = rhos.get((system, conflicting or "")), rhos.get((system, agreeing or ""))
        if low and high and conflicting != agreeing:
            gap = combined([(1, high), (-1, low)])
            gaps.append({"system": system, "conflicting": conflicting, "agreeing": agreeing, **vars(gap)})
    return gaps
