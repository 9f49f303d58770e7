"""Figures from the scores of given text."""

import math
from collections.abc import Sequence

import numpy as np

from counterpoint.evaluation.cells import Cell, Mean, Metric
from counterpoint.evaluation.measures.tools import Tools
from counterpoint.evaluation.tasks import given_text

ACCURACY = Metric("accuracy", "accuracy")
ACCURACY_NORM = Metric("accuracy_norm", "accuracy, normalised")
BITS_PER_BYTE = Metric("bits_per_byte", "bits per byte", better=-1, fraction=False)


def accuracy(cells: Sequence[Cell], tools: Tools) -> None:
    for cell in cells:
        cell.add_each(ACCURACY, lambda row, found: np.argmax(found["scores"]) == row.answer)
        cell.add_each(
            ACCURACY_NORM,
            lambda row, found: np.argmax(np.divide(found["scores"], found["lengths"])) == row.answer,
        )


def bits_per_byte(cells: Sequence[Cell], tools: Tools) -> None:
    for cell in cells:
        sizes = {index: len(given_text(row).encode()) for index, row, _ in cell.answers()}
        rates = {
            index: -found["scores"][0] / math.log(2) / sizes[index] for index, _, found in cell.answers()
        }
        cell.columns[BITS_PER_BYTE] = Mean(rates, sizes)
