"""The record: one row of any file format, before its columns are given a meaning."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from counterpoint.errors import InputError

MAX_LINE_CHARACTERS = 64 * 2**20

TextOpener = Callable[[], AbstractContextManager[TextIO]]
"""Opens one file from its start, each time that it is called."""


@dataclass(frozen=True)
class Unreadable:
    """Takes the place of a record or a cell that cannot be read. It fails a row only if the row needs it."""

    reason: str
    label: str = ""
    """Text that is good enough to group rows by, though not to ask or to score."""


@dataclass(frozen=True)
class Record:
    """One row's cells by column name, and where the row stands in its file."""

    place: str
    """Such as `line 7`, as the user's editor or spreadsheet counts."""
    values: dict[str, Any] | Unreadable
    from_table: bool = False
    """Whether the format holds only text, as CSV and xlsx do, so that a list has to be written as text."""


def bounded_lines(path: Path, reopen: TextOpener) -> Iterator[str]:
    """Yield the lines of the file that `reopen` opens, and refuse one that is too long to hold."""
    with reopen() as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{path}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters. Give "
                    "one row a line."
                )
            yield line
