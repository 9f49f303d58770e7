"""Multiple choice: which choice a file says is right, and how the question is put."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, islice
from string import ascii_uppercase

from counterpoint.datasets.rows import Row
from counterpoint.errors import InputError
from counterpoint.evaluation.config import AnswerStyle, Prompting
from counterpoint.prompts.templates import find_template
from counterpoint.request import Query, Request, Template

BY_TEXT = Template("{context}\nQuestion: {question}\nAnswer:", "Question: {question}\nAnswer:")
BY_LETTER = Template("{context}\n{question}\nAnswer:", "{question}\nAnswer:")

# The ways in which a file can name a row's choices. A label is the file's own, such as the 1 of `option_1`.
_NAMES: dict[str, Callable[[Row], Sequence[str]]] = {
    "label": lambda row: row.choice_labels,
    "index": lambda row: [str(index) for index in range(len(row.choices))],
    "number": lambda row: [str(index + 1) for index in range(len(row.choices))],
    "letter": lambda row: ascii_uppercase[: len(row.choices)],
    "text": lambda row: row.choices,
}


def with_right_choices(rows: Sequence[Row], given_style: AnswerStyle | None) -> list[Row]:
    """The rows with each `answer` as an index from 0, or with an `error`.

    Without `given_style`, the whole file decides how its answers are written. Raises if two ways fit.
    """
    style = given_style or _style_of(rows)
    return [_resolved(row, _position(row, style, forced=bool(given_style)), style) for row in rows]


def names_a_choice(row: Row) -> bool:
    """Whether the row's one answer is the label, number or letter of a choice."""
    styles = _NAMES.keys() - {"text"}
    return len(row.answers) == 1 and any(_position(row, style) is not None for style in styles)


def _style_of(rows: Sequence[Row]) -> str:
    readings = {style: [_position(row, style) for row in rows] for style in _NAMES}
    fits = {style: sum(index is not None for index in found) for style, found in readings.items()}
    best, *rivals = [style for style in _NAMES if fits[style] == max(fits.values())]
    # The file's own labels settle how to count, and so does an integer beside a list, as in JSON.
    if best == "label" or (best == "index" and all(_indexes_a_list(row) for row in rows if not row.error)):
        rivals = [rival for rival in rivals if rival == "text"]
    for rival in rivals:
        for row, first, second in zip(rows, readings[best], readings[rival], strict=True):
            if first != second:
                raise InputError(
                    f"{row.place}: the answer {row.answers[0]!r} could be a choice's {best} or its {rival}. "
                    "Say which with --answer-is: index (from 0), number (from 1), letter or text."
                )
    return best


def _indexes_a_list(row: Row) -> bool:
    return isinstance(row.answer, int) and not row.choice_labels


def _position(row: Row, style: str, *, forced: bool = False) -> int | None:
    if row.error or not row.answers or (style == "text" and isinstance(row.answer, int) and not forced):
        return None
    if style == "text" and row.answers[0] in row.choices:
        return row.choices.index(row.answers[0])
    names = [name.casefold() for name in _NAMES[style](row)]
    written = row.answers[0].casefold()
    if style != "text":
        written = written.removesuffix(".0")  # as pandas writes a column of integers that has a gap
    if style in ("label", "letter"):
        # The answer may be the column's whole name, such as option_2.
        written = written.removeprefix("option").removeprefix("choice").strip("(). _-")
    return names.index(written) if written in names else None


def _resolved(row: Row, index: int | None, style: str) -> Row:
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


class ExamplePool:
    """Solved questions to show before a row's question."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self._by_subject: dict[str | None, list[Row]] = {}
        for row in rows:
            self._by_subject.setdefault(row.label("subject"), []).append(row)

    def pick(self, row: Row, count: int) -> list[Row]:
        """The first `count`, those of the row's subject before the others, and never the row itself."""
        subject = row.label("subject")
        alike = self._by_subject.get(subject, []) if subject else []
        unlike = (other for other in self.rows if not subject or other.label("subject") != subject)
        others = (e for e in chain(alike, unlike) if (e.question, e.choices) != (row.question, row.choices))
        chosen = list(islice(others, count))
        if len(chosen) < count:
            raise InputError(
                f"{count} examples are wanted, and their file has {len(chosen)} besides this row."
            )
        return chosen


def choice_query(row: Row, examples: Sequence[Row], prompting: Prompting, by_letter: bool) -> Query:
    """The prompt for a row, after the solved `examples`, with its choices or their letters to score."""
    template = BY_LETTER if by_letter else BY_TEXT
    if prompting.template:
        template = find_template(prompting.template)
    if by_letter and any(len(item.choices) > len(ascii_uppercase) for item in (row, *examples)):
        raise InputError("it has more choices than there are letters. Leave out --by-letter.")
    continuations = _NAMES["letter" if by_letter else "text"]

    def question(item: Row) -> str:
        listed = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, item.choices, strict=False)]
        return "\n".join([item.question or "", *(listed if by_letter else [])])

    def worded(item: Row, context: Sequence[str]) -> str:
        return template.fill({"context": "\n\n".join(context), "question": question(item), "topic": ""})

    solved = []
    for example in examples:
        asked = worded(example, () if prompting.no_context else example.context)
        solved.append((asked, continuations(example)[int(example.answer or 0)]))
    context = None if prompting.no_context else row.context or None
    if prompting.chat:
        messages = []
        for asked, answer in solved:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        messages.append({"role": "user", "content": worded(row, ())})
        return Query(Request(messages=messages, context=context), list(continuations(row)))
    # The examples go in as a value, so that braces in them stay text.
    lead = "".join(f"{asked} {answer}\n\n" for asked, answer in solved)
    slot = "{topic}" if lead else ""
    wording = Template(slot + template.with_context, slot + template.without_context)
    request = Request(question(row), context=context, template=wording, topic=lead or None, chat=False)
    return Query(request, [f" {text}" for text in continuations(row)])
