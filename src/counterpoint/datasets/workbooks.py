"""Reads the sheets of an xlsx workbook as rows of text, with each cell as the spreadsheet shows it."""

import datetime
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from counterpoint.datasets.number_formats import format_number
from counterpoint.datasets.records import Unreadable
from counterpoint.errors import InputError, first_line, needing_extra

MAX_UNPACKED_BYTES = 4 * 2**30
_STRICT_NAMESPACE = re.compile(rb"""(?<==["'])http://purl\.oclc\.org/ooxml/(\w+)/""")
_USUAL_NAMESPACE = rb"http://schemas.openxmlformats.org/\1/2006/"

Cells = Sequence[str | Unreadable]


class Workbook:
    """An open workbook. It is parsed twice over: for the formulas' saved results, and to see the formulas."""

    def __init__(self, values: Any, formulas: Any) -> None:
        self._values, self._formulas = values, formulas
        self.sheets: list[str] = [sheet.title for sheet in values.worksheets]

    def rows(self, sheet: str) -> Iterator[Cells]:
        """Yield every row of a sheet from its first, with a merged cell in the first of its rows alone."""
        values, formulas = self._values[sheet], self._formulas[sheet]
        values.reset_dimensions()  # some programs record a wrong size
        formulas.reset_dimensions()
        for value_row, formula_row in zip(values.rows, formulas.rows, strict=True):
            yield [_as_shown(*pair) for pair in zip(value_row, formula_row, strict=True)]

    def unmerged_rows(self, sheet: str) -> Iterator[Cells]:
        """Like `rows`, but a cell merged downwards is in each of its rows that is not otherwise empty."""
        merges = self._merges(sheet)
        spans: dict[int, tuple[int, str | Unreadable]] = {}  # by column: the last row, and the value
        for number, cells in enumerate(self.rows(sheet), 1):
            by_column = dict(enumerate(cells))
            spans = {column: span for column, span in spans.items() if span[0] >= number}
            for column, last_row in merges.get(number, {}).items():
                spans[column] = last_row, by_column.get(column, "")
            if any(str(cell).strip() for cell in cells):
                by_column |= {column: value for column, (_, value) in spans.items()}
            yield [by_column.get(column, "") for column in range(max(by_column, default=-1) + 1)]

    def _merges(self, sheet: str) -> dict[int, dict[int, int]]:
        """For each row where merged cells begin: their column, from 0, and the row where they end."""
        from openpyxl.utils import range_boundaries
        from openpyxl.xml.functions import iterparse

        found: dict[int, dict[int, int]] = defaultdict(dict)
        # openpyxl tells of merges only if it holds the whole sheet in memory.
        with self._values[sheet]._get_source() as source:
            for _, element in iterparse(source):
                if element.tag.endswith("}mergeCell"):
                    column, first_row, _, last_row = range_boundaries(element.get("ref"))
                    if column and first_row and last_row:
                        found[first_row][column - 1] = last_row
                element.clear()
        return found


@contextmanager
def open_workbook(path: Path) -> Iterator[Workbook]:
    """Open an xlsx file. A sheet is parsed as it is read, so damage raises `InputError` at any row."""
    with needing_extra("eval", "Reading xlsx"):
        from openpyxl import load_workbook

    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            archive = stack.enter_context(zipfile.ZipFile(file))
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to over the limit of 4 GiB. Save it as CSV.")
            if _STRICT_NAMESPACE.search(archive.read("_rels/.rels")):
                file = stack.enter_context(tempfile.TemporaryFile())
                _copy_with_usual_namespaces(archive, file)
            values = stack.enter_context(closing(load_workbook(file, read_only=True, data_only=True)))
            formulas = stack.enter_context(closing(load_workbook(file, read_only=True)))
            if not values.worksheets:
                raise KeyError("no sheet")
            yield Workbook(values, formulas)
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError) as error:
        raise InputError(
            f"{path} is not an xlsx workbook, or has a password ({first_line(error)}). Save it again as xlsx."
        ) from None


def _copy_with_usual_namespaces(archive: zipfile.ZipFile, file: IO[bytes]) -> None:
    """Strict Open XML has other namespaces than openpyxl knows. A part declares them at its start."""
    with zipfile.ZipFile(file, "w") as copy:
        for name in archive.namelist():
            with archive.open(name) as old, copy.open(name, "w", force_zip64=True) as new:
                new.write(_STRICT_NAMESPACE.sub(_USUAL_NAMESPACE, old.read(2**20)))
                shutil.copyfileobj(old, new)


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
    number_format = cell.number_format or "General"
    return format_number(value, number_format) or Unreadable(
        f"is {value} in the format {number_format!r}, which is not read. Format it as text, and retype it.",
        str(value),
    )
