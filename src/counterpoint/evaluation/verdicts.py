"""The verdict that opens an evaluation: whether to use each system, by its gain, its harm and its cost."""

import math
import statistics
from dataclasses import dataclass

from counterpoint.evaluation.intervals import Z
from counterpoint.evaluation.results import NO_DIFFERENCE, NO_VERDICT, Entry, Results
from counterpoint.evaluation.tables import by_dataset, number, span

# The rows that are asked for would show a true gain of the size seen in four evaluations of five.
POWER = 0.8
MOST_ROWS_ASKED = 100_000
CREDIT = {
    "better": "so the base helps",
    "worse": "so the base does harm",
    NO_DIFFERENCE: "so the base is not shown to help",
}


@dataclass(frozen=True)
class Verdict:
    """One system against the baseline, on one data set."""

    headline: str
    reasons: list[str]
    """Sentences on the chosen measure, any control, the worst harm, time, cut-offs, and rows still needed."""

    def __str__(self) -> str:
        return " ".join([self.headline, *self.reasons])


def verdicts(results: Results) -> list[Verdict]:
    """Return a verdict on each system that was compared with a baseline, for each data set."""
    found = []
    for entries in by_dataset(results).values():
        baselines = {entry["system"]: entry for entry in entries}
        for entry in entries:
            graded = [
                name
                for name, change in entry["differences"].items()
                if name in entry["metrics"] and change["verdict"] != NO_VERDICT
            ]
            if graded and entry["baseline"] in baselines:
                found.append(_verdict(entry, baselines[entry["baseline"]], graded, results))
    return found


def _verdict(entry: Entry, baseline: Entry, graded: list[str], results: Results) -> Verdict:
    measures, changes = results["measures"], entry["differences"]
    chosen = results["decide_by"] if results.get("decide_by") in graded else graded[0]

    def shown(name: str, differences: Entry = changes) -> str:
        measure, change = measures[name], differences[name]
        size = number(change["value"], measure, "+") + (" points" if measure["fraction"] else "")
        return f"{measure['label']}, {size} (95% interval {span(change, measure, '+')})"

    def harm(name: str) -> tuple[bool, float]:
        """Clear harms come first. A figure that is no fraction counts as a share of the baseline's."""
        scale = 1 if measures[name]["fraction"] else abs(baseline["metrics"][name]) or 1
        return changes[name]["verdict"] == "worse", -measures[name]["better"] * changes[name]["value"] / scale

    outcome = changes[chosen]["verdict"]
    worst = max((name for name in graded if name != chosen), key=harm, default=None)
    is_harmful = worst is not None and harm(worst)[0]
    reasons = [f"Judged by {shown(chosen)}."]
    controlled = entry.get("against_control", {})
    if credit := CREDIT.get(controlled.get(chosen, {}).get("verdict")):
        reasons.append(f"Against its control, which has no base: {shown(chosen, controlled)}, {credit}.")
    if worst is None:
        reasons.append("No other measure was taken.")
    elif harm(worst)[1] <= 0:
        reasons.append("No other measure got worse.")
    else:
        reasons.append(f"The worst harm is to {shown(worst)}{'' if is_harmful else ', which may be chance'}.")
    reasons.append(_time(entry, baseline))
    if entry["task"] != "open" and (cut_off := entry["cut_off"] + baseline["cut_off"]):
        reasons.append(
            f"{cut_off} of their {2 * entry['rows']} answers were cut off, which can lower a figure."
        )

    system, other = entry["system"], entry["baseline"]
    if outcome == NO_DIFFERENCE:
        headline = f"{system} and {other} are too close to tell"
        reasons.append(_rows_to_settle(changes[chosen]))
    else:
        cost = ", but at a cost" if outcome == "better" and is_harmful else ""
        headline = f"{system} is {outcome} than {other}{cost}"
    return Verdict(f"{entry['dataset']}: {headline}.", reasons)


def _time(entry: Entry, baseline: Entry) -> str:
    ours, theirs = entry.get("seconds_per_row"), baseline.get("seconds_per_row")
    if not (ours and theirs):
        return "It was not timed."
    return f"A row takes {ours / theirs:.1f} times as long."


def _rows_to_settle(change: Entry) -> str:
    """An interval narrows with the square root of the rows."""
    if change["low"] is None:
        return "The rows are too few or too alike to say how many more would settle it."
    error = (change["high"] - change["low"]) / (2 * Z)
    wanted_error = abs(change["value"]) / (Z + statistics.NormalDist().inv_cdf(POWER))
    if error**2 * change["rows"] >= wanted_error**2 * MOST_ROWS_ASKED:
        return "The difference seen is too small for any likely number of rows to settle."
    more = max(change["rows"] * ((error / wanted_error) ** 2 - 1), 10)
    rounded = int(round(more, 1 - int(math.log10(more))))
    return f"About {rounded:,} more rows would settle a difference of this size."
