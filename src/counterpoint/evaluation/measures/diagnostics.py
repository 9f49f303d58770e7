"""What is noted of every system: how long it writes, and how strongly its method acts."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from counterpoint.datasets.rows import Row
from counterpoint.evaluation import intervals
from counterpoint.evaluation.intervals import Estimate
from counterpoint.evaluation.measures.tools import source
from counterpoint.evaluation.runs import Metric, Prediction, SystemRun
from counterpoint.words import find_words

ANSWER_TOKENS = Metric("answer_tokens", "answer length, tokens", better=0, fraction=False, diagnostic=True)
MAX_WEIGHT = Metric("max_weight", "largest weight", better=0, fraction=False, diagnostic=True)
RHO = Metric("rho", "rank correlation with plain", better=0, fraction=False, diagnostic=True, bounds=(-1, 1))
GATE_RATE = Metric("gate_rate", "gate open", better=0, diagnostic=True)
COPIED = Metric("copied", "copied from the context", better=0, diagnostic=True)
COPIED_WORDS = 4
LEAST_ROWS_AT_STEP = 3


def add_diagnostics(run: SystemRun) -> None:
    """Adds the answers' length, and the gate's rate, rho and the largest weight where the method has them."""
    run.add_each(ANSWER_TOKENS, lambda _, found: len(found["token_ids"]) if "token_ids" in found else None)
    run.add_each(GATE_RATE, lambda _, found: found.get("gate_rate"))
    if run.dataset.task in ("summary", "long"):
        run.add_each(COPIED, _copied)
    traces = [found.get("trace") or [] for _, _, found in run.answers() if not found.get("without_context")]
    steps = [step for trace in traces for step in trace]
    if any(step["divergence"] is not None for step in steps):
        _add_over_steps(run, RHO, "rank_correlation", fmean)
    if len({step["weight"] for step in steps if step["gate"] is None}) > 1:
        _add_over_steps(run, MAX_WEIGHT, "weight", max)


def _copied(row: Row, prediction: Prediction) -> float | None:
    """The share of the answer's runs of four words that also stand in the context."""

    def runs(text: str) -> list[tuple[str, ...]]:
        forms = [word.form for word in find_words(text)]
        return [tuple(forms[start : start + COPIED_WORDS]) for start in range(len(forms) - COPIED_WORDS + 1)]

    written, given = runs(prediction.get("text", "")), set(runs(source(row)))
    return fmean(run in given for run in written) if written and given else None


def by_step(run: SystemRun, key: str) -> dict[int, Estimate]:
    """A trace's field at each step, from 1, over the rows that got so far."""
    values = defaultdict(list)
    for _, _, prediction in run.answers():
        for position, step in enumerate(prediction.get("trace") or [], 1):
            if step[key] is not None:
                values[position].append(step[key])
    least = min(LEAST_ROWS_AT_STEP, len(run.dataset.rows))
    most = math.log(2) if key == "divergence" else math.inf
    return {
        position: intervals.bounded_mean(np.array(found), min(0, *found), max(most, *found))
        for position, found in values.items()
        if len(found) >= least
    }


def _add_over_steps(
    run: SystemRun, metric: Metric, key: str, reduce: Callable[[Sequence[Any]], float]
) -> None:
    def score(row: Row, prediction: Prediction) -> float | None:
        if prediction.get("without_context") or prediction.get("abstained"):
            return None
        return reduce([step[key] for step in prediction["trace"]])

    run.add_each(metric, score)
