"""Reads the report of a folder in format 1 as today's."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from counterpoint.errors import InputError
from counterpoint.evaluation.config import DataSettings, System
from counterpoint.evaluation.measures.answers import SQUAD_EXACT, SQUAD_F1, SUBSTRING
from counterpoint.evaluation.records import RowRecord
from counterpoint.evaluation.results import Entry, Results
from counterpoint.evaluation.systems import under_released_defaults

# Format 1 gave these names to the papers' measures.
_RENAMED = {"match": SUBSTRING, "exact": SQUAD_EXACT, "f1": SQUAD_F1}


def upgrade_report(results: Results, records: list[RowRecord]) -> None:
    """Changes the contents of `results.json` and `rows.jsonl` in place. No figure changes its value."""
    for entry in results["results"]:
        entry |= {"settings": _settings(entry, results["settings"]), "baseline": results["baseline"]}
        entry |= {"compared": entry["rows"], "without_context": 0}
        if entry["task"] != "lm-eval":
            for figures in (entry, *entry["groups"]):
                tables = [figures[key] for key in ("metrics", "intervals", "differences")]
                for table in (*tables, *figures["also_against"].values()):
                    _rename_measures(table)
    for record in records:
        record["last_turn_only"] = True
        if record["task"] != "lm-eval":
            for outcome in record["systems"].values():
                _rename_measures(outcome["scores"])
    results["measures"] |= {metric.name: vars(metric) for metric in _RENAMED.values()}


def _rename_measures(by_name: dict[str, Any]) -> None:
    for old, metric in _RENAMED.items():
        if old in by_name:
            by_name[metric.name] = by_name.pop(old)


def _settings(entry: Entry, stored: dict[str, Any]) -> dict[str, Any]:
    """The entry's settings, from those of the whole command. A control has those of its model's system."""
    systems = [system for system in stored["systems"] if system["model"] == entry["model"]]
    fields = next((system for system in systems if system["name"] == entry["system"]), systems[0])
    system = System(**fields | {"name": entry["system"], "method": entry["method"]})
    # A method of the user's own may not be loaded now.
    with suppress(InputError):
        system = under_released_defaults(system)
    for data in stored.get("data", []):
        if entry["dataset"] == (data["name"] or Path(data["path"]).stem):
            return DataSettings(**data).prompting() | system.summary()
    return system.summary()
