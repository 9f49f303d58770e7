"""Figures from the scores of given text."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from counterpoint.datasets.rows import Row
from counterpoint.evaluation.measures.tools import Tools
from counterpoint.evaluation.runs import Cell, Mean, Metric, Prediction
from counterpoint.evaluation.tasks import given_text

ACCURACY = Metric("accuracy", "accuracy")
ACCURACY_NORM = Metric("accuracy_norm", "accuracy, normalised")
BITS_PER_BYTE = Metric("bits_per_byte", "bits per byte", better=-1, fraction=False)
SCORES: dict[str, Callable[[Row, Prediction], float | None]] = {
    "accuracy": lambda row, found: np.argmax(found["scores"]) == row.answer,
    "accuracy_norm": lambda row, found: np.argmax(np.divide(found["scores"], found["lengths"])) == row.answer,
}


def accuracy(cells: Sequence[Cell], tools: Tools) -> None:
    for cell in cells:
        for metric in (ACCURACY, ACCURACY_NORM):
            cell.add_each(metric, SCORES[metric.name])


def bits_per_byte(cells: Sequence[Cell], tools: Tools) -> None:
    for cell in cells:
        sizes = {index: len(given_text(row).encode()) for index, row, _ in cell.answers()}
        rates = {
            index: -found["scores"][0] / math.log(2) / sizes[index] for index, _, found in cell.answers()
        }
        cell.columns[BITS_PER_BYTE] = Mean(rates, sizes)
