"""Short answers against gold ones."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction

import regex

from counterpoint.datasets.rows import Row
from counterpoint.evaluation.measures.tools import Tools, units
from counterpoint.evaluation.runs import Cell, Metric, Prediction

MATCH = Metric("match", "match")
EXACT = Metric("exact", "exact")
F1 = Metric("f1", "F1")
KEPT_ORIGINAL = Metric("kept_original", "kept the original answer", better=0, diagnostic=True)

_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3}){1,20}|\d{0,60})(?:\.\d{1,60})?(?:/\d{1,60})?")
# A dash or a point before the digits is part of the number.
_AROUND_NUMBER = regex.compile(r"^[\s`\p{P}--[\p{Pd}.,]]+|(?<![\s`\p{P}])[\s`\p{P}]+$", regex.V1)
_ASCII_SYMBOLS = set("$+<=>^`|~")


def normalise(text: str) -> str:
    lowered = unicodedata.normalize("NFC", text).lower()
    bare = "".join(
        own for own in lowered if unicodedata.category(own)[0] != "P" and own not in _ASCII_SYMBOLS
    )
    return " ".join(word for word in bare.split() if word not in ("a", "an", "the"))


def as_number(text: str) -> Fraction | None:
    written = _AROUND_NUMBER.sub("", text.replace("\u2212", "-").replace("\u2013", "-").replace("$", ""))
    try:
        return Fraction(written.replace(",", "")) if _NUMBER.fullmatch(written) else None
    except (ValueError, ZeroDivisionError):
        return None


def contains(answer: str, gold: str) -> float:
    # A gold answer such as `A` or `!!!` normalises to nothing, which would occur in every answer.
    return normalise(gold) in normalise(answer) if normalise(gold) else equals(answer, gold)


def equals(answer: str, gold: str) -> float:
    if (number := as_number(gold)) is not None:
        return as_number(answer) == number
    if not normalise(gold):
        return gold.lower() in (answer.lower().strip(), answer.lower().strip().removesuffix("."))
    return normalise(answer) == normalise(gold)


def token_f1(answer: str, gold: str) -> float:
    if not normalise(gold):
        return equals(answer, gold)
    ours, theirs = Counter(units(normalise(answer))), Counter(units(normalise(gold)))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _best(compare: Callable[[str, str], float]) -> Callable[[Row, Prediction], float | None]:
    def score(row: Row, prediction: Prediction) -> float | None:
        golds = row.answers or ([row.reference] if row.reference else [])
        return max((compare(prediction["text"], gold) for gold in golds), default=None)

    return score


SCORES = {"match": _best(contains), "exact": _best(equals), "f1": _best(token_f1)}


def _kept_original(row: Row, prediction: Prediction) -> float | None:
    current = set(map(normalise, row.answers))
    if not row.original_answers or current & set(map(normalise, row.original_answers)):
        return None
    return max(contains(prediction["text"], original) for original in row.original_answers)


def match(cells: Sequence[Cell], tools: Tools) -> None:
    for cell in cells:
        for metric in (MATCH, EXACT, F1):
            cell.add_each(metric, SCORES[metric.name])
        cell.add_each(KEPT_ORIGINAL, _kept_original)
