"""Writes tables as Markdown, LaTeX and CSV, in which a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from counterpoint.evaluation.findings import notices
from counterpoint.evaluation.results import Results
from counterpoint.evaluation.tables import Table, all_details, grid
from counterpoint.evaluation.verdicts import verdicts


def as_summary(results: Results) -> str:
    """Every figure in Markdown. It leaves out the warnings, since they may quote a row."""
    parts = [f"{_escaped(str(opening))}\n" for opening in (*verdicts(results), *notices(results))]
    parts.append(f"Differences are from {_escaped(results['baseline'])}, and paired by row.\n")
    parts += [f"## {_escaped(table.title)}\n\n{as_markdown(table)}" for table in all_details(results)]
    return "\n".join(parts)


def as_markdown(table: Table) -> str:
    """A pipe table, without its title."""
    rows = [list(map(_escaped, row)) for row in table.rows]
    text = tabulate(rows, list(map(_escaped, table.header)), "pipe", disable_numparse=True)
    return f"{text}\n"


def as_latex(table: Table) -> str:
    """A booktabs table, without its title."""
    text = tabulate(table.rows, table.header, "latex_booktabs", disable_numparse=True)
    return f"{text}\n"


def as_csv(results: Results) -> str:
    """The overview with its figures unrounded, and each interval in two columns."""
    names, lines = grid(results)
    header = ["measure", "system", *(f"{name}{part}" for name in names for part in ("", " low", " high"))]
    rows = []
    for measure, system, estimates in lines:
        figures = [estimate and estimate[key] for estimate in estimates for key in ("value", "low", "high")]
        rows.append([measure["name"], system, *figures])
    return spreadsheet_csv([header, *rows])


def spreadsheet_csv(rows: Iterable[Sequence[object]]) -> str:
    """CSV with a byte-order mark for Excel, and an apostrophe before text that it would run as a formula."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in row] for row in rows)
    return f"\ufeff{text.getvalue()}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\|*_`<>\[\]&]", r"\\\g<0>", " ".join(text.split()))
