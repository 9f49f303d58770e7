"""The papers' measures of a short answer, for tables that are set beside theirs.

They follow SQuAD's script, which deletes all punctuation. So they take `25 mg` for `2.5 mg`, and `substring`
finds `5` in `25 days`. For your own data, use the measures in `answers.py`.
"""

import re
import unicodedata
from collections import Counter
from fractions import Fraction

import regex

from counterpoint.evaluation.measures.tools import units

_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3}){1,20}|\d{0,60})(?:\.\d{1,60})?(?:/\d{1,60})?")
# A dash or a point before the digits is part of the number.
_AROUND_NUMBER = regex.compile(r"^[\s`\p{P}--[\p{Pd}.,]]+|(?<![\s`\p{P}])[\s`\p{P}]+$", regex.V1)
_ASCII_SYMBOLS = set("$+<=>^`|~")


def squad_normalise(text: str) -> str:
    """The text in lower case, without punctuation or a, an and the."""
    lowered = unicodedata.normalize("NFC", text).lower()
    bare = "".join(
        char for char in lowered if unicodedata.category(char)[0] != "P" and char not in _ASCII_SYMBOLS
    )
    return " ".join(word for word in bare.split() if word not in ("a", "an", "the"))


def substring(answer: str, gold: str) -> bool:
    """Whether the normalised gold occurs anywhere in the normalised answer, even inside a word."""
    # A gold answer such as `A` or `!!!` normalises to nothing, which would occur in every answer.
    if not squad_normalise(gold):
        return squad_exact(answer, gold)
    return squad_normalise(gold) in squad_normalise(answer)


def squad_exact(answer: str, gold: str) -> bool:
    """Whether the two are equal once normalised. A gold that is a number is compared as one."""
    if (number := _as_number(gold)) is not None:
        return _as_number(answer) == number
    if not squad_normalise(gold):
        return gold.lower() in (answer.lower().strip(), answer.lower().strip().removesuffix("."))
    return squad_normalise(answer) == squad_normalise(gold)


def squad_f1(answer: str, gold: str) -> float:
    """The F1 of the normalised words that the two share."""
    if not squad_normalise(gold):
        return squad_exact(answer, gold)
    return overlap_f1(units(squad_normalise(answer)), units(squad_normalise(gold)))


def overlap_f1(answer: list[str], gold: list[str]) -> float:
    """The harmonic mean of precision and recall between two lists of words, which are not both empty."""
    return 2 * (Counter(answer) & Counter(gold)).total() / (len(answer) + len(gold))


def _as_number(text: str) -> Fraction | None:
    written = _AROUND_NUMBER.sub("", text.replace("\u2212", "-").replace("\u2013", "-").replace("$", ""))
    try:
        return Fraction(written.replace(",", "")) if _NUMBER.fullmatch(written) else None
    except (ValueError, ZeroDivisionError):
        return None
