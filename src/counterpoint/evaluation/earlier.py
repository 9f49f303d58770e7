"""Keeps what earlier commands reported, when `eval` writes into a folder again.

An earlier system that answered the same rows joins the new comparison, and is measured again from its saved
predictions. Any other table stays as it was, unless the new one holds all that it did.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterpoint.datasets.output import Journal, read_versioned
from counterpoint.datasets.rows import Row
from counterpoint.evaluation.config import System
from counterpoint.evaluation.measures.answers import SQUAD_EXACT, SQUAD_F1, SUBSTRING
from counterpoint.evaluation.migration import upgrade_report
from counterpoint.evaluation.records import ROWS_FILE, RowRecord, row_records, shown_answer
from counterpoint.evaluation.results import FORMAT_VERSION, RESULTS_FILE, Entry
from counterpoint.evaluation.runs import Dataset, Metric, Prediction, SystemRun, group_by_dataset

_SUFFIX = re.compile(r" \(earlier( \d+)?\)$")


@dataclass
class StoredTable:
    """One data set's entries in `results.json`, and its lines in `rows.jsonl`."""

    name: str
    entries: list[Entry]
    records: list[RowRecord]

    def is_named_as(self, dataset: Dataset) -> bool:
        """Whether it had the data set's name and task when it was new."""
        return dataset.name in (self.name, _SUFFIX.sub("", self.name)) and (
            dataset.task == self.entries[0]["task"]
        )

    def unchanged_rows(self, records: Sequence[RowRecord]) -> dict[int, RowRecord]:
        """For each position in `records` whose row this table has too, the table's record of it."""
        stored = {str(record["id"]): record for record in self.records}
        pairs = ((index, stored.get(str(record["id"]))) for index, record in enumerate(records))
        return {index: old for index, old in pairs if old and _is_same_row(old, records[index])}

    def renamed(self, name: str, systems: Mapping[str, str]) -> "StoredTable":
        """A copy under another name, with each system's name replaced by that in `systems`."""

        def with_names(by_system: Mapping[str, Any]) -> dict[str, Any]:
            return {systems.get(system, system): value for system, value in by_system.items()}

        entries = [
            entry
            | {"dataset": name, "system": systems[entry["system"]], "baseline": systems[entry["baseline"]]}
            | {"earlier": True, "replaced": bool(_SUFFIX.search(name))}
            | {"also_against": with_names(entry["also_against"])}
            | {"groups": [g | {"also_against": with_names(g["also_against"])} for g in entry["groups"]]}
            for entry in self.entries
        ]
        records = [r | {"dataset": name, "systems": with_names(r["systems"])} for r in self.records]
        return StoredTable(name, entries, records)


class EarlierReport:
    """The tables that a folder's report held before this command. A new folder has none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tables: list[StoredTable] = []
        self.metrics: list[Metric] = []
        if not (folder / RESULTS_FILE).exists():
            return
        results = read_versioned(folder / RESULTS_FILE, FORMAT_VERSION)
        records = list(Journal(folder / ROWS_FILE))
        if results["format_version"] == 1:
            upgrade_report(results, records)
        for fields in results["measures"].values():
            self.metrics.append(Metric(**fields | {"bounds": tuple(fields.get("bounds") or ()) or None}))
        for name in dict.fromkeys(entry["dataset"] for entry in results["results"]):
            entries = [entry for entry in results["results"] if entry["dataset"] == name]
            self.tables.append(StoredTable(name, entries, [r for r in records if r["dataset"] == name]))

    def system_names(self) -> list[str]:
        """The systems in the earlier tables."""
        return [entry["system"] for table in self.tables for entry in table.entries]

    def joining(self, runs: Sequence[SystemRun]) -> list[SystemRun]:
        """The earlier runs on every row of the data set that `runs` share, less those among `runs`."""
        dataset, records = runs[0].dataset, row_records(runs)
        joined: list[SystemRun] = []
        for table in self.tables:
            unchanged = table.unchanged_rows(records)
            if not table.is_named_as(dataset) or len(unchanged) < len(records):
                continue
            for entry in table.entries:
                if any(_repeats(run, entry, unchanged) for run in [*runs, *joined]):
                    continue
                if predictions := self._saved_predictions(dataset, entry, unchanged):
                    name = _name_beside(entry["settings"], [*runs, *joined])
                    fields = {"model": entry["model"], "method": entry["method"]}
                    system = System(name=name, merge=entry["settings"].get("merge"), **fields)
                    run = SystemRun(dataset, system, predictions, entry["predictions"])
                    run.earlier_settings = entry["settings"]
                    joined.append(run)
        return joined

    def kept(self, runs: Sequence[SystemRun]) -> list[StoredTable]:
        """The tables that `runs` do not replace, under names that set them apart from those of `runs`."""
        groups = group_by_dataset(runs)
        models = {run.system.name: run.system.model for run in runs}
        taken = {dataset.name for dataset in groups}
        kept = []
        for table in self.tables:
            if any(table.is_named_as(d) and _is_replaced(table, group) for d, group in groups.items()):
                continue
            names: dict[str, str] = {}
            for entry in table.entries:
                system, model = entry["system"], entry["model"]
                # One name is one line of the overview, and so must stand for one model.
                name = system if models.get(system, model) == model else f"{system} (model={model})"
                names[system] = _unused(name, names.values())
            others = {other.name for other in self.tables if other is not table}
            name = _unused(_SUFFIX.sub("", table.name), taken | others) if table.name in taken else table.name
            taken.add(name)
            kept.append(table.renamed(name, names))
        return kept

    def _saved_predictions(
        self, dataset: Dataset, entry: Entry, records: Mapping[int, RowRecord]
    ) -> list[Prediction] | None:
        """The prediction behind each of the entry's rows, or `None` if one cannot be found for certain."""
        saved: dict[str, dict[object, Prediction]] = defaultdict(dict)
        for line in Journal(self._folder / entry["predictions"]):
            saved[str(line["id"])][line.get("key")] = line
        predictions = []
        for index, row in enumerate(dataset.rows):
            outcome = records[index]["systems"].get(entry["system"])
            if error := row.error or (outcome and outcome["error"]):
                predictions.append({"error": error})
                continue
            lines = [line for line in saved[str(row.id)].values() if _is_behind(outcome, row, line)]
            if len(lines) != 1:
                return None
            predictions.append(lines[0])
        return predictions


def _is_same_row(old: RowRecord, new: RowRecord) -> bool:
    """Whether both put the same question. The gold may differ, as it is used only in scoring."""
    if any(all(outcome["error"] for outcome in record["systems"].values()) for record in (old, new)):
        return True
    if old["task"] == "likelihood" and old["gold"] not in ([], new["gold"]):
        return False
    # Format 1 kept only the last turn of a conversation.
    is_last_turn = old.get("last_turn_only") and new["question"].endswith(old["question"])
    same_material = (old["context"], old["choices"]) == (new["context"], new["choices"])
    return same_material and bool(is_last_turn or old["question"] == new["question"])


def _is_behind(outcome: Mapping[str, Any] | None, row: Row, prediction: Prediction) -> bool:
    """Whether a system's outcome in `rows.jsonl` came from this prediction. Format 1 kept no keys there."""
    if outcome and outcome.get("key"):
        return bool(outcome["key"] == prediction.get("key"))
    return outcome is not None and outcome["answer"] == shown_answer(row, prediction)


def _repeats(run: SystemRun, entry: Entry, unchanged: Mapping[int, RowRecord]) -> bool:
    """Whether `run` has all the predictions that the entry had on the unchanged rows."""
    outcomes = {index: record["systems"].get(entry["system"]) for index, record in unchanged.items()}
    return run.file == entry["predictions"] and all(
        not outcome or outcome["error"] or _is_behind(outcome, run.dataset.rows[at], run.predictions[at])
        for at, outcome in outcomes.items()
    )


def _is_replaced(table: StoredTable, runs: Sequence[SystemRun]) -> bool:
    """Whether `runs` have the table's systems on all of its rows, of which fewer than half were edited."""
    unchanged = table.unchanged_rows(row_records(runs))
    ids = {str(row.id) for row in runs[0].dataset.rows}
    return (
        all(str(record["id"]) in ids for record in table.records)
        and 2 * len(unchanged) > len(table.records)
        and all(
            any(_repeats(run, entry, unchanged) and not _loses_figures(run, entry) for run in runs)
            for entry in table.entries
        )
    )


def _loses_figures(run: SystemRun, entry: Entry) -> bool:
    """Whether a system that this command did not name had a measure that it now lacks, such as the judge."""
    # Format 1's figures for short answers make way for today's.
    names = {metric.name for metric in (*run.columns, SUBSTRING, SQUAD_EXACT, SQUAD_F1)}
    return run.earlier_settings is not None and not entry["metrics"].keys() <= names


def _name_beside(settings: Mapping[str, Any], runs: Sequence[SystemRun]) -> str:
    """An earlier system's name, with the settings in which it differs from the present ones."""
    name = str(settings["name"])
    twin = next((run for run in runs if run.settings["name"] == name), None)
    # A name that the user chose says enough, unless it is taken.
    if twin or name == settings["method"]:
        present = (twin or runs[0]).settings
        keys = sorted((settings.keys() | present.keys()) - {"name", "method"})
        changed = [key for key in keys if settings.get(key) != present.get(key)]
        if changed:
            name += " (" + ", ".join(f"{key}={settings.get(key, 'default')}" for key in changed) + ")"
    return _unused(name, [run.system.name for run in runs])


def _unused(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name} (earlier {number})" for number in itertools.count(2))
    return next(free for free in itertools.chain([name, f"{name} (earlier)"], numbered) if free not in taken)
