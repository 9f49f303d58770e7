"""Reads CSV, TSV and xlsx as records: finds the header among titles and empty rows, and names each cell."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from counterpoint.datasets.columns import plain_name
from counterpoint.datasets.records import MAX_LINE_CHARACTERS, Record, Unreadable, bounded_lines
from counterpoint.datasets.workbooks import Cells, open_workbook
from counterpoint.errors import InputError
from counterpoint.text_files import open_text

HEADER_ROWS = 50
PROMPT_COLUMN = (
    "a column such as question, context or prompt. Add one, or name it with --column question=NAME"
)
# With no separator in the header there is one column, and its cells may hold any of them.
_NO_SEPARATOR = "\x1f"

HeaderScore = Callable[[Iterable[object]], int]
"""Says how many known columns a row names. A row that scores 0 is no header."""


def read_csv(
    path: Path, encoding: str, score: HeaderScore, wanted: str = PROMPT_COLUMN, flag: str = "--encoding"
) -> Iterator[Record]:
    """Yield the records of a text table, whose cells are parted by commas, semicolons, tabs or bars.

    `wanted` says what a header must have, for the message if there is none. `encoding` and `flag` are those
    of `open_text`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = partial(bounded_lines, path, partial(open_text, path, encoding, flag))
    top = list(islice(lines(), HEADER_ROWS))
    splits = [_best_split(line, score) for line in top]
    start = _header_row([cells for _, cells in splits], score)
    if start is None:
        raise _no_header(path, wanted, next((line.strip() for line in top if line.strip()), ""))
    separator = splits[start][0]
    spaced = f"{separator} " in top[start]

    def rows(quoted: bool) -> Iterator[tuple[str, list[str]]]:
        reader = csv.reader(
            islice(lines(), start, None),
            delimiter=separator,
            skipinitialspace=spaced,
            strict=True,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        )
        place = f"line {start + 1}"
        try:
            for cells in reader:
                yield place, cells
                place = f"line {start + reader.line_num + 1}"
        except csv.Error as error:
            raise InputError(
                f"{path}, {place}: a quotation mark opens a cell and does not close it ({error}). Put the "
                'whole cell in quotes, and write each " inside it twice.'
            ) from None

    # Many programs write TSV with no quoting, so that a quotation mark is an ordinary character.
    def fits_unquoted() -> bool:
        return '"' not in top[start] and _fits_unquoted((cells for _, cells in rows(quoted=False)), separator)

    try:
        # Two stray marks can also pair up, and join the rows between them into one cell.
        joins_rows = any("\n" in cell and "\t" in cell for _, cells in rows(quoted=True) for cell in cells)
        quoted = not (joins_rows and fits_unquoted())
    except InputError:
        if not fits_unquoted():
            raise
        quoted = False
    yield from _records(rows(quoted), ragged=False)


def read_xlsx(
    path: Path, sheet: str | None, score: HeaderScore, wanted: str = PROMPT_COLUMN
) -> Iterator[Record]:
    """Yield the records of `sheet`, or of the one sheet that has a header. `wanted` is as in `read_csv`."""
    with open_workbook(path) as book:
        if sheet is not None and sheet not in book.sheets:
            raise InputError(f"{path} has no sheet {sheet!r}. Its sheets are: {', '.join(book.sheets)}.")
        names = book.sheets if sheet is None else [sheet]
        tops = {name: list(islice(book.rows(name), HEADER_ROWS)) for name in names}
        tables = [name for name in names if any(map(score, tops[name]))]
        if len(tables) > 1:
            raise InputError(f"{path} has rows in the sheets {', '.join(tables)}. Choose one with --sheet.")
        if not tables:
            first = next((cells for cells in tops[names[0]] if any(cells)), [])
            raise _no_header(path, wanted, ", ".join(map(str, first)))
        rows = ((f"row {number}", cells) for number, cells in enumerate(book.unmerged_rows(tables[0]), 1))
        yield from _records(islice(rows, _header_row(tops[tables[0]], score), None), ragged=True)


def _best_split(line: str, score: HeaderScore) -> tuple[str, Cells]:
    """Return the separator by which a line looks most like a header, and its cells."""
    splits = [
        (separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for separator in (_NO_SEPARATOR, *",;\t|")
    ]
    return max(splits, key=lambda split: (score(split[1]), not _filled(split[1])))


def _fits_unquoted(rows: Iterator[Cells], separator: str) -> bool:
    """Whether every row has the header's width, and no cell shows that its writer did quote."""
    width = len(next(rows))
    for cells in filter(_filled, rows):
        texts = list(map(str, cells))
        if len(texts) != width or any('""' in text for text in texts):
            return False
        if separator != "\t" and any(text.startswith('"') and text.count('"') % 2 for text in texts):
            return False
    return True


def _filled(cells: Cells) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def _header_row(top: Sequence[Cells], score: HeaderScore) -> int | None:
    """Return the header's index among the first rows.

    The first row that scores is not always it: a title may be a column's name, as `Questions` is. Nor is the
    row that scores best, since a row of data may hold such names too.
    """
    best = None
    for number, cells in enumerate(top):
        fields = score(cells)
        if not fields:
            continue
        if best is None:
            best = number
            continue
        after_gap = not _filled(top[number - 1])
        if fields > score(top[best]):
            replaces = after_gap or _filled(cells) > _filled(top[best]) or fields == _filled(cells)
        else:
            is_next = not any(map(_filled, top[best + 1 : number]))
            replaces = _filled(top[best]) == 1 and (is_next or (after_gap and _filled(cells) > 1))
        if replaces:
            best = number
    return best


def _records(rows: Iterator[tuple[str, Cells]], *, ragged: bool) -> Iterator[Record]:
    """Name the cells by the first row.

    `ragged` rows may have any length, as a sheet's do. In text, that is a sign of a lost or stray separator.
    """
    _, header = next(rows)
    names = [str(name).strip() for name in header]
    plain_names = [plain_name(name) for name in names]
    # A repeated name keeps both its cells, so that the two can be refused as ambiguous.
    names = [name + " " * names[:index].count(name) if name else "" for index, name in enumerate(names)]
    missing = "" if ragged else Unreadable("is missing: the row has fewer cells than the header.")
    for place, cells in rows:
        if not _filled(cells) or list(map(plain_name, cells)) == plain_names:
            continue
        if not ragged and len(cells) > len(names):
            reason = (
                f"it has {len(cells)} cells, and the header {len(names)}. Quote a cell that holds the "
                "separator, or delete a separator at the end of the line."
            )
            yield Record(place, Unreadable(reason))
            continue
        padded = chain(cells, [missing] * len(names))
        values = {name: cell or None for name, cell in zip(names, padded, strict=False) if name}
        yield Record(place, values, from_table=True)


def _no_header(path: Path, wanted: str, first: str) -> InputError:
    if not first:
        return InputError(f"{path} is empty.")
    return InputError(f"{path} begins {first!r:.200}, and has no header with {wanted}.")
