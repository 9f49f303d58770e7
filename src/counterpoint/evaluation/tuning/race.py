"""Successive halving over the questions, and a test of the finalists that allows for luck among many."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from counterpoint.evaluation.intervals import Estimate, Z, paired_difference

PLAIN = "plain"
ROUND_QUESTIONS = 16
FIRST_CUT = 32
FINALISTS = 3
# If nothing beats plain, the favourite passes its test this often, and so do all the others together.
FALSE_PASSES = 0.025

Scores = Mapping[str, Sequence[float]]
"""Each spec's score on each question that it ran, in their order."""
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


def search(specs: Sequence[str], questions: Sequence[int], trial: Trial, deadline: float) -> Scores:
    """Races `specs` until the questions run out or `time.monotonic()` nears `deadline`.

    Whenever the questions have doubled, the worse half of the candidates goes. The first besides `plain`,
    the favourite, always stays. Only the clock ends the race early, so that intervals keep their meaning.
    """
    scores: dict[str, list[float]] = {spec: [] for spec in specs}
    alive, cut = [spec for spec in specs if spec != PLAIN], FIRST_CUT
    favourite = alive[0]
    for batch in _rounds(questions, deadline):
        for spec, batch_scores in trial([PLAIN, *alive], batch).items():
            scores[spec] += batch_scores
        alive.sort(key=lambda spec: (-math.fsum(scores[spec]), specs.index(spec)))
        if len(scores[PLAIN]) >= cut:
            alive, cut = alive[: max(math.ceil(len(alive) / 2), FINALISTS)], cut * 2
            alive += [] if favourite in alive else [favourite]
    return scores


def standings_of(scores: Scores) -> list[Standing]:
    """How each candidate did, the best first."""
    standings = []
    for spec, earned in scores.items():
        if earned:
            gain = np.mean(np.subtract(earned, scores[PLAIN][: len(earned)]))
            standings.append(Standing(spec, len(earned), float(np.mean(earned)), float(gain)))
    return sorted(standings, key=lambda standing: (-standing.questions, -round(standing.score, 9)))


def tested_gains(scores: Scores) -> dict[str, Estimate]:
    """Each finalist's gain over `plain`, the highest first, with an interval that luck seldom lifts above 0.

    The favourite was named before any score was seen, so it has the usual 95% interval. The others' are
    widened by Bonferroni's rule for all that were raced, since any of those might have been the luckiest.
    """
    favourite, *others = (spec for spec in scores if spec != PLAIN)
    widening = statistics.NormalDist().inv_cdf(1 - FALSE_PASSES / max(len(others), 1)) / Z
    gains = {}
    for spec in (favourite, *others):
        if len(scores[spec]) == len(scores[PLAIN]):
            gain = paired_difference(np.array(scores[spec]), np.array(scores[PLAIN]), 0, 1)
            gains[spec] = gain if spec == favourite else gain.widened(widening).within(-1, 1)
    return dict(sorted(gains.items(), key=lambda item: -round(item[1].value, 9)))


def _rounds(questions: Sequence[int], deadline: float) -> Iterator[Sequence[int]]:
    """The first always runs. A later one does if a round as long as the last would end in time."""
    for start in range(0, len(questions), ROUND_QUESTIONS):
        began = time.monotonic()
        yield questions[start : start + ROUND_QUESTIONS]
        if 2 * time.monotonic() - began > deadline:
            return
