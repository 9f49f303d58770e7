"""Metrics that users write, given as `--metric FILE.py:FUNCTION`."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from counterpoint.datasets.rows import Row
from counterpoint.errors import InputError, describe
from counterpoint.evaluation.measures.tools import asked, source
from counterpoint.evaluation.runs import Metric, SystemRun
from counterpoint.user_code import import_file


@dataclass(frozen=True)
class Example:
    """What a user's metric is shown."""

    text: str
    """The system's answer. It is empty in tasks that score given text."""
    question: str
    context: str
    answers: Sequence[str]
    reference: str | None
    row: Mapping[str, Any]
    """Every column of the row."""
    prediction: Mapping[str, Any]


CustomMetric = Callable[[Example], Any]


def load_metric(spec: str) -> tuple[str, CustomMetric]:
    """Imports `FILE.py:FUNCTION`, and returns the function's name and the function."""
    path, _, name = spec.rpartition(":")
    function = getattr(import_file(path), name, None) if path.endswith(".py") else None
    if function is None or not callable(function):
        raise InputError(f"--metric takes FILE.py:FUNCTION, and {spec!r} names no such function.")
    return name, function


def add_custom(runs: Sequence[SystemRun], name: str, function: CustomMetric) -> None:
    """Calls the user's function on every answer, and adds a column for each number that it returns."""
    taken = {metric.name for run in runs for metric in run.columns}
    columns: dict[str, dict[SystemRun, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        for index, row, prediction in run.answers():
            for key, value in _values(name, function, row, prediction).items():
                columns[key][run][index] = value
    if not columns and any(any(run.answers()) for run in runs):
        raise InputError(f"The metric {name} scored no row. Return a number for the rows that it applies to.")
    for key, by_run in columns.items():
        if key in taken:
            raise InputError(f"There is a metric named {key!r} already. Give yours another name.")
        seen = {value for values in by_run.values() for value in values.values()}
        metric = Metric(key, key, better=0, fraction=False, bounds=_bounds(seen))
        for run, values in by_run.items():
            run.add(metric, values)


def _bounds(seen: set[float]) -> tuple[float, float] | None:
    """The scale that a metric's values show: 0 to 1, -1 to 1, or all or nothing out of 100."""
    if max(map(abs, seen)) <= 1:
        return (0, 1) if min(seen) >= 0 else (-1, 1)
    return (0, 100) if seen <= {0, 100} else None


def _values(name: str, function: CustomMetric, row: Row, prediction: Mapping[str, Any]) -> dict[str, float]:
    text = prediction.get("text", "")
    try:
        result = function(
            Example(text, asked(row), source(row), row.answers, row.reference, row.cells, prediction)
        )
        named = result if isinstance(result, Mapping) else {name: result}
        values = {str(key): float(value) for key, value in named.items() if value is not None}
        if not all(map(math.isfinite, values.values())):
            raise InputError(f"it returned {result}. Return a finite number, or None to leave the row out.")
    except Exception as error:
        raise InputError(f"The metric {name} failed on {row.place}: {describe(error)}") from error
    return values
