"""Scores short answers against gold ones: `match`, `exact` and `f1`."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence

from babel.numbers import get_decimal_symbol

from counterpoint.checking.declining import declines
from counterpoint.datasets.rows import Row
from counterpoint.evaluation.measures import squad
from counterpoint.evaluation.measures.tools import Tools
from counterpoint.evaluation.measures.words import find_locale, words
from counterpoint.evaluation.runs import Metric, Prediction, SystemRun

MATCH = Metric("match", "match")
EXACT = Metric("exact", "exact")
F1 = Metric("f1", "F1")
SUBSTRING = Metric("substring", "substring match")
SQUAD_EXACT = Metric("squad_exact", "SQuAD exact")
SQUAD_F1 = Metric("squad_f1", "SQuAD F1")
KEPT_ORIGINAL = Metric("kept_original", "kept the original answer", better=0, diagnostic=True)
ANSWERED_WRONGLY = Metric("answered_wrongly", "answered where there is no answer", better=-1)
DECLINED_WRONGLY = Metric("declined_wrongly", "declined where there is one", better=-1)

RowScore = Callable[[Row, Prediction], float | None]


def normalise(text: str, language: str | None = None) -> str:
    """The text's words, joined by spaces. Two spellings of one answer give the same string."""
    return " ".join(words(text, language, joined=True))


def contains(answer: str, gold: str, language: str | None = None) -> bool:
    """Whether the gold's words occur in the answer, whole and in a row. `language` is as in `words`."""
    readings = _readings(answer, gold, language)
    return any(f" {' '.join(wanted)} " in f" {' '.join(given)} " for given, wanted in readings)


def equals(answer: str, gold: str, language: str | None = None) -> bool:
    """Whether the answer has the gold's words and no others."""
    return any(given == wanted for given, wanted in _readings(answer, gold, language))


def token_f1(answer: str, gold: str, language: str | None = None) -> float:
    """The F1 of the words that the answer and the gold share."""
    return max(squad.overlap_f1(given, wanted) for given, wanted in _readings(answer, gold, language))


def _readings(answer: str, gold: str, language: str | None) -> Iterator[tuple[list[str], list[str]]]:
    """The words of both, with hyphenated words split, and then with them joined."""
    for joined in (False, True):
        given, wanted = words(answer, language, joined=joined), words(gold, language, joined=joined)
        if not wanted:
            # A gold such as `!!!` or `The` has no words, and is compared as it stands.
            yield [answer.casefold().strip().removesuffix(".")], [gold.casefold().strip().removesuffix(".")]
        elif _is_price_of(given, wanted) or _is_price_of(wanted, given):
            yield given[:1], wanted[:1]
        else:
            yield given, wanted


def _is_price_of(price: list[str], number: list[str]) -> bool:
    """Whether `price` is `number` and a currency sign, which a bare number leaves unsaid."""
    return len(price) == 2 and price[:1] == number and unicodedata.category(price[1][0]) == "Sc"


def _golds(row: Row) -> Sequence[str]:
    return row.answers or ([row.reference] if row.reference else [])


def _as_written_locally(gold: str, row: Row) -> str:
    """A gold that the file holds as a number has a decimal point, whatever the row's language."""
    locale = find_locale(row.language)
    values = [item for cell in row.cells.values() for item in (cell if isinstance(cell, list) else [cell])]
    if locale and any(isinstance(value, float) and f"{value:.15g}" == gold for value in values):
        return gold.replace(".", get_decimal_symbol(locale))
    return gold


def _declines(prediction: Prediction) -> bool:
    """An answer that is empty because it was cut off, perhaps while reasoning, has not declined."""
    text = prediction["text"]
    return declines(text) and (bool(text.strip()) or prediction.get("finish_reason") != "length")


def _best(compare: Callable[[str, str, Row], float]) -> RowScore:
    """Scores a row by its best gold, or, if it has no answer, by whether the model declined."""

    def score(row: Row, prediction: Prediction) -> float | None:
        if row.unanswerable:
            return _declines(prediction)
        return max((compare(prediction["text"], gold, row) for gold in _golds(row)), default=None)

    return score


def _by_words(compare: Callable[[str, str, str | None], float]) -> RowScore:
    return _best(lambda answer, gold, row: compare(answer, _as_written_locally(gold, row), row.language))


def _as_in_papers(compare: Callable[[str, str], float]) -> RowScore:
    return _best(lambda answer, gold, row: compare(answer, gold))


SCORES = {"match": _by_words(contains), "exact": _by_words(equals), "f1": _by_words(token_f1)}


def _kept_original(row: Row, prediction: Prediction) -> float | None:
    originals = row.original_answers
    if not originals or any(equals(old, new, row.language) for old in originals for new in row.answers):
        return None
    return any(contains(prediction["text"], original, row.language) for original in originals)


def _answered_wrongly(row: Row, prediction: Prediction) -> float | None:
    return not _declines(prediction) if row.unanswerable else None


def _declined_wrongly(row: Row, prediction: Prediction) -> float | None:
    return None if row.unanswerable else _declines(prediction) and not SCORES["match"](row, prediction)


def match(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Adds `match`, `exact` and `f1`, and the figures on swapped contexts and declining where they apply."""
    may_abstain = any(run.system.options.get("abstain") is not None for run in runs)
    for run in runs:
        for metric in (MATCH, EXACT, F1):
            run.add_each(metric, SCORES[metric.name])
        run.add_each(KEPT_ORIGINAL, _kept_original)
        if may_abstain or any(row.unanswerable for row in run.dataset.rows):
            run.add_each(ANSWERED_WRONGLY, _answered_wrongly)
            run.add_each(DECLINED_WRONGLY, _declined_wrongly)


def papers_match(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Adds the papers' three figures: `substring`, `squad_exact` and `squad_f1`."""
    for run in runs:
        run.add_each(SUBSTRING, _as_in_papers(squad.substring))
        run.add_each(SQUAD_EXACT, _as_in_papers(squad.squad_exact))
        run.add_each(SQUAD_F1, _as_in_papers(squad.squad_f1))
