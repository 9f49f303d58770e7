"""A file or data set of rows, which can be read any number of times without being held in memory."""

import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from counterpoint.datasets.arrow import load_hub, read_hub, read_parquet
from counterpoint.datasets.columns import PROMPT_FIELDS, Columns
from counterpoint.datasets.json_files import read_json
from counterpoint.datasets.records import Record, Unreadable
from counterpoint.datasets.rows import Row, read_fields, read_id
from counterpoint.datasets.tables import read_csv, read_xlsx
from counterpoint.errors import InputError
from counterpoint.prompts.inline import read_delimiters

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
XLSX_SUFFIXES = (".xlsx", ".xlsm")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *XLSX_SUFFIXES, ".parquet")


@dataclass(frozen=True)
class Reading:
    """How to read a source."""

    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str = "utf-8"
    sheet: str | None = None
    subset: str | None = None
    split: str | None = None
    list_separator: str = "|"
    context_between: Sequence[str] = ()
    """Each is `OPEN...CLOSE`."""


class Source:
    def __init__(self, name: str | Path, reading: Reading | None = None) -> None:
        self.reading = reading or Reading()
        self.columns = Columns(self.reading.columns)
        self.name = str(name)
        self.path = Path(name).expanduser()
        self._delimiters = [read_delimiters(text) for text in self.reading.context_between]
        self._suffix = self.path.suffix.lower()
        self._on_hub = self.path.is_dir() or (
            not self.path.exists()
            and self._suffix not in SUFFIXES
            and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name))
        )
        if not (self._on_hub or self.path.exists()):
            raise InputError(
                f"There is no file {self.name}. Check the path, or name a data set as OWNER/NAME."
            )
        if not self._on_hub and self._suffix not in SUFFIXES:
            raise InputError(
                f"The format of {self.name} is unknown. Save it as one of {', '.join(SUFFIXES)}."
            )
        parts = [self.path.resolve().name, self.reading.subset] if self._on_hub else [self.path.stem]
        self.stem = "-".join(filter(None, parts))

    def __iter__(self) -> Iterator[Row]:
        """Every row that is not empty. A bad one has an `error`."""
        try:
            records = (record for record in self._records() if not _is_empty(record))
            for number, record in enumerate(records, 1):
                yield self._row(number, record)
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}.") from None

    def checked(self) -> Iterator[Row]:
        """The same, but raises for a fault of the whole file, at the latest after its last row."""
        row, first_error, usable = None, None, False
        # On disk, so that memory does not grow with the rows.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, place BLOB)")
            for row in self:
                first_error, usable = first_error or row.error, usable or not row.error
                entry = [str(part).encode(errors="backslashreplace") for part in (row.id, row.place)]
                if (
                    not row.error
                    and not ids.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", entry).rowcount
                ):
                    (place,) = ids.execute("SELECT place FROM seen WHERE id = ?", entry[:1]).fetchone()
                    raise InputError(
                        f"{row.place}: the id {row.id!r} is repeated from {place.decode()}. Give each row "
                        "its own, or number the rows with --column id=."
                    )
                yield row
        if row is None:
            raise InputError(f"{self.name} has no rows.")
        if row.cells and (unseen := self.columns.unseen()):
            raise InputError(f"{self.name} has no column {unseen[0]!r}. It has: {', '.join(row.cells)}.")
        if not usable:
            raise InputError(str(first_error))

    def describe_columns(self) -> str:
        used = self.columns.used.items()
        return ", ".join(name if name == column else f"{name} from {column!r}" for name, column in used)

    @cached_property
    def _dataset(self) -> Any:
        return load_hub(
            str(self.path) if self.path.is_dir() else self.name, self.reading.subset, self.reading.split
        )

    def _records(self) -> Iterator[Record]:
        if self._on_hub:
            return read_hub(self._dataset)
        if self._suffix in JSON_SUFFIXES:
            return read_json(self.path, self.reading.encoding, self.columns)
        if self._suffix in CSV_SUFFIXES:
            return read_csv(self.path, self.reading.encoding, self.columns.header_score)
        if self._suffix in XLSX_SUFFIXES:
            return read_xlsx(self.path, self.reading.sheet, self.columns.header_score)
        return read_parquet(self.path)

    def _row(self, number: int, record: Record) -> Row:
        place = f"{self.path.name}, {record.place}"
        if isinstance(record.values, Unreadable):
            return Row(number, place, f"{place}: {record.values.reason}")
        row_id: str | int = number
        try:
            values = self.columns.pick(record.values)
            given = read_id(values.get("id"))
            row_id = number if given is None else given
            fields = read_fields(values, self.reading.list_separator, self._delimiters)
            if not any(fields.get(name) for name in PROMPT_FIELDS):
                raise InputError(
                    f"it has no question, context, prompt, messages or text. Its columns are "
                    f"{', '.join(record.values):.200}. To name one, use --column question=NAME."
                )
        except InputError as error:
            return Row(row_id, place, f"{place}: {error}", cells=record.values)
        return Row(row_id, place, **fields, cells=record.values)


def _is_empty(record: Record) -> bool:
    return isinstance(record.values, dict) and all(value in (None, "") for value in record.values.values())
