"""Measures from the log-probabilities of given text: multiple-choice accuracy, and bits per byte."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from counterpoint.datasets.rows import Row
from counterpoint.evaluation.measures.tools import Tools
from counterpoint.evaluation.runs import Mean, Metric, Prediction, SystemRun
from counterpoint.evaluation.tasks import given_text

ACCURACY = Metric("accuracy", "accuracy")
ACCURACY_NORM = Metric("accuracy_norm", "accuracy, normalised")
BITS_PER_BYTE = Metric("bits_per_byte", "bits per byte", better=-1, fraction=False)


def _best_is_right(row: Row, prediction: Prediction) -> bool:
    return int(np.argmax(prediction["scores"])) == row.answer


def _best_per_character_is_right(row: Row, prediction: Prediction) -> bool:
    return int(np.argmax(np.divide(prediction["scores"], prediction["lengths"]))) == row.answer


SCORES: dict[str, Callable[[Row, Prediction], float | None]] = {
    "accuracy": _best_is_right,
    "accuracy_norm": _best_per_character_is_right,
}


def accuracy(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Add whether the right choice scores best, both as it is and divided by its length in characters."""
    for run in runs:
        for metric in (ACCURACY, ACCURACY_NORM):
            run.add_each(metric, SCORES[metric.name])


def bits_per_byte(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Add the bits that each system needs for the rows' texts, divided by their UTF-8 bytes."""
    for run in runs:
        sizes, rates = {}, {}
        for index, row, prediction in run.answers():
            sizes[index] = len(given_text(row).encode())
            rates[index] = -prediction["scores"][0] / math.log(2) / sizes[index]
        run.columns[BITS_PER_BYTE] = Mean(rates, sizes)
