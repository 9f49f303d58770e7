"""Reads rows that hold an answer to check, and the labels that a probe learns from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from counterpoint.datasets.columns import OPTION_FIELDS, look_up, plain_name
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Reading, Source
from counterpoint.datasets.values import read_scalar, read_structure
from counterpoint.errors import InputError
from counterpoint.request import CheckRequest, LabelledAnswer

# Ragas and DeepEval have the second and the third.
ANSWER_COLUMNS = ("answer", "response", "actualoutput", "output", "prediction", "completion")
_UNREAD = ("answers", "original_answers", "reference", "choices", "topic", *OPTION_FIELDS)
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def answers_source(name: str, reading: Reading, *, needs_answers: bool = True) -> Source:
    """Return the rows of a file, with each one's answer as its `text`.

    That field is kept to the character, so that places in the result count in the user's own text.
    """
    columns = dict(reading.columns)
    chosen = columns.pop("answer", None)
    reading = replace(reading, columns=columns).leaving_unread(["answer", *_UNREAD])
    if chosen is None:
        names = next((row.cells for row in Source(name, reading) if row.cells), {})
        found = [column for column in names if plain_name(column) in ANSWER_COLUMNS]
        if len(found) > 1 or (names and needs_answers and not found):
            raise InputError(
                f"Which column of {name} holds the answers to check? "
                f"It has {', '.join(found or names):.200}. Name one with --column answer=NAME."
            )
        chosen = found[0] if found else None
    return Source(name, replace(reading, columns={**reading.columns, "text": chosen}) if chosen else reading)


def answer_to_check(row: Row, options: Mapping[str, Any]) -> CheckRequest | str:
    """Return the row's answer with its request, which gets these `options`, or why the row has none."""
    if row.error:
        return row.error
    answer, request = row.text, row.request(context=row.documents or None, **options)
    if answer is None:
        return f"{row.place}: it has no answer to check."
    return CheckRequest(answer, request)


def labelled_answer(row: Row) -> LabelledAnswer | None:
    """Return the row's answer with its labels, or `None` if it has no label. Raises for a bad one."""
    try:
        spans = read_structure("unsupported", next(iter(look_up(row.cells, "unsupported")), None))
        flag = read_scalar("supported", next(iter(look_up(row.cells, "supported")), None)).strip().lower()
        if spans is None and not flag:
            return None
        if row.text is None:
            raise InputError("it has a label, and no answer.")
        if flag and flag not in _FLAGS:
            raise InputError(f"its supported must be true or false, not {flag!r:.60}.")
        if not isinstance(spans, list | None):
            raise InputError("its unsupported must be a list, such as [[12, 30]].")
        places = None if spans is None else [_place(span, row.text) for span in spans]
        if flag and places is not None and _FLAGS[flag] == bool(places):
            raise InputError("its supported and its unsupported contradict each other.")
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None
    return LabelledAnswer(row.text, row.request(), unsupported=places, supported=_FLAGS.get(flag))


def _place(span: Any, answer: str) -> tuple[int, int]:
    """An unsupported part is `[start, end]`, `{"start": ..., "end": ...}`, or its own text."""
    if isinstance(span, str) and span.strip():
        if answer.count(span) != 1:
            raise InputError(f"its answer has {span!r:.60} {answer.count(span)} times. Give [start, end].")
        return answer.index(span), answer.index(span) + len(span)
    edges = [span.get("start"), span.get("end")] if isinstance(span, dict) else span
    if not (isinstance(edges, list) and list(map(type, edges)) == [int, int]):
        raise InputError(f"its unsupported holds {span!r:.60}. Give [start, end], or the words themselves.")
    if not 0 <= edges[0] < edges[1] <= len(answer):
        raise InputError(f"its unsupported holds {edges}, and its answer has {len(answer)} characters.")
    return edges[0], edges[1]
