"""Writes a blinded sheet of answers for the user's raters, and the key that says whose answers they are."""

import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.styles import Alignment, Font
from openpyxl.worksheet.datavalidation import DataValidation

from counterpoint.atomic_files import replacing
from counterpoint.batch.identity import digest
from counterpoint.datasets.output import Journal, read_versioned, write_json, write_text
from counterpoint.errors import InputError, warn
from counterpoint.evaluation.exports import spreadsheet_csv
from counterpoint.evaluation.records import ROWS_FILE
from counterpoint.evaluation.results import FORMAT_VERSION

SHEET_VERSION = 1
KEY_FILE = "sheet-key.json"
WIDTHS = {"item": 14, "question": 35, "context": 50, "answer_a": 50, "answer_b": 50, "better": 10}
MAX_CELL = 32_767
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def export_sheet(folder: Path, output: Path, items: int | None = None, seed: int = 0) -> int:
    """Write a sheet that pairs each system's answers with the baseline's, and return how many pairs it has.

    `folder` is an evaluation's output, and keeps the key. `items` takes a sample of that many pairs.
    `seed` decides the sample, the order and the sides.
    """
    if output.suffix.lower() not in (".csv", ".xlsx") or output.exists():
        raise InputError(f"The sheet must be a new .xlsx or .csv file, not {output}.")
    pairs = list(_pairs(folder))
    if not pairs:
        raise InputError(f"{folder} has no written answers of two systems to compare.")
    generator = random.Random(seed)
    key = read_key(folder) if (folder / KEY_FILE).exists() else {}
    lines = [list(WIDTHS)]
    for row, name, baseline in generator.sample(pairs, min(items or len(pairs), len(pairs))):
        sides = generator.sample([name, baseline], 2)
        answers = [row["systems"][side]["answer"].strip() for side in sides]
        entry = {"dataset": row["dataset"], "id": row["id"], "system": name, "baseline": baseline}
        # Sheets of other seeds may show the same pair the other way round.
        entry["pair"] = digest([entry, sorted(zip(sides, answers, strict=True))])
        entry["side"] = "ab"[sides.index(name)]
        # The code starts with letters, so that no spreadsheet reads it as a number.
        code = f"item-{digest([entry, answers])[:10]}"
        key[code] = entry
        lines.append([code, row["question"], row["context"], *answers, ""])
    write_json(folder / KEY_FILE, {"format_version": SHEET_VERSION, "items": key})
    if output.suffix.lower() == ".csv":
        write_text(output, spreadsheet_csv(lines))
    else:
        _write_workbook(output, lines)
    return len(lines) - 1


def _pairs(folder: Path) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each row, system and baseline for which both systems wrote an answer."""
    results = read_versioned(folder / "results.json", FORMAT_VERSION)
    baselines = {entry["dataset"]: entry.get("baseline", results["baseline"]) for entry in results["results"]}
    for row in Journal(folder / ROWS_FILE):
        baseline = baselines[row["dataset"]]
        answered = [name for name, outcome in row["systems"].items() if outcome["answer"] is not None]
        if row["task"] != "choice" and baseline in answered:
            yield from ((row, name, baseline) for name in answered if name != baseline)


def _write_workbook(path: Path, lines: Sequence[Sequence[str]]) -> None:
    book = Workbook()
    sheet: Any = book.active
    if any(len(text) > MAX_CELL for line in lines for text in line):
        warn(f"Some text is cut to the {MAX_CELL:,} characters that a cell holds. A .csv sheet keeps it all.")
    for row, line in enumerate(lines, 1):
        for column, text in enumerate(line, 1):
            cell = sheet.cell(row, column, _NOT_IN_XML.sub("\ufffd", text)[:MAX_CELL])
            cell.data_type = "s"  # never a formula
            cell.alignment, cell.font = Alignment(wrap_text=True, vertical="top"), Font(bold=row == 1)
    for letter, width in zip("ABCDEF", WIDTHS.values(), strict=True):
        sheet.column_dimensions[letter].width = width
    choices = DataValidation(type="list", formula1='"A,B,tie"', allow_blank=True, sqref=f"F2:F{len(lines)}")
    sheet.add_data_validation(choices)
    sheet.freeze_panes = "A2"
    with replacing(path) as draft:
        book.save(draft)


def read_key(folder: Path) -> dict[str, Any]:
    """Return, for each item's code on a sheet, its row, its two systems and the side that each was on."""
    if not (folder / KEY_FILE).exists():
        raise InputError(f"{folder} has no {KEY_FILE}. Give the folder that `counterpoint sheet` was run on.")
    return dict(read_versioned(folder / KEY_FILE, SHEET_VERSION)["items"])
