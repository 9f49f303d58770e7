"""Writes what an evaluation leaves behind: results, tables, each row's scores and the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from counterpoint.datasets.output import json_line, write_json, write_text
from counterpoint.datasets.rows import Row
from counterpoint.evaluation import tables
from counterpoint.evaluation.measures.tools import asked, reference, source
from counterpoint.evaluation.plots import draw_all
from counterpoint.evaluation.results import Results
from counterpoint.evaluation.runs import Cell, Prediction

EXAMPLES = 12
ROWS_FILE = "rows.jsonl"
# The least effect for each shade, weakest first.
SHADES = (0.05, 0.2, 0.5)


@dataclass(frozen=True)
class Disagreements:
    dataset: str
    count: int
    examples: list[dict[str, Any]]


def write_report(folder: Path, cells: Sequence[Cell], results: Results) -> None:
    datasets = [
        [cell for cell in cells if cell.dataset is own] for own in dict.fromkeys(c.dataset for c in cells)
    ]
    lines = (json_line(record).decode() for own in datasets for record in _row_records(own))
    write_text(folder / ROWS_FILE, "".join(lines))
    write_json(folder / "results.json", results)
    overview = tables.overview(results, with_intervals=True)
    write_text(folder / "table.csv", tables.as_csv(results))
    write_text(folder / "table.md", tables.as_markdown(overview))
    write_text(folder / "summary.md", tables.as_summary(results))
    write_text(folder / "table.tex", tables.as_latex(overview))
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    page = pages.get_template("report.html.jinja").render(
        results=results,
        findings=tables.findings(results),
        overview=overview,
        details=list(tables.all_details(results)),
        plots=draw_all(cells, results),
        disagreements=[_disagreements(own) for own in datasets if len(own) > 1],
        shade=lambda effect: sum(effect >= least for least in SHADES),
    )
    write_text(folder / "report.html", page)


def _answer(row: Row, prediction: Prediction) -> str | None:
    if row.choices and "scores" in prediction:
        return row.choices[int(np.argmax(prediction["scores"]))]
    return prediction.get("text")


def _gold(row: Row, task: str) -> list[str]:
    if task == "choice" and not row.error:
        return [row.choices[int(row.answer or 0)]]
    return list(row.answers) or list(filter(None, [reference(row)]))


def _row_records(cells: Sequence[Cell]) -> Iterator[dict[str, Any]]:
    dataset = cells[0].dataset
    for index, row in enumerate(dataset.rows):
        usable = any(not cell.predictions[index].get("error") for cell in cells)
        yield {
            "dataset": dataset.name,
            "task": dataset.task,
            "id": row.id,
            "question": asked(row) if usable else "",
            "context": source(row) if usable else "",
            "choices": row.choices,
            "gold": _gold(row, dataset.task),
            "systems": {
                cell.system.name: {
                    "answer": _answer(row, cell.predictions[index]),
                    "error": cell.predictions[index].get("error"),
                    "scores": {metric.name: value for metric, value in cell.row_scores(index).items()},
                }
                for cell in cells
            },
        }


def _disagreements(cells: Sequence[Cell]) -> Disagreements:
    """The rows with the largest gain and the largest loss in turn, so that the examples flatter no system."""
    graded = next((metric for cell in cells for metric in cell.columns if not metric.diagnostic), None)
    differing = []
    for index, record in enumerate(_row_records(cells)):
        if len({own["answer"] for own in record["systems"].values() if not own["error"]}) > 1:
            changes = [
                cell.row_scores(index).get(graded, 0) - cell.baseline.row_scores(index).get(graded, 0)
                for cell in cells
                if cell.baseline and graded
            ]
            for cell in cells:
                scores = cell.row_scores(index).items()
                record["systems"][cell.system.name] |= {
                    "trace": cell.predictions[index].get("trace"),
                    "scores": {metric.label: value for metric, value in scores if not metric.diagnostic},
                }
            differing.append((max(changes, key=abs, default=0), record))
    ranked = [record for _, record in sorted(differing, key=lambda pair: pair[0])]
    chosen = [ranked.pop(0 if turn % 2 else -1) for turn in range(min(EXAMPLES, len(ranked)))]
    return Disagreements(cells[0].dataset.name, len(differing), chosen)
