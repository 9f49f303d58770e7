"""Tells from the losses on an old and a new text whether a fine-tune forgot, and what to run instead."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from counterpoint.extraction.losses import BASE, FINE_TUNE, Losses, Remedy
from counterpoint.methods import LGCD

# A remedy must keep this share of what the fine-tune gained, and win back this share of what it lost.
LEAST_KEPT = 0.95
LEAST_RESTORED = 0.25
# A remedy that costs more to run must win back this much more than a cheaper one.
WORTH_THE_COST = 0.05
# A smaller change, in nats for each token, is too slight to act on.
SLIGHT = 0.02
# Neighbouring tokens are alike, so a margin comes from the spread between runs of about this many.
RUN = 32


@dataclass(frozen=True)
class Difference:
    """How much higher one model's loss is than another's, in nats for each token."""

    nats: float
    margin: float
    """At about 95%: two standard errors."""

    @classmethod
    def between(cls, higher: Tensor, lower: Tensor) -> Self:
        """Compare two models' losses on the same tokens."""
        differences = higher - lower
        runs = differences.tensor_split(max(len(differences) // RUN, 2))
        spread = float(torch.stack([run.mean() for run in runs]).std())
        return cls(float(differences.mean()), 2 * spread / math.sqrt(len(runs)))

    @property
    def is_clear(self) -> bool:
        """Whether the loss is higher by more than chance, and by enough to matter."""
        return self.nats > max(self.margin, SLIGHT)


@dataclass(frozen=True)
class Outcome:
    """The losses under one remedy, in nats for each token. `new` is `None` if there was no new text."""

    remedy: Remedy
    old: float
    new: float | None


@dataclass(frozen=True)
class ForgettingCheck:
    """What a fine-tune lost on a text of its base's domain, and gained on one of its own."""

    base: Outcome
    fine_tune: Outcome
    remedies: Sequence[Outcome]
    """The cheapest to run comes first."""
    lost: Difference
    """On the old text: the fine-tune's loss, less the base's."""
    gained: Difference | None
    """On the new text: the base's loss, less the fine-tune's."""

    @classmethod
    def of(cls, old: Losses, new: Losses | None) -> Self:
        """Sum up the losses on the old text, and on the new one if there is one."""
        outcomes = {
            remedy: Outcome(remedy, float(losses.mean()), float(new[remedy].mean()) if new else None)
            for remedy, losses in old.items()
        }
        base, fine_tune = outcomes.pop(BASE), outcomes.pop(FINE_TUNE)
        gained = Difference.between(new[BASE], new[FINE_TUNE]) if new else None
        lost = Difference.between(old[FINE_TUNE], old[BASE])
        return cls(base, fine_tune, list(outcomes.values()), lost, gained)

    def restored(self, outcome: Outcome) -> float | None:
        """Return the share of the loss on the old text that is won back, if there was a clear loss."""
        return (self.fine_tune.old - outcome.old) / self.lost.nats if self.lost.is_clear else None

    def kept(self, outcome: Outcome) -> float | None:
        """Return the share of the gain on the new text that is kept, if there was a clear gain."""
        if not (self.gained and self.gained.is_clear) or self.base.new is None or outcome.new is None:
            return None
        return (self.base.new - outcome.new) / self.gained.nats

    @property
    def recommended(self) -> Outcome | None:
        """The remedy that wins back most while it keeps the gain. `None` if there is none worth running."""
        return self._best(self.remedies)

    @property
    def best_lgcd(self) -> Outcome | None:
        """The same choice among LGCD's specs alone."""
        return self._best(outcome for outcome in self.remedies if isinstance(outcome.remedy, LGCD))

    def _best(self, outcomes: Iterable[Outcome]) -> Outcome | None:
        shares = {outcome: self.restored(outcome) or 0 for outcome in outcomes if self._is_fluent(outcome)}
        enough = max(max(shares.values(), default=0) - WORTH_THE_COST, LEAST_RESTORED)
        return next((outcome for outcome, share in shares.items() if share >= enough), None)

    def _is_fluent(self, outcome: Outcome) -> bool:
        if outcome.new is None or self.fine_tune.new is None:
            return False
        kept = self.kept(outcome)
        return outcome.new <= self.fine_tune.new if kept is None else kept >= LEAST_KEPT
