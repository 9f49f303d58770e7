"""A blinded sheet for the user's own raters, and what their filled copies add up to."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from openpyxl import Workbook
from openpyxl.styles import Alignment, Font
from openpyxl.worksheet.datavalidation import DataValidation

from counterpoint.batch.identity import digest
from counterpoint.datasets.columns import plain_name
from counterpoint.datasets.output import Journal, read_versioned, replacing, write_json, write_text
from counterpoint.datasets.records import Unreadable
from counterpoint.datasets.source import CSV_SUFFIXES, XLSX_SUFFIXES
from counterpoint.datasets.tables import read_csv, read_xlsx
from counterpoint.errors import InputError, warn
from counterpoint.evaluation import intervals
from counterpoint.evaluation.exports import spreadsheet_csv
from counterpoint.evaluation.records import ROWS_FILE
from counterpoint.evaluation.results import FORMAT_VERSION, NO_DIFFERENCE

SHEET_VERSION = 1
KEY_FILE = "sheet-key.json"
WIDTHS = {"item": 14, "question": 35, "context": 50, "answer_a": 50, "answer_b": 50, "better": 10}
MAX_CELL = 32_767
OUTCOMES = ("win", "tie", "loss")
RESAMPLES = 1000
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def export_sheet(folder: Path, output: Path, items: int | None = None, seed: int = 0) -> int:
    """Pairs each system's answers with the baseline's. The key stays in `folder`. Returns the count."""
    if output.suffix.lower() not in (".csv", ".xlsx") or output.exists():
        raise InputError(f"The sheet must be a new .xlsx or .csv file, not {output}.")
    results = read_versioned(folder / "results.json", FORMAT_VERSION)
    baselines = {entry["dataset"]: entry.get("baseline", results["baseline"]) for entry in results["results"]}
    pairs = [
        (row, name)
        for row in Journal(folder / ROWS_FILE)
        for name, own in row["systems"].items()
        if name != baselines[row["dataset"]] and row["task"] != "choice"
        if None not in (own["answer"], row["systems"][baselines[row["dataset"]]]["answer"])
    ]
    if not pairs:
        raise InputError(f"{folder} has no written answers of two systems to compare.")
    generator = random.Random(seed)
    key, lines = _read_key(folder) if (folder / KEY_FILE).exists() else {}, [list(WIDTHS)]
    for row, name in generator.sample(pairs, min(items or len(pairs), len(pairs))):
        baseline = baselines[row["dataset"]]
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


def _read_key(folder: Path) -> dict[str, Any]:
    if not (folder / KEY_FILE).exists():
        raise InputError(f"{folder} has no {KEY_FILE}. Give the folder that `counterpoint sheet` was run on.")
    items = read_versioned(folder / KEY_FILE, SHEET_VERSION)["items"]
    return {code: {"pair": code} | entry for code, entry in items.items()}


def read_ratings(folder: Path, sheets: Sequence[Path], encoding: str = "utf-8") -> dict[str, Any]:
    """An item goes to the outcome that over half of its raters chose. With none, it is split, and a tie."""
    if len({path.resolve() for path in sheets}) < len(sheets):
        raise InputError("A sheet is given twice. Give each rater's once.")
    key = _read_key(folder)
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for path in sheets:
        for code, better in _ratings(path, encoding, key):
            outcome = "tie" if better == "tie" else "win" if better == key[code]["side"] else "loss"
            votes[key[code]["pair"]][outcome] += 1
    pairs, comparisons = {entry["pair"]: entry for entry in key.values()}, defaultdict(list)
    for pair, own in sorted(votes.items()):
        comparisons[tuple(pairs[pair][name] for name in ("dataset", "system", "baseline"))].append(own)
    record = {
        "format_version": SHEET_VERSION,
        "raters": len(sheets),
        "results": [
            dict(zip(("dataset", "system", "baseline"), names, strict=True)) | _tally(items)
            for names, items in sorted(comparisons.items())
        ],
        **_agreement([votes[pair] for pair in sorted(votes) if votes[pair].total() > 1]),
    }
    write_json(folder / "ratings.json", record)
    return record


def _ratings(path: Path, encoding: str, key: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def score(names: Iterable[object]) -> int:
        return {"item", "better"} <= set(map(plain_name, names))

    if not path.is_file() or path.suffix.lower() not in (*CSV_SUFFIXES, *XLSX_SUFFIXES):
        raise InputError(f"{path} is not a .xlsx or .csv file. Check the path.")
    wanted = "the columns item and better"
    is_workbook = path.suffix.lower() in XLSX_SUFFIXES
    seen = set()
    for record in (
        read_xlsx(path, None, score, wanted) if is_workbook else read_csv(path, encoding, score, wanted)
    ):
        place = f"{path}, {record.place}"
        if isinstance(record.values, Unreadable):
            raise InputError(f"{place}: {record.values.reason}")
        if list(map(plain_name, record.values)).count("better") > 1:
            raise InputError(f"{path} has two columns named better. Give each rater a sheet of their own.")
        cells = {plain_name(name): value for name, value in record.values.items()}
        code, better = (
            cells[name].strip().lower() if isinstance(cells[name], str) else "" for name in ("item", "better")
        )
        if not better:
            continue
        if code not in key or key[code]["pair"] in seen:
            raise InputError(
                f"{place}: the item {code!r} is {'repeated' if code in key else 'not of this evaluation'}."
            )
        if better not in ("a", "b", "tie"):
            raise InputError(f"{place}: better is {cells['better']!r}. Write A, B or tie, or leave it empty.")
        seen.add(key[code]["pair"])
        yield code, better
    if not seen:
        raise InputError(f"{path} has no ratings. Fill its column better with A, B or tie.")


def _tally(items: Sequence[Counter[str]]) -> dict[str, Any]:
    majorities = [next((name for name in OUTCOMES if own[name] * 2 > own.total()), None) for own in items]
    shares = {name: np.array([(own or "tie") == name for own in majorities], float) for name in OUTCOMES}
    lead = intervals.paired_proportions(shares["win"] - shares["loss"]).within(-1, 1)
    return {
        "items": len(items),
        "split": majorities.count(None),
        **{name: vars(intervals.proportion(own)) for name, own in shares.items()},
        "wins_less_losses": vars(lead) | {"verdict": (NO_DIFFERENCE, "better", "worse")[lead.sign]},
    }


def _agreement(items: Sequence[Counter[str]]) -> dict[str, Any]:
    if not items:
        return {"agreement": None, "kappa": None}
    table = np.array([[own[name] for name in OUTCOMES] for own in items], float)
    agreeing = _agreeing_pairs(table)
    agreement = intervals.share(agreeing)
    if (kappa := fleiss_kappa(table)) is None:
        return {"agreement": vars(agreement), "kappa": None}
    if np.ptp(agreeing):
        samples = np.random.default_rng(0).choice(table, (RESAMPLES, len(table)))
        resampled = [value for sample in samples if (value := fleiss_kappa(sample)) is not None]
        found = intervals.bootstrapped(kappa, resampled, len(table))
    else:
        # Every resample would agree just as much, so the doubt is taken from the agreement's interval.
        chance = _chance(table)
        low, high = (((end or 0) - chance) / (1 - chance) for end in (agreement.low, agreement.high))
        found = intervals.Estimate(kappa, low, high, len(table))
    return {"agreement": vars(agreement), "kappa": vars(found.within(-1, 1))}


def _chance(table: intervals.Values) -> float:
    return float(((table.sum(0) / table.sum()) ** 2).sum())


def _agreeing_pairs(table: intervals.Values) -> intervals.Values:
    raters = table.sum(1)
    shares: intervals.Values = (table * (table - 1)).sum(1) / (raters * (raters - 1))
    return shares


def fleiss_kappa(table: intervals.Values) -> float | None:
    """`table` is [items, categories] counts. It is undefined if all ratings are the same."""
    chance = _chance(table)
    return None if chance == 1 else (float(_agreeing_pairs(table).mean()) - chance) / (1 - chance)
