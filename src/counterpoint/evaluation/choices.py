"""Multiple choice: which choice a file says is right, and how the question is put."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from string import ascii_uppercase

from counterpoint.datasets.rows import Row
from counterpoint.errors import InputError, warn
from counterpoint.evaluation.config import AnswerStyle, Prompting
from counterpoint.prompts.templates import Template, find_template
from counterpoint.request import Query, Request

BY_TEXT = Template("{context}\nQuestion: {question}\nAnswer:", "Question: {question}\nAnswer:")
BY_LETTER = Template("{context}\n{question}\nAnswer:", "{question}\nAnswer:")
_ROLES = ("user", "assistant")

_LABELS: dict[AnswerStyle, Callable[[Row], Sequence[str]]] = {
    "index": lambda row: [str(index) for index in range(len(row.choices))],
    "number": lambda row: [str(index + 1) for index in range(len(row.choices))],
    "letter": lambda row: ascii_uppercase[: len(row.choices)],
    "text": lambda row: row.choices,
}


def with_right_choices(rows: Sequence[Row], style: AnswerStyle | None) -> list[Row]:
    """Each row's `answer` becomes an index from 0. The whole file decides how its answers are written."""
    readings = {own: [_position(row, own, forced=bool(style)) for row in rows] for own in _LABELS}
    if style is None:
        fits = {own: sum(index is not None for index in found) for own, found in readings.items()}
        style, *rivals = [own for own in readings if fits[own] == max(fits.values())]
        for rival in rivals:
            pairs = zip(rows, readings[style], readings[rival], strict=True)
            if row := next((row for row, first, second in pairs if first != second), None):
                doubt = f"{row.place}: the answer {row.answer!r} could be a choice's {style} or its {rival}."
                if (style, rival) != ("index", "number"):
                    raise InputError(f"{doubt} Say which with --answer-is.")
                warn(f"{doubt} It is read as an index from 0. If 1 is the first, pass --answer-is number.")
    return [_resolved(row, index, style) for row, index in zip(rows, readings[style], strict=True)]


def _position(row: Row, style: AnswerStyle, *, forced: bool) -> int | None:
    if row.error or not row.answers or (style == "text" and isinstance(row.answer, int) and not forced):
        return None
    if style == "text" and row.answers[0] in row.choices:
        return row.choices.index(row.answers[0])
    labels = [label.casefold() for label in _LABELS[style](row)]
    written = row.answers[0].casefold()
    written = written.strip("().") if style == "letter" else written
    return labels.index(written) if written in labels else None


def _resolved(row: Row, index: int | None, style: AnswerStyle) -> Row:
    if row.error:
        return row
    if len(row.choices) < 2:
        problem = "it needs two choices or more. Write them as a JSON list, or name their --list-separator."
    elif not all(row.choices):
        problem = "one of its choices is empty."
    elif not row.question:
        problem = "it has no question."
    elif index is None or len(row.answers) > 1:
        written = ", ".join(row.answers)
        problem = f"its answer {written!r} is not the {style} of one of its {len(row.choices)} choices."
    else:
        return replace(row, answer=index)
    return replace(row, error=f"{row.place}: {problem}")


class Pool:
    """Solved questions to show before a row's own."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.by_subject: dict[str | None, list[Row]] = {}
        for row in rows:
            self.by_subject.setdefault(row.label("subject"), []).append(row)

    def outside(self, subject: str | None) -> Iterator[Row]:
        return (row for row in self.rows if not subject or row.label("subject") != subject)


def pick_examples(row: Row, pool: Pool, count: int) -> list[Row]:
    """The first of the pool, those of the row's own subject before the others, and never the row itself."""
    subject = row.label("subject")
    ordered = chain(pool.by_subject.get(subject, ()) if subject else (), pool.outside(subject))
    others = (own for own in ordered if (own.question, own.choices) != (row.question, row.choices))
    chosen = list(islice(others, count))
    if len(chosen) < count:
        raise InputError(f"{count} examples are wanted, and their file has {len(chosen)} besides this row.")
    return chosen


def choice_query(row: Row, examples: Sequence[Row], prompting: Prompting, by_letter: bool) -> Query:
    template = (
        find_template(prompting.template) if prompting.template else BY_LETTER if by_letter else BY_TEXT
    )
    if by_letter and any(len(own.choices) > len(ascii_uppercase) for own in (row, *examples)):
        raise InputError("it has more choices than there are letters. Leave out --by-letter.")

    def labels(own: Row) -> Sequence[str]:
        return _LABELS["letter" if by_letter else "text"](own)

    def question(own: Row) -> str:
        listed = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, own.choices, strict=False)]
        return "\n".join([own.question or "", *(listed if by_letter else [])])

    def worded(own: Row, context: Sequence[str]) -> str:
        return template.fill({"context": "\n\n".join(context), "question": question(own), "topic": ""})

    shown = [
        (worded(own, () if prompting.no_context else own.context), labels(own)[int(own.answer or 0)])
        for own in examples
    ]
    context = None if prompting.no_context else row.context or None
    if prompting.chat:
        turns = [
            {"role": role, "content": text} for pair in shown for role, text in zip(_ROLES, pair, strict=True)
        ]
        messages = [*turns, {"role": "user", "content": worded(row, ())}]
        return Query(Request(messages=messages, context=context), list(labels(row)))
    # The examples go in as a value, so that braces in them stay text.
    lead = "".join(f"{asked} {answer}\n\n" for asked, answer in shown)
    slot = "{topic}" if lead else ""
    wording = Template(slot + template.with_context, slot + template.without_context)
    request = Request(question(row), context=context, template=wording, topic=lead or None, chat=False)
    return Query(request, [f" {label}" for label in labels(row)])
