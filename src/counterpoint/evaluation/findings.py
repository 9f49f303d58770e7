"""The sentences that open a report: what limits its figures, and how each system did."""

from counterpoint.evaluation.results import NO_DIFFERENCE, NO_VERDICT, Results
from counterpoint.evaluation.tables import by_dataset, number, span


def notices(results: Results) -> list[str]:
    """What a reader must know before the figures. Answers that were cut off come first."""
    sentences = []
    for entry in sorted(results["results"], key=lambda entry: entry["earlier"]):
        # An open-ended text is meant to run until its limit.
        if entry["cut_off"] and entry["task"] != "open":
            sentences.append(
                f"{entry['dataset']}: {entry['cut_off']} of {entry['rows']} answers of {entry['system']} "
                "were cut off, which can lower its figures. Raise --max-tokens."
            )
    if results["released_defaults"]:
        sentences.append(
            "An earlier release began this folder, so its defaults still hold here: shorter chat answers, no "
            "plausibility mask when sampling, and cd's former settings. A new --output has today's."
        )
    for name, entries in by_dataset(results).items():
        rows, compared = entries[0]["rows"], entries[0]["compared"]
        if compared < rows:
            sentences.append(
                f"{name}: the figures cover the {compared} of {rows} rows that no system failed."
            )
        if blank := max(entry["without_context"] for entry in entries):
            sentences.append(
                f"{name}: {blank} of {rows} rows have no context, and ran with no context method."
            )
    return sentences


def findings(results: Results) -> list[str]:
    """One sentence for each system on each data set, against the baseline."""
    sentences = []
    for entry in results["results"]:
        changes = {name: change for name, change in entry["differences"].items() if name in entry["metrics"]}
        clear = []
        for name, change in changes.items():
            measure = results["measures"][name]
            if change["verdict"] == NO_VERDICT:
                clear.append(f"{NO_VERDICT} on {measure['label']}, as the scores are not likelihoods")
            elif change["verdict"] != NO_DIFFERENCE:
                size = f"{number(change['value'], measure, '+')}, 95% interval {span(change, measure, '+')}"
                clear.append(f"{change['verdict']} on {measure['label']} ({size})")
        if changes:
            outcome = "; ".join(clear) or NO_DIFFERENCE
            sentences.append(f"{entry['dataset']}: {entry['system']} against {entry['baseline']}: {outcome}.")
    return sentences
