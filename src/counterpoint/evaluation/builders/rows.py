"""Reads the questions that a builder starts from, and writes the rows that it makes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from counterpoint.datasets.columns import Columns, plain_name
from counterpoint.datasets.output import json_line, write_text
from counterpoint.datasets.records import Unreadable
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Source
from counterpoint.errors import InputError, warn

_USUAL = Columns({})


@dataclass(frozen=True)
class Built:
    """What a builder made of one row."""

    row: Row
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The columns to write in place of the row's own, or beside them."""
    left_out: str | None = None
    """Why the row is not written, worded to follow "rows are left out because" in a warning."""


def read_questions(source: Source, output: Path) -> list[Row]:
    """Return the rows that have a question, and warn of the others. Refuses an `output` that exists."""
    if output.exists() or output.suffix.lower() != ".jsonl":
        raise InputError(f"The output must be a new .jsonl file, not {output}.")
    rows = list(source.checked())
    if errors := [row.error or f"{row.place}: it has no question." for row in rows if not row.question]:
        warn(f"{len(errors)} rows are left out. The first: {errors[0]}")
    return [row for row in rows if row.question]


def _fields(row: Row) -> dict[str, Any]:
    """Return the row's fields in a form that reads back the same from JSON."""
    fields: dict[str, Any] = {"id": row.id, "question": row.question, "context": "\n\n".join(row.context)}
    if row.choices and row.answer is not None:
        fields["answer"] = row.answer  # the singular is what marks multiple choice
    elif row.answers or row.unanswerable:
        fields["answers"] = row.answers
    if row.choices:
        labelled = {"label": row.choice_labels, "text": row.choices}
        fields["choices"] = labelled if row.choice_labels else row.choices
    if row.original_answers:
        fields["original_answers"] = row.original_answers
    return fields


def _other_columns(row: Row, source: Source, written: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns to carry over. One that would be read as a written field gets `other_` before it."""
    fields = {*written, "answer", "answers"}
    taken = {plain_name(source.columns.used[name]) for name in fields & source.columns.used.keys()}
    kept = {}
    for name, value in row.cells.items():
        if plain_name(name) not in taken:
            clashes = name in written or _USUAL.field_of(name) in fields
            readable = (value.label or None) if isinstance(value, Unreadable) else value
            kept[f"other_{name}" if clashes else name] = readable
    return kept


def write_built(built: Iterable[Built], source: Source, output: Path) -> int:
    """Write the rows as JSON Lines, with their other columns, and return how many were written."""
    lines, reasons, places = [], Counter[str](), dict[str, str]()
    for item in built:
        row = item.row
        if item.left_out:
            reasons[item.left_out] += 1
            places.setdefault(item.left_out, row.place)
            continue
        fields = _fields(row) | dict(item.changes)
        lines.append(json_line(fields | _other_columns(row, source, fields)).decode())
    for reason, count in reasons.items():
        warn(f"{count} rows are left out because {reason}. The first is {places[reason]}.")
    if not lines:
        raise InputError("No row could be built, so nothing was written.")
    write_text(output, "".join(lines))
    return len(lines)
