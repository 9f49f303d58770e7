"""Turns word overlap and the contrast into the probability that a claim is supported.

The weights are a logistic regression, which `benchmarks/checking.py` fits. docs/results.md has the method.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from counterpoint.checking.overlap import Overlap
from counterpoint.checking.reading import TokenScores
from counterpoint.completion import CitedSpan

# A word that the documents lack, but make this much likelier in nats, is probably a synonym of theirs.
PARAPHRASE_GAIN = 0.5

# Added to each token's surprisal, so that a sentence with no surprise is pooled evenly.
LEAST_SURPRISAL = 0.05

BIAS = 5.83
WEIGHTS = {
    "missing_pair_share": -0.6,
    "new_number": -2.38,
    "new_name": -0.52,
    "against_field": -3.42,
    "unexplained_words": -0.53,
    "entropy_ratio": -2.74,
}
# Labelled answers hold too few of these faults to learn them from, so each has a limit on its support.
MOST_IF_ALTERED = 0.2
MOST_IF_UNRELATED = 0.2
MOST_WITH_NEW_NUMBER = 0.45
MOST_AGAINST_FIELD = 0.45


@dataclass(frozen=True)
class ReadSentence:
    """A sentence of an answer, with all that is known of it before a probe or a verifier has a say."""

    start: int
    end: int
    is_claim: bool
    sources: tuple[CitedSpan, ...] = ()
    overlap: Overlap | None = None
    signals: dict[str, float] | None = None
    """By the names in `WEIGHTS`. With no documents there are none."""
    hidden: Tensor | None = None
    """Two means of its tokens' `TokenScores.hidden`: an even one, and one that stresses doubtful tokens."""

    @property
    def log_odds(self) -> float:
        """The log-odds that it is supported, by its signals alone."""
        assert self.signals is not None
        return BIAS + math.fsum(WEIGHTS[name] * value for name, value in self.signals.items())

    def support(self, log_odds: float) -> float:
        """The probability for these log-odds, within the limit for any plain fault that the sentence has."""
        assert self.overlap is not None
        limits = [1 / (1 + math.exp(-max(log_odds, -50)))]
        if self.overlap.alters_source:
            limits.append(MOST_IF_ALTERED)
        if self.overlap.is_unrelated:
            limits.append(MOST_IF_UNRELATED)
        if self.overlap.has_new_number:
            limits.append(MOST_WITH_NEW_NUMBER)
        if self.overlap.against_field:
            limits.append(MOST_AGAINST_FIELD)
        return min(limits)


def with_signals(sentence: ReadSentence, scores: TokenScores) -> ReadSentence:
    """Return the sentence with its `signals` and its `hidden` states, if it has an `overlap`."""
    overlap = sentence.overlap
    if overlap is None:
        return sentence
    missing = [scores.within(word.start, word.end) for word in overlap.missing]
    gains = [float(scores.gain[word].sum()) for word in missing]
    tokens = scores.within(sentence.start, sentence.end)
    entropy, bare_entropy = float(scores.entropy[tokens].sum()), float(scores.bare_entropy[tokens].sum())
    signals = {
        "missing_pair_share": overlap.missing_pair_share,
        "new_number": overlap.has_new_number,
        "new_name": overlap.has_new_name,
        "against_field": overlap.against_field,
        "unexplained_words": math.log1p(sum(gain < PARAPHRASE_GAIN for gain in gains)),
        # Documents that hold a sentence make the model surer of it. A ratio means the same on any model.
        "entropy_ratio": min((entropy + 1e-3) / (bare_entropy + 1e-3), 1.5),
    }
    return replace(sentence, signals=signals, hidden=_pooled(scores, tokens, missing))


def _pooled(scores: TokenScores, tokens: Tensor, missing: Sequence[Tensor]) -> Tensor:
    """A sentence is often false in a few words, which an even mean drowns. So a second mean stresses them."""

    def shares(weights: Tensor) -> Tensor:
        return weights[tokens] / weights[tokens].sum()

    even = shares(torch.ones_like(scores.gain))
    is_missing = tokens & reduce(torch.logical_or, missing, torch.zeros_like(tokens))
    lacking = shares(is_missing.float()) if is_missing.any() else even
    doubtful = (shares(scores.surprisal + LEAST_SURPRISAL) + lacking) / 2
    return (torch.stack([even, doubtful]) @ scores.hidden[tokens]).flatten()
