"""The results as tables of text, for the terminal, the report and the exports alike."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from counterpoint.evaluation.results import NO_DIFFERENCE, Results

Entry = Mapping[str, Any]
AVERAGE = "average"
SHOWN_STEPS = (1, 2, 3, 4, 5, 10, 20)
PLAIN_NUMBER = {"fraction": False}


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int
    """How many columns, from the left, hold names and not figures."""


def number(value: float, measure: Entry, sign: str = "") -> str:
    if measure["fraction"]:
        return f"{value * 100:{sign}.1f}"
    return f"{value:{sign}.{1 if abs(value) >= 10 else 3}f}"


def span(estimate: Entry, measure: Entry, sign: str = "") -> str:
    if estimate["low"] is None:
        return "too few rows"
    return f"{number(estimate['low'], measure, sign)} to {number(estimate['high'], measure, sign)}"


def with_span(estimate: Entry | None, measure: Entry, sign: str = "") -> str:
    return f"{number(estimate['value'], measure, sign)} ({span(estimate, measure, sign)})" if estimate else ""


def label(measure: Entry) -> str:
    return f"{measure['label']}{', %' if measure['fraction'] else ''}"


def by_dataset(results: Results) -> dict[str, list[Entry]]:
    found: dict[str, list[Entry]] = {}
    for entry in results["results"]:
        found.setdefault(entry["dataset"], []).append(entry)
    return found


def _grid(results: Results) -> tuple[list[str], Iterator[tuple[Entry, str, list[Entry | None]]]]:
    """The columns' names, and for each graded measure and system its estimate in each column."""
    columns = list(by_dataset(results).items()) + (
        [(AVERAGE, results["averages"])] if results["averages"] else []
    )
    systems = dict.fromkeys(entry["system"] for entry in results["results"])

    def estimate(entries: list[Entry], system: str, name: str) -> Entry | None:
        return next((entry["intervals"].get(name) for entry in entries if entry["system"] == system), None)

    rows = (
        (measure, system, [estimate(entries, system, name) for _, entries in columns])
        for name, measure in results["measures"].items()
        if not measure["diagnostic"]
        for system in systems
    )
    return [name for name, _ in columns], rows


def overview(results: Results, *, with_intervals: bool) -> Table:
    def shown(own: Entry | None, measure: Entry) -> str:
        return with_span(own, measure) if with_intervals or not own else number(own["value"], measure)

    names, grid = _grid(results)
    rows = [
        [label(measure), system, *(shown(own, measure) for own in found)] for measure, system, found in grid
    ]
    return Table("Systems by data sets", ["measure", "system", *names], rows, 2)


def details(title: str, entries: Sequence[Entry], results: Results) -> Table:
    rows = []
    others = list(dict.fromkeys(other for entry in entries for other in entry["also_against"]))
    for name, measure in results["measures"].items():
        for entry in (entry for entry in entries if name in entry["intervals"]):
            own, change = entry["intervals"][name], entry["differences"].get(name)
            versus = ["", "", "baseline" if entry["system"] == results["baseline"] else ""]
            if change:
                versus = [
                    number(change["value"], measure, "+"),
                    span(change, measure, "+"),
                    change["verdict"],
                ]
            versus += [
                with_span(entry["also_against"].get(other, {}).get(name), measure, "+") for other in others
            ]
            rows.append(
                [label(measure), entry["system"], number(own["value"], measure), span(own, measure), *versus]
            )
    header = ["measure", "system", "value", "95% interval", "difference", "95% interval", ""]
    return Table(title, header + [f"less {other}" for other in others], rows, 2)


def divergences(results: Results) -> Table:
    rows = [
        [
            entry["dataset"],
            entry["system"],
            *(with_span(steps[at - 1], PLAIN_NUMBER) if at <= len(steps) else "" for at in SHOWN_STEPS),
        ]
        for entry in results["results"]
        if entry["task"] in ("summary", "long") and (steps := entry["divergence_by_step"])
    ]
    return Table("JSD between the branches, by step", ["data set", "system", *map(str, SHOWN_STEPS)], rows, 2)


def costs(results: Results) -> Table:
    rows = [
        [
            entry["dataset"],
            entry["system"],
            *(str(entry[key]) for key in ("rows", "failed", "cut_off")),
            str(sum(entry["unparsed"].values())) if entry["unparsed"] else "",
            f"{entry['tokens_per_second']:.1f}" if entry["tokens_per_second"] else "",
        ]
        for entry in results["results"]
    ]
    header = ["data set", "system", "rows", "failed", "cut off", "unreadable replies", "tokens/s"]
    return Table("Rows and speed", header, rows, 2)


def all_details(results: Results) -> Iterator[Table]:
    for name, entries in by_dataset(results).items():
        yield details(f"{name} ({entries[0]['task']}, {entries[0]['rows']} rows)", entries, results)
        for index, group in enumerate(entries[0]["groups"]):
            members = [entry["groups"][index] | {"system": entry["system"]} for entry in entries]
            yield details(
                f"{name}, {group['column']} = {group['value']} ({group['rows']} rows)", members, results
            )
    if results["averages"]:
        yield details("Average over data sets", results["averages"], results)
    if gaps := results["sensitivity"]:
        title = (
            f"Sensitivity: rank correlation on {gaps[0]['agreeing']}, less that on {gaps[0]['conflicting']}"
        )
        rows = [
            [gap["system"], number(gap["value"], PLAIN_NUMBER, "+"), span(gap, PLAIN_NUMBER, "+")]
            for gap in gaps
        ]
        yield Table(title, ["system", "gap", "95% interval"], rows, 1)
    if (by_step := divergences(results)).rows:
        yield by_step
    yield costs(results)


def findings(results: Results) -> list[str]:
    """One sentence for each system on each data set, against the baseline."""
    sentences = []
    for entry in results["results"]:
        changes = {name: own for name, own in entry["differences"].items() if name in entry["metrics"]}
        clear = [
            f"{own['verdict']} on {measure['label']} ({number(own['value'], measure, '+')}, 95% interval "
            f"{span(own, measure, '+')})"
            for name, own in changes.items()
            if own["verdict"] != NO_DIFFERENCE and (measure := results["measures"][name])
        ]
        if changes:
            outcome = "; ".join(clear) or NO_DIFFERENCE
            sentences.append(
                f"{entry['dataset']}: {entry['system']} against {results['baseline']}: {outcome}."
            )
    return sentences


def _escaped(text: str) -> str:
    return re.sub(r"[\\|*_`<>\[\]&]", r"\\\g<0>", " ".join(text.split()))


def as_summary(results: Results) -> str:
    """Every figure in Markdown. It leaves out the warnings, since they may quote a row."""
    parts = [f"Differences are from {_escaped(results['baseline'])}, and paired by row.\n"]
    parts += [f"## {_escaped(table.title)}\n\n{as_markdown(table)}" for table in all_details(results)]
    return "\n".join(parts)


def as_markdown(table: Table) -> str:
    def escaped(cells: Sequence[str]) -> list[str]:
        return list(map(_escaped, cells))

    text = tabulate(map(escaped, table.rows), escaped(table.header), "pipe", disable_numparse=True)
    return f"{text}\n"


def as_latex(table: Table) -> str:
    text = tabulate(table.rows, table.header, "latex_booktabs", disable_numparse=True)
    return f"{text}\n"


def as_csv(results: Results) -> str:
    """The overview with its figures unrounded, and each interval in two columns."""
    names, grid = _grid(results)
    header = ["measure", "system", *(f"{name}{part}" for name in names for part in ("", " low", " high"))]
    rows = (
        [measure["name"], system, *(own and own[key] for own in found for key in ("value", "low", "high"))]
        for measure, system, found in grid
    )
    return spreadsheet_csv([header, *rows])


def spreadsheet_csv(rows: Iterable[Sequence[object]]) -> str:
    """With a byte-order mark for Excel, and an apostrophe before text that it would run as a formula."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in row] for row in rows)
    return f"\ufeff{text.getvalue()}"
