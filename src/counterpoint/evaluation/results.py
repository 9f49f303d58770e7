"""Turns measured runs into the record that `results.json` holds, and from which every table is made.

An entry is one system's figures on one data set. docs/evaluation.md lists its fields.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from counterpoint.errors import InputError
from counterpoint.evaluation.config import Comparison
from counterpoint.evaluation.intervals import Estimate, combined
from counterpoint.evaluation.measures.diagnostics import RHO, by_step
from counterpoint.evaluation.measures.scored import BITS_PER_BYTE
from counterpoint.evaluation.runs import Dataset, Metric, Preference, SystemRun, group_by_dataset
from counterpoint.methods.syntax import read_spec, split_spec

FORMAT_VERSION = 2
RESULTS_FILE = "results.json"
MAX_GROUPS = 200
NO_DIFFERENCE = "no clear difference"
NO_VERDICT = "no verdict"
# These generate through a mask, and give the tokens outside it scores that mean nothing.
NO_LIKELIHOOD = {"dola", "lgcd", "cd"}
Results = dict[str, Any]
Entry = dict[str, Any]


def verdict(better: int, difference: Estimate) -> str:
    """A word for a difference. `better` is the metric's: 1, -1, or 0 if neither side is known to be."""
    if not difference.sign:
        return NO_DIFFERENCE
    if better:
        return "better" if difference.sign == better else "worse"
    return "higher" if difference.sign > 0 else "lower"


def check_comparison(datasets: Sequence[Dataset], comparison: Comparison) -> None:
    """Refuses a column to group by, or a data set for sensitivity, that does not exist."""
    for column in comparison.group_by:
        if not any(_groups(dataset, column) for dataset in datasets):
            known = dict.fromkeys(name for dataset in datasets for row in dataset.rows for name in row.cells)
            raise InputError(
                f"There is no column {column!r} to group by. The columns are: {', '.join(known)}."
            )
    names = [dataset.name for dataset in datasets]
    chosen = [comparison.conflicting, comparison.agreeing]
    if any(chosen) and not all(name in names for name in chosen):
        raise InputError(f"--conflicting and --agreeing each name one of the data sets: {', '.join(names)}.")


def _groups(dataset: Dataset, column: str) -> dict[str, list[int]]:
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


class _DatasetTable:
    """The runs on one data set. Each figure covers the same rows for all of them."""

    def __init__(self, runs: Sequence[SystemRun], comparison: Comparison) -> None:
        self._comparison = comparison
        self._further = [run for run in runs if run.system.is_called(*comparison.also_against)]
        # A system that failed on every row has no figures, and leaves the others theirs.
        answered = [{index for index, _, _ in run.answers()} for run in runs]
        self._compared = set.intersection(*filter(None, answered)) if any(answered) else set()
        self._scored: dict[Metric, set[int]] = {}
        for run in runs:
            for metric, column in run.columns.items():
                self._scored[metric] = self._scored.get(metric, self._compared) & column.rows

    def entry(self, run: SystemRun) -> Entry:
        done = [prediction for _, _, prediction in run.answers()]
        errors = [prediction["error"] for prediction in run.predictions if prediction.get("error")]
        timed = [prediction for prediction in done if "seconds" in prediction]
        seconds = sum(prediction["seconds"] for prediction in timed)
        tokens = sum(prediction["tokens"] for prediction in timed)
        return {
            "dataset": run.dataset.name,
            "task": run.dataset.task,
            "system": run.system.name,
            "model": run.system.model,
            "method": run.system.method,
            "settings": run.settings,
            "baseline": (run.baseline or run).system.name,
            "earlier": run.earlier_settings is not None,
            "rows": len(run.predictions),
            "compared": len(self._compared),
            "failed": len(errors),
            "first_error": errors[0] if errors else None,
            "cut_off": sum(prediction.get("finish_reason") == "length" for prediction in done),
            "without_context": sum(bool(prediction.get("without_context")) for prediction in done),
            "unparsed": dict(run.unparsed),
            "tokens_per_second": tokens / seconds if seconds else None,
            "seconds_per_row": seconds / len(timed) if timed else None,
            "predictions": run.file,
            **self._figures(run, range(len(run.predictions))),
            "divergence_by_step": [vars(step) for step in by_step(run, "divergence").values()],
            "groups": [
                {"column": column, "value": value, "rows": len(rows), **self._figures(run, rows)}
                for column in self._comparison.group_by
                for value, rows in _groups(run.dataset, column).items()
            ],
        }

    def _figures(self, run: SystemRun, rows: Sequence[int]) -> Entry:
        scored = {metric: [row for row in rows if row in self._scored[metric]] for metric in run.columns}
        scored = {metric: positions for metric, positions in scored.items() if positions}
        estimates = {metric: run.columns[metric].estimate(metric, scored[metric]) for metric in scored}
        others = [other for other in self._further if other is not run]
        return {
            **_values({metric: estimate for metric, estimate in estimates.items() if estimate}),
            "differences": _differences(run, run.baseline, scored) if run.baseline else {},
            "against_control": _differences(run, run.control, scored) if run.control else {},
            "also_against": {other.system.name: _differences(run, other, scored) for other in others},
            "compared": len(self._compared.intersection(rows)),
        }


def _values(estimates: Mapping[Metric, Estimate]) -> Entry:
    return {
        "metrics": {metric.name: e.value for metric, e in estimates.items() if not metric.diagnostic},
        "diagnostics": {metric.name: e.value for metric, e in estimates.items() if metric.diagnostic},
        "intervals": {metric.name: vars(estimate) for metric, estimate in estimates.items()},
    }


def _differences(run: SystemRun, other: SystemRun, scored: Mapping[Metric, Sequence[int]]) -> Entry:
    differences = {}
    for metric, rows in scored.items():
        column = run.columns[metric]
        # The judge has compared each system with the baseline alone.
        if metric not in other.columns or (isinstance(column, Preference) and other is not run.baseline):
            continue
        if difference := column.difference(metric, other.columns[metric], rows):
            differences[metric.name] = vars(difference) | {"verdict": verdict(metric.better, difference)}
    return differences


def entries_of(runs: Sequence[SystemRun], comparison: Comparison) -> list[Entry]:
    """One entry for each run, with its figures and its differences from the baseline."""
    tables = {dataset: _DatasetTable(group, comparison) for dataset, group in group_by_dataset(runs).items()}
    return [tables[run.dataset].entry(run) for run in runs]


def summarise(entries: list[Entry], metrics: Sequence[Metric], comparison: Comparison) -> Results:
    """The whole record: the entries, their averages over data sets, and the metrics that they use."""
    _withhold_verdicts(entries)
    used = {name for entry in entries for name in entry["intervals"]}
    by_name = {metric.name: metric for metric in metrics if metric.name in used}
    metrics = sorted(by_name.values(), key=lambda metric: metric.diagnostic)
    graded = [metric.name for metric in metrics if not metric.diagnostic]
    if graded and comparison.decide_by not in (None, *graded):
        raise InputError(
            f"--decide-by cannot be {comparison.decide_by!r}. Use {', '.join(graded)}. The answers are saved."
        )
    latest = [entry for entry in entries if not entry.get("replaced")]
    return {
        "format_version": FORMAT_VERSION,
        "counterpoint": version("counterpoint"),
        "baseline": entries[-1]["baseline"],
        "decide_by": comparison.decide_by,
        "measures": {metric.name: vars(metric) for metric in metrics},
        "results": entries,
        "averages": _averages(latest, metrics),
        "sensitivity": _sensitivity(latest, comparison),
    }


def method_names(spec: str) -> set[str]:
    """The names of the methods in a spec, which need not be loaded."""
    return {read_spec(part)[0] for part in split_spec(spec)}


def _gives_likelihoods(entry: Entry) -> bool:
    names = method_names(entry["method"])
    return names == {"plain"} or not (names & NO_LIKELIHOOD or "mask_floor" in entry["settings"])


def _withhold_verdicts(entries: Sequence[Entry]) -> None:
    """Bits per byte cannot rank a system whose scores are not likelihoods."""
    sound = {(entry["dataset"], entry["system"]) for entry in entries if _gives_likelihoods(entry)}
    for entry in entries:
        for figures in (entry, *entry["groups"]):
            for other, differences in [
                (entry["baseline"], figures["differences"]),
                (entry["system"], figures.get("against_control", {})),  # its control is LGCD too
                *figures["also_against"].items(),
            ]:
                pair = {(entry["dataset"], entry["system"]), (entry["dataset"], other)}
                if BITS_PER_BYTE.name in differences and not pair <= sound:
                    differences[BITS_PER_BYTE.name]["verdict"] = NO_VERDICT


def _estimate(stored: Mapping[str, Any]) -> Estimate:
    return Estimate(stored["value"], stored["low"], stored["high"], stored["rows"])


def _averages(entries: Sequence[Entry], metrics: Sequence[Metric]) -> list[Entry]:
    """Each data set counts alike. A system lacking a figure that another has gets no average of it."""
    datasets = {
        metric: {entry["dataset"] for entry in entries if metric.name in entry["intervals"]}
        for metric in metrics
    }

    def averaged(tables: Sequence[Entry]) -> dict[Metric, Estimate]:
        found = {}
        for metric in metrics:
            parts = [_estimate(table[metric.name]) for table in tables if metric.name in table]
            if len(parts) == len(datasets[metric]) > 1:
                found[metric] = combined([(1 / len(parts), part) for part in parts])
        return found

    def averaged_differences(tables: Sequence[Entry]) -> Entry:
        found = {}
        for metric, difference in averaged(tables).items():
            withheld = any(table.get(metric.name, {}).get("verdict") == NO_VERDICT for table in tables)
            word = NO_VERDICT if withheld else verdict(metric.better, difference)
            found[metric.name] = vars(difference) | {"verdict": word}
        return found

    averages = []
    for system in dict.fromkeys(entry["system"] for entry in entries):
        its = [entry for entry in entries if entry["system"] == system]
        baseline = its[-1]["baseline"]
        if estimates := averaged([entry["intervals"] for entry in its]):
            differences = [entry["differences"] for entry in its if entry["baseline"] == baseline]
            further = {
                other: averaged_differences([entry["also_against"].get(other, {}) for entry in its])
                for other in its[-1]["also_against"]
            }
            controlled = [entry.get("against_control", {}) for entry in its]
            averages.append(
                {
                    "system": system,
                    "baseline": baseline,
                    **_values(estimates),
                    "differences": averaged_differences(differences),
                    "against_control": averaged_differences(controlled),
                    "also_against": further,
                }
            )
    return averages


def _sensitivity(entries: Sequence[Entry], comparison: Comparison) -> list[Entry]:
    """The rank correlation on agreeing contexts, less that on conflicting ones."""
    names = list(dict.fromkeys(entry["dataset"] for entry in entries))

    def only(*words: str) -> str | None:
        fitting = [name for name in names if any(word in name.lower() for word in words)]
        return fitting[0] if len(fitting) == 1 else None

    conflicting = comparison.conflicting or only("swap")
    agreeing = comparison.agreeing or only("synth", "agree")
    rhos = {(entry["system"], entry["dataset"]): entry["intervals"].get(RHO.name) for entry in entries}
    gaps = []
    for system in dict.fromkeys(name for name, _ in rhos):
        low, high = rhos.get((system, conflicting)), rhos.get((system, agreeing))
        if low and high and conflicting != agreeing:
            gap = combined([(1, _estimate(high)), (-1, _estimate(low))])
            gaps.append({"system": system, "conflicting": conflicting, "agreeing": agreeing, **vars(gap)})
    return gaps
