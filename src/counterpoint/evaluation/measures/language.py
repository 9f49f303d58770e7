"""Whether an answer is in its question's language."""

from collections.abc import Sequence

from counterpoint.datasets.rows import Row
from counterpoint.evaluation.measures.tools import Tools, asked, detected_language, source, stated_language
from counterpoint.evaluation.runs import Cell, Metric, Prediction

SAME_LANGUAGE = Metric("same_language", "in the question's language")


def _is_same(row: Row, prediction: Prediction) -> bool:
    wanted = stated_language(row) or detected_language(asked(row) or source(row))
    return any(map(str.isalpha, prediction["text"])) and detected_language(prediction["text"]) == wanted


def same_language(cells: Sequence[Cell], tools: Tools) -> None:
    for cell in cells:
        cell.add_each(SAME_LANGUAGE, _is_same)
