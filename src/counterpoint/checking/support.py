"""Turns word overlap and the contrast into the probability that a claim is supported.

The weights are a logistic regression, which `benchmarks/checking.py` fits. docs/results.md has the method.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from counterpoint.checking.overlap import Overlap
from counterpoint.checking.reading import TokenScores
from counterpoint.completion import CitedSpan

# A word that the documents lack, but make this much likelier in nats, is probably a synonym of theirs.
PARAPHRASE_GAIN = 0.5

BIAS = 6.51
WEIGHTS = {
    "missing_pair_share": -1.82,
    "new_number": -2.27,
    "new_name": -0.81,
    "negation": -0.41,
    "unexplained_words": -0.30,
    "entropy_ratio": -3.09,
}
# Labelled answers hold too few of these faults to learn them from, so each has a limit on its support.
MOST_IF_ALTERED = 0.2
MOST_IF_UNRELATED = 0.2
MOST_WITH_NEW_NUMBER = 0.45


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
    """The mean of its tokens' `TokenScores.hidden`."""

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
        if self.overlap.missing_share == 1:
            limits.append(MOST_IF_UNRELATED)
        if self.overlap.has_new_number:
            limits.append(MOST_WITH_NEW_NUMBER)
        return min(limits)


def with_signals(sentence: ReadSentence, scores: TokenScores) -> ReadSentence:
    """Return the sentence with its `signals` and its `hidden` states, if it has an `overlap`."""
    overlap = sentence.overlap
    if overlap is None:
        return sentence
    gains = [float(scores.gain[scores.within(word.start, word.end)].sum()) for word in overlap.missing]
    tokens = scores.within(sentence.start, sentence.end)
    entropy, bare_entropy = float(scores.entropy[tokens].sum()), float(scores.bare_entropy[tokens].sum())
    signals = {
        "missing_pair_share": overlap.missing_pair_share,
        "new_number": overlap.has_new_number,
        "new_name": overlap.has_new_name,
        "negation": overlap.has_negation,
        "unexplained_words": math.log1p(sum(gain < PARAPHRASE_GAIN for gain in gains)),
        # Documents that hold a sentence make the model surer of it. A ratio means the same on any model.
        "entropy_ratio": min((entropy + 1e-3) / (bare_entropy + 1e-3), 1.5),
    }
    return replace(sentence, signals=signals, hidden=scores.hidden[tokens].sum(0) / max(int(tokens.sum()), 1))
