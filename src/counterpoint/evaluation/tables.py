"""The results as tables of text, for the terminal, the report and the exports alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from counterpoint.evaluation.measures.diagnostics import ANSWER_TOKENS
from counterpoint.evaluation.results import Entry, Results

Fields = Mapping[str, Any]
"""A measure or an estimate, as `results.json` holds it."""
AVERAGE = "average"
SHOWN_STEPS = (1, 2, 3, 4, 5, 10, 20)
PLAIN_NUMBER = {"fraction": False}


@dataclass(frozen=True)
class Table:
    """A table whose cells are ready to show."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int
    """How many columns, from the left, hold names and not figures."""


def number(value: float, measure: Fields, sign: str = "") -> str:
    """A figure, at its measure's precision. A fraction becomes a percentage.

    With `sign="+"`, a gain shows its sign.
    """
    if measure["fraction"]:
        return f"{value * 100:{sign}.1f}"
    return f"{value:{sign}.{1 if measure.get('name') == ANSWER_TOKENS.name else 3}f}"


def span(estimate: Fields, measure: Fields, sign: str = "") -> str:
    """An estimate's interval, such as `11.2 to 46.9`, or why it has none."""
    if estimate["low"] is None:
        return "too few rows" if estimate["rows"] < 2 else "no spread seen"
    return f"{number(estimate['low'], measure, sign)} to {number(estimate['high'], measure, sign)}"


def label(measure: Fields) -> str:
    """A measure's label, with its unit."""
    return f"{measure['label']}{', %' if measure['fraction'] else ''}"


def by_dataset(results: Results) -> dict[str, list[Entry]]:
    """The entries under each data set's name."""
    found: dict[str, list[Entry]] = {}
    for entry in results["results"]:
        found.setdefault(entry["dataset"], []).append(entry)
    return found


def grid(results: Results) -> tuple[list[str], list[tuple[Fields, str, list[Fields | None]]]]:
    """The columns' names, and for each graded measure and system its estimate in each column."""
    columns = list(by_dataset(results).items())
    if results["averages"]:
        columns.append((AVERAGE, results["averages"]))
    intervals = [{entry["system"]: entry["intervals"] for entry in entries} for _, entries in columns]
    lines = [
        (measure, system, [column.get(system, {}).get(name) for column in intervals])
        for name, measure in results["measures"].items()
        if not measure["diagnostic"]
        for system in dict.fromkeys(entry["system"] for entry in results["results"])
    ]
    return [name for name, _ in columns], lines


def overview(results: Results, *, with_intervals: bool) -> Table:
    """Every graded figure, with a column for each data set."""

    def shown(estimate: Fields | None, measure: Fields) -> str:
        if estimate and not with_intervals:
            return number(estimate["value"], measure)
        return _with_span(estimate, measure)

    names, lines = grid(results)
    rows = [
        [label(measure), system, *(shown(estimate, measure) for estimate in estimates)]
        for measure, system, estimates in lines
    ]
    return Table("Systems by data sets", ["measure", "system", *names], rows, 2)


def all_details(results: Results) -> Iterator[Table]:
    """A table for each data set and each of its groups, and then those over all data sets."""
    for name, entries in by_dataset(results).items():
        yield _details(f"{name} ({entries[0]['task']}, {_row_count(entries[0])})", entries, results)
        for index, group in enumerate(entries[0]["groups"]):
            members = [entry | entry["groups"][index] for entry in entries]
            title = f"{name}, {group['column']} = {group['value']} ({_row_count(group)})"
            yield _details(title, members, results)
    if results["averages"]:
        yield _details("Average over data sets", results["averages"], results)
    if results["sensitivity"]:
        yield _sensitivity(results["sensitivity"])
    divergences = _divergences(results)
    if divergences.rows:
        yield divergences
    yield _costs(results)


def _with_span(estimate: Fields | None, measure: Fields, sign: str = "") -> str:
    return f"{number(estimate['value'], measure, sign)} ({span(estimate, measure, sign)})" if estimate else ""


def _row_count(entry: Entry) -> str:
    rows, compared = entry["rows"], entry.get("compared", entry["rows"])
    return f"{rows} rows" if compared == rows else f"{compared} of {rows} rows"


def _details(title: str, entries: Sequence[Entry], results: Results) -> Table:
    others = list(dict.fromkeys(other for entry in entries for other in entry["also_against"]))
    has_control = any(entry.get("against_control") for entry in entries)
    rows = []
    for name, measure in results["measures"].items():
        for entry in entries:
            if name not in entry["intervals"]:
                continue
            estimate, change = entry["intervals"][name], entry["differences"].get(name)
            row = [
                label(measure),
                entry["system"],
                number(estimate["value"], measure),
                span(estimate, measure),
            ]
            if change:
                row += [number(change["value"], measure, "+"), span(change, measure, "+"), change["verdict"]]
            else:
                row += ["", "", "baseline" if entry["system"] == entry["baseline"] else ""]
            if has_control:
                row.append(_with_span(entry.get("against_control", {}).get(name), measure, "+"))
            for other in others:
                row.append(_with_span(entry["also_against"].get(other, {}).get(name), measure, "+"))
            rows.append(row)
    header = ["measure", "system", "value", "95% interval", "difference", "95% interval", ""]
    rivals = ["its control", *others] if has_control else others
    return Table(title, header + [f"less {rival}" for rival in rivals], rows, 2)


def _sensitivity(gaps: Sequence[Entry]) -> Table:
    title = f"Sensitivity: rank correlation on {gaps[0]['agreeing']}, less that on {gaps[0]['conflicting']}"
    rows = [
        [gap["system"], number(gap["value"], PLAIN_NUMBER, "+"), span(gap, PLAIN_NUMBER, "+")] for gap in gaps
    ]
    return Table(title, ["system", "gap", "95% interval"], rows, 1)


def _divergences(results: Results) -> Table:
    rows = []
    for entry in results["results"]:
        steps = dict(enumerate(entry["divergence_by_step"], 1))
        if steps and entry["task"] in ("summary", "long"):
            figures = [_with_span(steps.get(step), PLAIN_NUMBER) for step in SHOWN_STEPS]
            rows.append([entry["dataset"], entry["system"], *figures])
    return Table("JSD between the branches, by step", ["data set", "system", *map(str, SHOWN_STEPS)], rows, 2)


def _costs(results: Results) -> Table:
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
