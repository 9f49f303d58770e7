"""The `Source`: a file or data set whose rows are read one at a time, without being held in memory."""

import re
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from counterpoint.datasets.arrow import fetch_text_files, load_dataset, read_dataset, read_parquet
from counterpoint.datasets.columns import FIELDS, PROMPT_FIELDS, Columns, choice_label, plain_name
from counterpoint.datasets.json_files import read_json
from counterpoint.datasets.records import Record, Unreadable
from counterpoint.datasets.rows import Row, read_fields, read_id
from counterpoint.datasets.tables import read_csv, read_xlsx
from counterpoint.errors import InputError
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.layouts import read_delimiters

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
XLSX_SUFFIXES = (".xlsx", ".xlsm")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *XLSX_SUFFIXES, ".parquet")

# An unread column with this many characters a row, on average, may be the context under another name.
LONG_COLUMN_CHARACTERS = 100
# These plain names are those of long columns that are known to be something else.
_NOT_CONTEXT = re.compile(
    r".*(answer|output|response|completion|prediction|explanation|rationale|reasoning|solution|url)s?|metadata"
)


@dataclass(frozen=True)
class Reading:
    """How to read a source. The fields are the flags of the same names."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """For a field: the name of its column, a dotted path inside one, or "" to leave it unread."""
    encoding: str = "utf-8"
    sheet: str | None = None
    subset: str | None = None
    split: str | None = None
    list_separator: str | None = None
    """What parts the answers in one cell. By default `|` does in CSV and xlsx, and nothing elsewhere."""
    context_between: Sequence[str] = ()
    """Each is `OPEN...CLOSE`."""
    encoding_flag: str = "--encoding"
    """The flag that sets `encoding`, for messages."""

    def leaving_unread(self, fields: Sequence[str]) -> "Reading":
        """Return a copy that reads `fields` only from the columns that the user named for them."""
        return replace(self, columns=dict.fromkeys(fields, "") | dict(self.columns))


class Source:
    """The rows of a file, of a data set's folder, or of a data set on the hub."""

    def __init__(self, name: str | Path, reading: Reading | None = None) -> None:
        """`name` is a path or `OWNER/NAME`. Raises `InputError` if it is neither, but reads nothing yet."""
        self.reading = reading or Reading()
        self.columns = Columns(self.reading.columns)
        self.name = str(name)
        self.path = Path(name).expanduser()
        self._delimiters = [read_delimiters(text) for text in self.reading.context_between]
        has_known_suffix = self.path.suffix.lower() in SUFFIXES
        if self.path.exists():
            self._is_dataset = self.path.is_dir()
        elif has_known_suffix or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name):
            raise InputError(
                f"There is no file {self.name}. Check the path, or name a data set as OWNER/NAME."
            )
        else:
            self._is_dataset = True
        if not (self._is_dataset or has_known_suffix):
            raise _unknown_format(self.name)
        parts = [self.path.resolve().name, self.reading.subset] if self._is_dataset else [self.path.stem]
        self.stem = "-".join(filter(None, parts))
        """A short name for reports."""
        self._has_context = False
        self._questions = 0
        self._characters: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Row]:
        """Yield every row that is not empty. A bad row has an `error`, and a bad file raises `InputError`."""
        try:
            records = (record for record in self._records() if not _is_empty(record))
            for number, record in enumerate(records, 1):
                yield self._row(number, record)
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}.") from None

    def checked(self) -> Iterator[Row]:
        """Yield the rows, and raise for a repeated id, a chosen column that is absent, or no usable row."""
        row, first_error, usable = None, None, False
        # On disk, so that memory does not grow with the rows.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, place BLOB)")
            for row in self:
                if row.error:
                    first_error = first_error or row.error
                else:
                    usable = True
                    _check_id_is_new(row, ids)
                    self._note_context(row)
                yield row
        if row is None:
            raise InputError(f"{self.name} has no rows.")
        if row.cells and (unseen := self.columns.unseen()):
            raise InputError(f"{self.name} has no column {unseen[0]!r}. It has: {', '.join(row.cells)}.")
        if not usable:
            raise InputError(str(first_error))

    def check_context_was_found(self, unused_fields: Sequence[str] = ()) -> None:
        """After `checked`: refuse questions of which none has context, while a long column goes unused.

        `unused_fields` are fields that are read, but that the caller makes no use of.
        """
        if self._has_context or "context" in self.reading.columns:
            return
        for name, characters in self._characters.most_common():
            read_as = self.columns.field_of(name)
            # Beside `question`, a column named `input` is not read.
            is_outranked = plain_name(name) == "input" and name not in self.columns.used.values()
            is_used = read_as not in (None, *unused_fields) and not is_outranked
            if is_used or choice_label(name) or _NOT_CONTEXT.fullmatch(plain_name(name)):
                continue
            if characters >= LONG_COLUMN_CHARACTERS * self._questions:
                raise InputError(
                    f"No row of {self.name} has a context, and its long column {name!r} is not used. If that "
                    f"is the context, pass --column 'context={name}'. If there is none, pass --column "
                    "context=."
                )

    def describe_columns(self) -> str:
        """Say which fields have been read, and from which columns, as in `id, question from 'query'`."""
        used = self.columns.used
        names = [name for name in FIELDS if name in used]
        return ", ".join(name if name == used[name] else f"{name} from {used[name]!r}" for name in names)

    def _note_context(self, row: Row) -> None:
        if self._has_context:
            return
        with suppress(InputError):  # a row with malformed messages fails when it is asked
            self._has_context = bool(row.context) or RequestContext(row.request()).has_context
        if row.question or row.messages:
            self._questions += 1
            self._characters.update({name: _count_characters(cell) for name, cell in row.cells.items()})

    def _records(self) -> Iterator[Record]:
        if not self._is_dataset:
            yield from self._read_file(self.path, self.path.suffix.lower())
            return
        name = str(self.path) if self.path.is_dir() else self.name
        files = fetch_text_files(name, self.reading.subset, self.reading.split)
        if not files:
            dataset = load_dataset(name, self.reading.subset, self.reading.split)
            yield from read_dataset(dataset, self.columns)
        for file_name, path in files:
            known = [suffix for suffix in Path(file_name.lower()).suffixes if suffix in SUFFIXES]
            if not known:
                raise _unknown_format(f"{file_name} in {self.name}")
            for record in self._read_file(path, known[-1]):
                yield replace(record, place=f"{file_name}, {record.place}")

    def _read_file(self, path: Path, suffix: str) -> Iterator[Record]:
        reading, columns = self.reading, self.columns
        if suffix in JSON_SUFFIXES:
            records = read_json(path, reading.encoding, columns, reading.encoding_flag, suffix == ".json")
        elif suffix in CSV_SUFFIXES:
            records = read_csv(path, reading.encoding, columns.header_score, flag=reading.encoding_flag)
        elif suffix in XLSX_SUFFIXES:
            records = read_xlsx(path, reading.sheet, columns.header_score)
        else:
            records = read_parquet(path, columns)
        return _while_unchanged(path, records)

    def _row(self, number: int, record: Record) -> Row:
        place = f"{self.path.name}, {record.place}"
        if isinstance(record.values, Unreadable):
            return Row(number, place, f"{place}: {record.values.reason}")
        row_id: str | int = number
        try:
            values = self.columns.pick(record.values)
            given_id = read_id(values.get("id"))
            row_id = number if given_id is None else given_id
            fields = read_fields(values, record.from_table, self.reading.list_separator, self._delimiters)
            if not any(fields.get(name) for name in PROMPT_FIELDS):
                raise InputError(
                    f"it has no question, context, prompt, messages or text. Its columns are "
                    f"{', '.join(record.values):.200}. To name one, use --column question=NAME."
                )
        except InputError as error:
            return Row(row_id, place, f"{place}: {error}", cells=record.values)
        return Row(row_id, place, **fields, cells=record.values)


def _unknown_format(name: str) -> InputError:
    return InputError(f"The format of {name} is unknown. Save it as one of {', '.join(SUFFIXES)}.")


def _while_unchanged(path: Path, records: Iterator[Record]) -> Iterator[Record]:
    """Pass records on while their file stays as it was, so that none is spliced from two versions."""

    def stamp() -> tuple[int, int, int]:
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    first_stamp = stamp()
    while True:
        try:
            record = next(records, None)
        finally:
            if stamp() != first_stamp:
                raise InputError(f"{path} was saved again while it was being read. Run the command again.")
        if record is None:
            return
        yield record


def _check_id_is_new(row: Row, ids: sqlite3.Connection) -> None:
    row_id, place = (str(part).encode(errors="backslashreplace") for part in (row.id, row.place))
    if not ids.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (row_id, place)).rowcount:
        (first_place,) = ids.execute("SELECT place FROM seen WHERE id = ?", (row_id,)).fetchone()
        raise InputError(
            f"{row.place}: the id {row.id!r} is repeated from {first_place.decode()}. Give each row its own, "
            "or number the rows with --column id=."
        )


def _count_characters(value: object) -> int:
    """Count the characters of all the strings in a cell."""
    if isinstance(value, list | dict):
        return sum(map(_count_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _is_empty(record: Record) -> bool:
    return isinstance(record.values, dict) and all(value in (None, "") for value in record.values.values())
