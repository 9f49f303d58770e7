"""Prints what `extract --check` found: whether the fine-tune forgot, and what to run."""

import json

from counterpoint.cli.tables import show_table
from counterpoint.extraction.forgetting import (
    LEAST_KEPT,
    LEAST_RESTORED,
    Difference,
    ForgettingCheck,
    Outcome,
)
from counterpoint.extraction.losses import LinearMerge


def show_forgetting(check: ForgettingCheck, base: str) -> None:
    """Print the table of losses, and the answers that follow from it. `base` is the base's name."""
    named = [("The base", check.base), ("The fine-tune", check.fine_tune)]
    named += [(_name(outcome), outcome) for outcome in check.remedies]
    rows = [
        [
            name,
            f"{outcome.old:.3f}",
            _percent(check.restored(outcome)),
            "" if outcome.new is None else f"{outcome.new:.3f}",
            _percent(check.kept(outcome)),
        ]
        for name, outcome in named
    ]
    show_table("Loss, in nats a token", ["", "old text", "won back", "new text", "gain kept"], rows, 1)
    print("Without mix, lgcd sharpens the distribution, which by itself raises a loss.")
    forgot = "The fine-tune forgot" if check.lost.is_clear else "The fine-tune did not clearly forget"
    print(f"{forgot}: its loss on the old text is {_against_base(check.lost, 1)}.")
    if check.gained:
        gained = "It gained" if check.gained.is_clear else "It did not clearly gain"
        print(f"{gained}: its loss on the new text is {_against_base(check.gained, -1)}.")
    print(*_recommendation(check, base), sep="\n")


def _recommendation(check: ForgettingCheck, base: str) -> list[str]:
    best, lgcd = check.recommended, check.best_lgcd
    if not check.lost.is_clear:
        return ["Recommended: nothing. Run the fine-tune as it is."]
    if check.gained is None:
        return ["For a recommendation, add --check-new with a text of the kind that it was tuned on."]
    if best is None:
        return [
            f"Recommended: nothing. None of these wins back {LEAST_RESTORED:.0%} of the loss "
            f"and keeps {LEAST_KEPT:.0%} of the gain."
        ]
    if not isinstance(best.remedy, LinearMerge):
        return [f"Recommended: the method {best.remedy}"]
    merge = json.dumps({"method": "linear", "base": base, "weight": best.remedy.weight}, ensure_ascii=False)
    return [
        f"Recommended: a merge. `eval` makes it for a system that has merge: {merge}",
        f"Without merging: the method {lgcd.remedy}" if lgcd else "No setting of LGCD is worth running.",
    ]


def _name(outcome: Outcome) -> str:
    remedy = outcome.remedy
    return f"A merge with {remedy.weight:.0%} of the base" if isinstance(remedy, LinearMerge) else str(remedy)


def _against_base(difference: Difference, sign: int) -> str:
    side = "above" if sign * difference.nats >= 0 else "below"
    return f"{abs(difference.nats):.3f} {side} the base's (give or take {difference.margin:.3f})"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:z.0%}"
