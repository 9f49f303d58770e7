"""Successive halving on some questions, and a check of the winner on others."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from counterpoint.evaluation.intervals import Estimate, Values, bounded_mean, is_binary, paired_proportions

PLAIN = "plain"
ROUND_QUESTIONS = 16
FIRST_CUT = 32
FINALISTS = 3

Trial = Callable[[Sequence[str], Sequence[int]], dict[str, list[float]]]
"""Scores those specs on those questions. It may leave out one, and then does so for all of them."""


@dataclass(frozen=True)
class Standing:
    spec: str
    questions: int
    """How many questions of the search it ran before it was dropped, or the search ended."""
    score: float
    gain: float
    """Over `plain`, on those questions. The search picks the luckiest, so the leader's gain is too high."""


def search(specs: Sequence[str], questions: Sequence[int], trial: Trial, deadline: float) -> list[Standing]:
    """Returns the best first. Whenever the questions have doubled, the worse half of the candidates goes."""
    scores: dict[str, list[float]] = {spec: [] for spec in specs}
    alive, cut = [spec for spec in specs if spec != PLAIN], FIRST_CUT
    for batch in _rounds(questions, deadline):
        for spec, own in trial([PLAIN, *alive], batch).items():
            scores[spec] += own
        alive.sort(key=lambda spec: (-math.fsum(scores[spec]), specs.index(spec)))
        if len(scores[PLAIN]) >= cut:
            alive, cut = alive[: max(math.ceil(len(alive) / 2), FINALISTS)], cut * 2
    standings = [
        Standing(
            spec, len(own), float(np.mean(own)), float(np.mean(np.subtract(own, scores[PLAIN][: len(own)])))
        )
        for spec, own in scores.items()
        if own
    ]
    return sorted(standings, key=lambda own: (-own.questions, -round(own.score, 9)))


def confirm(spec: str, questions: Sequence[int], trial: Trial, deadline: float) -> tuple[Values, Values]:
    """The scores of `plain` and of `spec`. Only the clock ends it, so that an interval keeps its meaning."""
    found = [trial([PLAIN, spec], batch) for batch in _rounds(questions, deadline)]
    plain, other = (
        np.array([score for part in found for score in part[own]], float) for own in (PLAIN, spec)
    )
    return plain, other


def paired_gain(plain: Values, other: Values) -> Estimate:
    binary = is_binary(plain) and is_binary(other)
    return paired_proportions(other - plain) if binary else bounded_mean(other - plain, -1, 1)


def _rounds(questions: Sequence[int], deadline: float) -> Iterator[Sequence[int]]:
    """The first always runs. A later one does if a round as long as the last would end in time."""
    for start in range(0, len(questions), ROUND_QUESTIONS):
        began = time.monotonic()
        yield questions[start : start + ROUND_QUESTIONS]
        if 2 * time.monotonic() - began > deadline:
            return
