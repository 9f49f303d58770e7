"""CSV, TSV and xlsx: finds the header among titles and empty rows, and keeps each cell as typed."""

import csv
import datetime
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from counterpoint.datasets.columns import plain_name
from counterpoint.datasets.records import MAX_LINE_CHARACTERS, Record, Unreadable, bounded_lines, open_text
from counterpoint.errors import InputError, first_line, needing_extra

HEADER_ROWS = 50
PROMPT_COLUMN = (
    "a column such as question, context or prompt. Add one, or name it with --column question=NAME"
)
MAX_UNPACKED_BYTES = 4 * 2**30
# With no separator in the header there is one column, and its cells may hold any of them.
_NO_SEPARATOR = "\x1f"

Cells = Sequence[str | Unreadable]
HeaderScore = Callable[[Iterable[object]], int]


def read_csv(path: Path, encoding: str, score: HeaderScore, wanted: str = PROMPT_COLUMN) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    with open_text(path, encoding) as file:
        lines = bounded_lines(file)
        top = list(islice(lines, HEADER_ROWS))
        readings = [_best_reading(line, score) for line in top]
        if (start := _header_row([cells for _, cells in readings], score)) is None:
            raise _no_header(path, wanted, next((line.strip() for line in top if line.strip()), ""))
        separator = readings[start][0]
        spaced = f"{separator} " in top[start]
        reader = csv.reader(
            chain(top[start:], lines), delimiter=separator, skipinitialspace=spaced, strict=True
        )

        def rows() -> Iterator[tuple[str, Cells]]:
            while True:
                place = f"line {start + reader.line_num + 1}"
                try:
                    yield place, next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    raise InputError(
                        f"{path}, {place}: a quotation mark opens a cell and does not close it ({error}). "
                        'Put the whole cell in quotes, and write each " inside it twice.'
                    ) from None

        yield from _records(rows(), ragged=False)


def _best_reading(line: str, score: HeaderScore) -> tuple[str, Cells]:
    readings = [
        (separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for separator in (_NO_SEPARATOR, *",;\t|")
    ]
    return max(readings, key=lambda reading: (score(reading[1]), not _filled(reading[1])))


def _filled(cells: Cells) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def _header_row(top: Sequence[Cells], score: HeaderScore) -> int | None:
    """A title may be a column's name, as `Questions` is, and so may the cells of a row of data."""
    best = None
    for number, cells in enumerate(top):
        if not (fields := score(cells)):
            continue
        if best is None:
            best = number
            continue
        set_apart = not _filled(top[number - 1])
        if fields > score(top[best]):
            replaces = set_apart or _filled(cells) > _filled(top[best]) or fields == _filled(cells)
        else:
            follows = not any(map(_filled, top[best + 1 : number]))
            replaces = _filled(top[best]) == 1 and (follows or (set_apart and _filled(cells) > 1))
        best = number if replaces else best
    return best


def read_xlsx(
    path: Path, sheet: str | None, score: HeaderScore, wanted: str = PROMPT_COLUMN
) -> Iterator[Record]:
    # A sheet is parsed as it is read, so damage can show at any row.
    try:
        yield from _read_xlsx(path, sheet, score, wanted)
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError) as error:
        raise InputError(
            f"{path} is not an xlsx workbook, or has a password ({first_line(error)}). Save it again as xlsx."
        ) from None


def _read_xlsx(path: Path, sheet: str | None, score: HeaderScore, wanted: str) -> Iterator[Record]:
    with needing_extra("eval", "Reading xlsx"):
        from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to over the limit of 4 GiB. Save it as CSV.")
    # One reading has the formulas' saved results, and the other shows which cells are formulas.
    values, formulas = (load_workbook(path, read_only=True, data_only=own) for own in (True, False))

    def rows(name: str) -> Iterator[tuple[str, Cells]]:
        for book in (values, formulas):
            book[name].reset_dimensions()  # some programs record a wrong size
        for number, pair in enumerate(zip(values[name].rows, formulas[name].rows, strict=True), 1):
            yield f"row {number}", [_as_shown(*cells) for cells in zip(*pair, strict=True)]

    with closing(values), closing(formulas):
        names = [own.title for own in values.worksheets]
        if sheet is not None and sheet not in names:
            raise InputError(f"{path} has no sheet {sheet!r}. Its sheets are: {', '.join(names)}.")
        tops = {name: [cells for _, cells in islice(rows(name), HEADER_ROWS)] for name in names}
        tables = [name for name in names if sheet in (None, name) and any(map(score, tops[name]))]
        if len(tables) > 1:
            raise InputError(f"{path} has rows in the sheets {', '.join(tables)}. Choose one with --sheet.")
        if not tables:
            first = next((cells for cells in tops[sheet or names[0]] if any(cells)), [])
            raise _no_header(path, wanted, ", ".join(map(str, first)))
        whole = _unmerged(rows(tables[0]), _merges(values[tables[0]]))
        yield from _records(islice(whole, _header_row(tops[tables[0]], score), None), ragged=True)


def _merges(sheet: Any) -> dict[int, dict[int, int]]:
    """For each row where merged cells begin: their column, from 0, and the row where they end."""
    from openpyxl.utils import range_boundaries
    from openpyxl.xml.functions import iterparse

    found: dict[int, dict[int, int]] = defaultdict(dict)
    # openpyxl tells of merges only if it holds the whole sheet in memory.
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first, _, last = range_boundaries(element.get("ref"))
                if column and first and last:
                    found[first][column - 1] = last
            element.clear()
    return found


def _unmerged(
    rows: Iterable[tuple[str, Cells]], merges: dict[int, dict[int, int]]
) -> Iterator[tuple[str, Cells]]:
    """A cell merged downwards is stored in its first row alone. A row with nothing of its own stays empty."""
    spans: dict[int, tuple[int, str | Unreadable]] = {}
    for number, (place, cells) in enumerate(rows, 1):
        own = dict(enumerate(cells))
        spans = {column: span for column, span in spans.items() if span[0] >= number}
        spans |= {column: (last, own.get(column, "")) for column, last in merges.get(number, {}).items()}
        if _filled(cells):
            own |= {column: value for column, (_, value) in spans.items()}
        yield place, [own.get(column, "") for column in range(max(own, default=-1) + 1)]


def _as_shown(cell: Any, formula: Any) -> str | Unreadable:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        unsaved = formula.data_type == "f" and cell.data_type != "str"
        return Unreadable("is a formula with no saved result. Open the file and save it.") if unsaved else ""
    if cell.data_type == "e":
        return Unreadable(f"holds the error {value}. Mend the cell, or format it as text.")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return Unreadable(
            f"is a date or time ({value}), so its wording is lost. Format it as text, and retype it.",
            str(value).removesuffix(" 00:00:00"),
        )
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if shape := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
        digits, places, percent = len(shape[1]), len(shape[2] or ""), shape[3]
        return f"{value * (100 if percent else 1):0{digits + places + bool(places)}.{places}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _records(rows: Iterator[tuple[str, Cells]], *, ragged: bool) -> Iterator[Record]:
    """`ragged` rows may end early, as a sheet's do. In text, that is a sign of a lost separator."""
    _, header = next(rows)
    names = [str(name).strip() for name in header]
    plain = [plain_name(name) for name in names]
    # A repeated name keeps both its cells, so that the two can be refused as ambiguous.
    names = [name + " " * names[:index].count(name) if name else "" for index, name in enumerate(names)]
    missing = "" if ragged else Unreadable("is missing: the row has fewer cells than the header.")
    for place, cells in rows:
        if not _filled(cells) or list(map(plain_name, cells)) == plain:
            continue
        named = max(index for index, name in enumerate(names) if name) + 1
        if not ragged and _filled(cells[len(names) :]):
            reason = (
                f"it has {len(cells)} cells, and the header {named}. Quote a cell that holds the separator."
            )
            yield Record(place, Unreadable(reason))
        else:
            padded = chain(cells, [missing] * len(names))
            yield Record(
                place, {name: cell or None for name, cell in zip(names, padded, strict=False) if name}
            )


def _no_header(path: Path, wanted: str, first: str) -> InputError:
    if not first:
        return InputError(f"{path} is empty.")
    return InputError(f"{path} begins {first!r:.200}, and has no header with {wanted}.")
