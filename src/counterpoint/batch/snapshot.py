"""Keeps a run's requests on disk as they were first read, so that saving the input again changes nothing."""

import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from counterpoint.request import CheckRequest, Request


@dataclass(frozen=True)
class RowRequest:
    """What one row of the input asks."""

    id: str | int
    place: str
    """The file and line, for messages."""
    request: Request | CheckRequest | str
    """The request, or why the row has none."""


class Snapshot:
    """A list of `RowRequest`s in a private temporary `file`. Several iterations may be under way at once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._count = 0

    def append(self, row: RowRequest) -> None:
        """Add a row at the end."""
        self._file.seek(0, os.SEEK_END)
        pickle.dump(row, self._file)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[RowRequest]:
        offset = 0
        for _ in range(self._count):
            self._file.seek(offset)
            row = pickle.load(self._file)
            offset = self._file.tell()
            yield row
