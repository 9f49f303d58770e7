"""Reads the raters' filled sheets into wins, ties and losses, and measures how far the raters agree."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from counterpoint.datasets.columns import plain_name
from counterpoint.datasets.output import write_json
from counterpoint.datasets.records import Unreadable
from counterpoint.datasets.source import CSV_SUFFIXES, XLSX_SUFFIXES
from counterpoint.datasets.tables import read_csv, read_xlsx
from counterpoint.errors import InputError
from counterpoint.evaluation import intervals
from counterpoint.evaluation.rater_sheet import SHEET_VERSION, read_key
from counterpoint.evaluation.results import NO_DIFFERENCE

OUTCOMES = ("win", "tie", "loss")
RESAMPLES = 1000


def read_ratings(folder: Path, sheets: Sequence[Path], encoding: str = "utf-8") -> dict[str, Any]:
    """Add up one filled sheet from each rater. Write the result to `ratings.json` in `folder`, and return it.

    An item goes to the outcome that over half of its raters chose. With none, it is split, and a tie.
    """
    if len({path.resolve() for path in sheets}) < len(sheets):
        raise InputError("A sheet is given twice. Give each rater's once.")
    key = read_key(folder)
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for path in sheets:
        for code, better in _ratings(path, encoding, key):
            outcome = {"tie": "tie", key[code]["side"]: "win"}.get(better, "loss")
            votes[key[code]["pair"]][outcome] += 1
    entries = {entry["pair"]: entry for entry in key.values()}
    comparisons = defaultdict(list)
    for pair, counts in sorted(votes.items()):
        entry = entries[pair]
        comparisons[entry["dataset"], entry["system"], entry["baseline"]].append(counts)
    record = {
        "format_version": SHEET_VERSION,
        "raters": len(sheets),
        "results": [
            {"dataset": dataset, "system": system, "baseline": baseline} | _tally(items)
            for (dataset, system, baseline), items in sorted(comparisons.items())
        ],
        **_agreement([votes[pair] for pair in sorted(votes) if votes[pair].total() > 1]),
    }
    write_json(folder / "ratings.json", record)
    return record


def _ratings(path: Path, encoding: str, key: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each rated item's code, with a, b or tie."""

    def score(names: Iterable[object]) -> int:
        return {"item", "better"} <= set(map(plain_name, names))

    if not path.is_file() or path.suffix.lower() not in (*CSV_SUFFIXES, *XLSX_SUFFIXES):
        raise InputError(f"{path} is not a .xlsx or .csv file. Check the path.")
    wanted = "the columns item and better"
    if path.suffix.lower() in XLSX_SUFFIXES:
        records = read_xlsx(path, None, score, wanted)
    else:
        records = read_csv(path, encoding, score, wanted)
    seen = set()
    for record in records:
        place = f"{path}, {record.place}"
        if isinstance(record.values, Unreadable):
            raise InputError(f"{place}: {record.values.reason}")
        if list(map(plain_name, record.values)).count("better") > 1:
            raise InputError(f"{path} has two columns named better. Give each rater a sheet of their own.")
        cells = {plain_name(name): value for name, value in record.values.items()}
        if isinstance(cells["better"], Unreadable):
            raise InputError(f"{place}: better {cells['better'].reason}")
        code = str(cells["item"] or "").strip().lower()
        better = "" if cells["better"] is None else str(cells["better"]).strip().lower()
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


def _majority(counts: Counter[str]) -> str | None:
    outcome, votes = counts.most_common(1)[0]
    return outcome if votes * 2 > counts.total() else None


def _tally(items: Sequence[Counter[str]]) -> dict[str, Any]:
    majorities = [_majority(counts) for counts in items]
    outcomes = np.array([majority or "tie" for majority in majorities])
    shares = {name: (outcomes == name).astype(float) for name in OUTCOMES}
    lead = intervals.paired_proportions(shares["win"] - shares["loss"]).within(-1, 1)
    return {
        "items": len(items),
        "split": majorities.count(None),
        **{name: vars(intervals.proportion(values)) for name, values in shares.items()},
        "wins_less_losses": vars(lead) | {"verdict": (NO_DIFFERENCE, "better", "worse")[lead.sign]},
    }


def _agreement(items: Sequence[Counter[str]]) -> dict[str, Any]:
    if not items:
        return {"agreement": None, "kappa": None}
    table = np.array([[counts[name] for name in OUTCOMES] for counts in items], float)
    agreeing = _agreeing_pairs(table)
    agreement = intervals.share(agreeing)
    kappa = fleiss_kappa(table)
    if kappa is None:
        return {"agreement": vars(agreement), "kappa": None}
    if np.ptp(agreeing):
        samples = np.random.default_rng(0).choice(table, (RESAMPLES, len(table)))
        resampled = [value for value in map(fleiss_kappa, samples) if value is not None]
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
    """Return Fleiss' kappa of [items, categories] counts, or `None` if all ratings are the same."""
    chance = _chance(table)
    return None if chance == 1 else (float(_agreeing_pairs(table).mean()) - chance) / (1 - chance)
