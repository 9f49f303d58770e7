"""Users' own metrics."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from counterpoint.datasets.rows import Row
from counterpoint.errors import InputError, describe
from counterpoint.evaluation.measures.tools import asked, source
from counterpoint.evaluation.runs import Cell, Metric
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


OwnMetric = Callable[[Example], Any]


def load_metric(spec: str) -> tuple[str, OwnMetric]:
    path, _, name = spec.rpartition(":")
    function = getattr(import_file(path), name, None) if path.endswith(".py") else None
    if function is None or not callable(function):
        raise InputError(f"--metric takes FILE.py:FUNCTION, and {spec!r} names no such function.")
    return name, function


def add_own(cells: Sequence[Cell], name: str, function: OwnMetric) -> None:
    taken = {metric.name for cell in cells for metric in cell.columns}
    for cell in cells:
        columns: dict[str, dict[int, float]] = defaultdict(dict)
        for index, row, prediction in cell.answers():
            for key, value in _values(name, function, row, prediction).items():
                columns[key][index] = value
        for key, values in columns.items():
            if key in taken:
                raise InputError(f"There is a metric named {key!r} already. Give yours another name.")
            cell.add(Metric(key, key, better=0, fraction=False), values)


def _values(name: str, function: OwnMetric, row: Row, prediction: Mapping[str, Any]) -> dict[str, float]:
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
