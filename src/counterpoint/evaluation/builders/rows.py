"""What a builder makes of a row, and how that is written."""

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
    row: Row
    changes: Mapping[str, Any] = field(default_factory=dict)
    left_out: str | None = None


def read_questions(source: Source, output: Path) -> list[Row]:
    if output.exists() or output.suffix.lower() != ".jsonl":
        raise InputError(f"The output must be a new .jsonl file, not {output}.")
    rows = list(source.checked())
    if errors := [row.error or f"{row.place}: it has no question." for row in rows if not row.question]:
        warn(f"{len(errors)} rows are left out. The first: {errors[0]}")
    return [row for row in rows if row.question]


def _other_columns(row: Row, source: Source, written: Mapping[str, Any]) -> dict[str, Any]:
    """One whose name would be read as a written field gets `other_` before it."""
    fields = {*written, "answer", "answers"}
    taken = {plain_name(source.columns.used[name]) for name in fields & source.columns.used.keys()}
    kept = {}
    for name, value in row.cells.items():
        if plain_name(name) not in taken:
            clashes = name in written or _USUAL.field_of(name) in fields
            kept[f"other_{name}" if clashes else name] = (
                value.label or None if isinstance(value, Unreadable) else value
            )
    return kept


def write_built(built: Iterable[Built], source: Source, output: Path) -> int:
    """Other columns are kept. Returns how many rows were written."""
    lines, reasons, places = [], Counter[str](), dict[str, str]()
    for item in built:
        row = item.row
        if item.left_out:
            reasons[item.left_out] += 1
            places.setdefault(item.left_out, row.place)
            continue
        own: dict[str, Any] = {"id": row.id, "question": row.question, "context": "\n\n".join(row.context)}
        # The singular is what marks multiple choice.
        own |= {"answer": row.answer} if row.choices and row.answer is not None else {"answers": row.answers}
        own |= {"choices": row.choices} if row.choices else {}
        own |= item.changes
        lines.append(json_line(own | _other_columns(row, source, own)).decode())
    for reason, count in reasons.items():
        warn(f"{count} rows are left out because {reason}. The first is {places[reason]}.")
    if not lines:
        raise InputError("No row could be built, so nothing was written.")
    write_text(output, "".join(lines))
    return len(lines)
