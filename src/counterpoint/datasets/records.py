"""What every file format is read into."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from counterpoint.errors import InputError

MAX_LINE_CHARACTERS = 64 * 2**20


@dataclass(frozen=True)
class Unreadable:
    """Stands for a record or a cell that cannot be taken as it is."""

    reason: str
    label: str = ""
    """Good enough to group rows by, though not to ask or to score."""


@dataclass(frozen=True)
class Record:
    place: str
    """Such as `line 7`, as the user's editor or spreadsheet counts."""
    values: dict[str, Any] | Unreadable


def as_record(place: str, value: object) -> Record:
    return Record(place, value if isinstance(value, dict) else Unreadable("expected a JSON object."))


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Line ends of every kind become `\\n`, and a byte-order mark is dropped."""
    try:
        codec = codecs.lookup(encoding).name
        file = path.open(encoding="utf-8-sig" if codec == "utf-8" else codec)
    except LookupError:
        raise InputError(f"Unknown --encoding {encoding!r}. Use a name such as utf-16 or cp1252.") from None
    try:
        with file:
            if "\0" in file.read(4):
                raise UnicodeError
            file.seek(0)
            yield file
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding} text. Save it in UTF-8, or name its encoding with --encoding, such "
            "as cp1252 or utf-16."
        ) from None


def bounded_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{file.name}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters. Give "
                "one row a line."
            )
        yield line
