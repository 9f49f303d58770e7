"""What is noted of every system: how long it writes, and how strongly its method acts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from counterpoint.evaluation import intervals
from counterpoint.evaluation.intervals import Estimate
from counterpoint.evaluation.runs import Cell, Metric

ANSWER_TOKENS = Metric("answer_tokens", "answer length, tokens", better=0, fraction=False, diagnostic=True)
MAX_WEIGHT = Metric("max_weight", "largest weight", better=0, fraction=False, diagnostic=True)
RHO = Metric("rho", "rank correlation with plain", better=0, fraction=False, diagnostic=True)
GATE_RATE = Metric("gate_rate", "gate open", better=0, diagnostic=True)
LEAST_ROWS_AT_STEP = 3


def add_diagnostics(cell: Cell) -> None:
    cell.add_each(ANSWER_TOKENS, lambda _, found: len(found["token_ids"]) if "token_ids" in found else None)
    cell.add_each(GATE_RATE, lambda _, found: found.get("gate_rate"))
    steps = [step for _, _, found in cell.answers() for step in found.get("trace") or []]
    if any(step["divergence"] is not None for step in steps):
        _add_over_steps(cell, RHO, "rank_correlation", fmean)
    if len({step["weight"] for step in steps if step["gate"] is None}) > 1:
        _add_over_steps(cell, MAX_WEIGHT, "weight", max)


def by_step(cell: Cell, key: str) -> dict[int, Estimate]:
    """A trace's field at each step, from 1, over the rows that got so far."""
    values = defaultdict(list)
    for _, _, prediction in cell.answers():
        for position, step in enumerate(prediction.get("trace") or [], 1):
            if step[key] is not None:
                values[position].append(step[key])
    least = min(LEAST_ROWS_AT_STEP, len(cell.dataset.rows))
    return {at: intervals.mean(np.array(own)) for at, own in values.items() if len(own) >= least}


def _add_over_steps(cell: Cell, metric: Metric, key: str, reduce: Callable[[Sequence[Any]], float]) -> None:
    cell.add_each(metric, lambda _, found: reduce([step[key] for step in found["trace"]]))
