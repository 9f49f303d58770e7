"""Successive halving on some questions, and a check of the winner on others."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from counterpoint.evaluation.intervals import Values

PLAIN = "plain"
ROUND_QUESTIONS = 16
FIRST_CUT = 32
FINALISTS = 3

Trial = Callable[[Sequence[str], Sequence[int]], dict[str, list[float]]]
"""Scores those specs on those questions. It may leave out one, and then does so for all of them."""


@dataclass(frozen=True)
class Standing:
    """How one candidate did in the search."""

    spec: str
    questions: int
    """How many questions of the search it ran before it was dropped, or the search ended."""
    score: float
    gain: float
    """Over `plain`, on those questions. The search picks the luckiest, so the leader's gain is too high."""


def search(specs: Sequence[str], questions: Sequence[int], trial: Trial, deadline: float) -> list[Standing]:
    """Races `specs` until the questions run out or `time.monotonic()` nears `deadline`.

    Returns the best first. Whenever the questions have doubled, the worse half of the candidates goes.
    """
    scores: dict[str, list[float]] = {spec: [] for spec in specs}
    alive, cut = [spec for spec in specs if spec != PLAIN], FIRST_CUT
    for batch in _rounds(questions, deadline):
        for spec, batch_scores in trial([PLAIN, *alive], batch).items():
            scores[spec] += batch_scores
        alive.sort(key=lambda spec: (-math.fsum(scores[spec]), specs.index(spec)))
        if len(scores[PLAIN]) >= cut:
            alive, cut = alive[: max(math.ceil(len(alive) / 2), FINALISTS)], cut * 2
    standings = []
    for spec, earned in scores.items():
        if earned:
            gain = np.mean(np.subtract(earned, scores[PLAIN][: len(earned)]))
            standings.append(Standing(spec, len(earned), float(np.mean(earned)), float(gain)))
    return sorted(standings, key=lambda standing: (-standing.questions, -round(standing.score, 9)))


def confirm(spec: str, questions: Sequence[int], trial: Trial, deadline: float) -> tuple[Values, Values]:
    """The scores of `plain` and of `spec`. Only the clock ends it, so that an interval keeps its meaning."""
    plain, other = [], []
    for batch in _rounds(questions, deadline):
        scores = trial([PLAIN, spec], batch)
        plain += scores[PLAIN]
        other += scores[spec]
    return np.array(plain, float), np.array(other, float)


def _rounds(questions: Sequence[int], deadline: float) -> Iterator[Sequence[int]]:
    """The first always runs. A later one does if a round as long as the last would end in time."""
    for start in range(0, len(questions), ROUND_QUESTIONS):
        began = time.monotonic()
        yield questions[start : start + ROUND_QUESTIONS]
        if 2 * time.monotonic() - began > deadline:
            return
