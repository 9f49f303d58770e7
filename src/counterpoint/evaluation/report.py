"""Writes what an evaluation leaves behind: results, tables, each row's scores and the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from counterpoint.datasets.output import json_line, write_json, write_text
from counterpoint.evaluation import exports, findings, tables
from counterpoint.evaluation.plots import draw_all
from counterpoint.evaluation.records import ROWS_FILE, RowRecord, row_records
from counterpoint.evaluation.results import RESULTS_FILE, Entry, Results
from counterpoint.evaluation.runs import SystemRun, group_by_dataset
from counterpoint.evaluation.shading import shaded_parts
from counterpoint.evaluation.verdicts import verdicts

EXAMPLES = 12


@dataclass(frozen=True)
class Disagreements:
    """How many rows of a data set the systems answered differently, and some of them."""

    dataset: str
    count: int
    examples: list[RowRecord]


def write_report(
    folder: Path, runs: Sequence[SystemRun], earlier_records: Sequence[RowRecord], results: Results
) -> None:
    """Writes every file but the predictions. `earlier_records` are the rows of tables that `runs` lack."""
    records = list(earlier_records)
    for group in group_by_dataset(runs).values():
        records += row_records(group)
    write_text(folder / ROWS_FILE, b"".join(map(json_line, records)).decode())
    write_json(folder / RESULTS_FILE, results)
    overview = tables.overview(results, with_intervals=True)
    write_text(folder / "table.csv", exports.as_csv(results))
    write_text(folder / "table.md", exports.as_markdown(overview))
    write_text(folder / "summary.md", exports.as_summary(results))
    write_text(folder / "table.tex", exports.as_latex(overview))

    predictions = {
        (run.dataset.name, run.system.name, row.id): prediction
        for run in runs
        for _, row, prediction in run.answers()
    }
    # A plot of differences has one baseline.
    plotted = {
        key: [entry for entry in results[key] if entry["baseline"] == results["baseline"]]
        for key in ("results", "averages")
    }
    loader = jinja2.PackageLoader(__package__, ".")
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = template.get_template("report.html.jinja").render(
        results=results,
        verdicts=verdicts(results),
        notices=findings.notices(results),
        findings=findings.findings(results),
        overview=overview,
        details=list(tables.all_details(results)),
        plots=draw_all(runs, results | plotted),
        disagreements=[_disagreements(entries, records) for entries in tables.by_dataset(results).values()],
        shaded=lambda *key: shaded_parts(predictions.get(key, {})),
        number=tables.number,
        failures=_failures(records),
    )
    write_text(folder / "report.html", page)


def _failures(records: Sequence[RowRecord]) -> tables.Table:
    """Each failed row with its reason. Systems that failed for one reason share a line."""
    rows = []
    for record in records:
        errors = {name: outcome["error"] for name, outcome in record["systems"].items() if outcome["error"]}
        for reason in dict.fromkeys(errors.values()):
            systems = ", ".join(name for name, error in errors.items() if error == reason)
            rows.append([record["dataset"], str(record["id"]), systems, reason])
    return tables.Table("Failed rows", ["data set", "row", "system", "reason"], rows, 4)


def _disagreements(entries: Sequence[Entry], records: Sequence[RowRecord]) -> Disagreements:
    """The rows with the largest gain and the largest loss in turn, so that the examples flatter no system."""
    dataset, baseline = entries[0]["dataset"], entries[0]["baseline"]
    graded = next((name for entry in entries for name in entry["metrics"]), None)

    def differs(record: RowRecord) -> bool:
        return len({outcome["answer"] for outcome in record["systems"].values() if not outcome["error"]}) > 1

    def largest_change(record: RowRecord) -> float:
        scores = {name: outcome["scores"].get(graded, 0.0) for name, outcome in record["systems"].items()}
        return float(max((score - scores.get(baseline, 0) for score in scores.values()), key=abs))

    ranked = sorted((r for r in records if r["dataset"] == dataset and differs(r)), key=largest_change)
    count = len(ranked)
    chosen = [ranked.pop(0 if turn % 2 else -1) for turn in range(min(EXAMPLES, count))]
    return Disagreements(dataset, count, chosen)
