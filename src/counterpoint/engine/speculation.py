"""Guesses the next tokens, so that one pass can check several. A wrong guess costs time and nothing else.

Each drafter learns how often its kinds of guess come true for this text, and offers only those that pay.
Nothing depends on a clock, so a run can be repeated exactly.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from counterpoint.engine.lane import Lane
from counterpoint.runners.base import Output

MAX_DRAFT = 7
# Reading a branch's cache, in units of one more row in a pass. A draft's rows share that read.
CACHE_ROWS = 0.4
# Attention and the rule at one more position.
RULE_ROWS = 0.7


def break_even(lanes: Sequence[Lane], batch_size: int) -> float:
    """The chance above which a guess saves more than its rows cost, when that many texts share a pass."""
    runner = lanes[0].runner
    rows = sum(lane.runner is runner for lane in lanes)
    return (rows + RULE_ROWS) / (runner.pass_rows / batch_size + rows * (1 + CACHE_ROWS))


class Odds:
    """How often each kind of guess came true, starting from a prior that counts as a few trials."""

    def __init__(self, priors: Sequence[float], weight: float = 16) -> None:
        self._hits = [prior * weight for prior in priors]
        self._trials = [weight] * len(priors)

    def __getitem__(self, kind: int) -> float:
        return self._hits[kind] / self._trials[kind]

    def note(self, kind: int, hit: bool) -> None:
        """Counts one guess of that kind."""
        self._hits[kind] += hit
        self._trials[kind] += 1


@dataclass
class Draft:
    """The guessed next tokens."""

    tokens: list[int] = field(default_factory=list)
    rival_rows: list[Output] = field(default_factory=list)
    """The second branch's outputs for the first positions, if drafting computed them."""


Proposal = Generator[Sequence[Lane], None, Draft]


class Drafter:
    """Guesses nothing."""

    def propose(self, limit: int, break_even: float) -> Proposal:
        """Returns at most `limit` tokens, each likelier than `break_even` to be kept. It may run a model."""
        yield from ()
        return Draft()

    def accept(self, token: int) -> None:
        """Is told each token that was chosen, in order."""


class NgramDrafter(Drafter):
    """Guesses that what last followed the text's closing tokens, in the prompt or output, follows again."""

    # By the length of the match.
    PRIORS = (0.0, 0.19, 0.42, 0.55, 0.7, 0.75, 0.85)
    LONGEST = len(PRIORS) - 1

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text: list[int] = []
        self._followers: dict[tuple[int, ...], int] = {}
        self._odds = Odds(self.PRIORS)
        for token in prompt:
            self._append(token)

    def propose(self, limit: int, break_even: float) -> Proposal:
        """Follows the longest match, token by token, while the chance that all are right still pays."""
        yield from ()
        tail, draft, chance = self._text[-self.LONGEST :], Draft(), 1.0
        while len(draft.tokens) < limit:
            length, token = self._guess(tail + draft.tokens)
            chance *= self._odds[length]
            if chance < break_even:
                break
            draft.tokens.append(token)
        return draft

    def accept(self, token: int) -> None:
        """Adds a chosen token to the text, and counts whether it would have been guessed."""
        # A guess is free to check, so the odds keep up even while nothing is drafted.
        length, guess = self._guess(self._text)
        if length:
            self._odds.note(length, guess == token)
        self._append(token)

    def _guess(self, text: list[int]) -> tuple[int, int]:
        for length in range(min(self.LONGEST, len(text)), 0, -1):
            token = self._followers.get(tuple(text[-length:]))
            if token is not None:
                return length, token
        return 0, 0

    def _append(self, token: int) -> None:
        tail = tuple(self._text[-self.LONGEST :])
        for start in range(len(tail)):
            self._followers[tail[start:]] = token
        self._text.append(token)


class RivalDrafter(Drafter):
    """Guesses the small model's best token. That model has to read every accepted token in any case."""

    # By fifths of its confidence.
    PRIORS = (0.1, 0.28, 0.35, 0.5, 0.9)
    TYPICAL_CHANCE = 0.35

    def __init__(self, rival: Lane, vocabulary_size: int, relative_cost: float) -> None:
        self._rival = rival
        self._vocabulary_size = vocabulary_size
        self._relative_cost = relative_cost
        self._odds = Odds(self.PRIORS)
        self._guesses: list[tuple[int, int]] = []

    def propose(self, limit: int, break_even: float) -> Proposal:
        """Runs the small model a token at a time, while one more guess pays for its pass."""
        draft, chance = Draft(), 1.0
        self._guesses = []
        # A further pass of the small model is wasted if an earlier guess fails.
        while len(draft.tokens) < limit and (
            chance * self.TYPICAL_CHANCE >= break_even + (1 - chance) * self._relative_cost
        ):
            yield [self._rival.ask()]
            output = self._rival.take()
            draft.rival_rows.append(output)
            probabilities = output.logits[0, : self._vocabulary_size].float().softmax(-1)
            confidence, token = probabilities.nan_to_num().max(-1)
            kind = min(int(confidence * len(self.PRIORS)), len(self.PRIORS) - 1)
            self._guesses.append((kind, int(token)))
            chance *= self._odds[kind]
            if chance < break_even:
                break
            draft.tokens.append(int(token))
            self._rival.tokens.append(int(token))
        return draft

    def accept(self, token: int) -> None:
        """Counts whether the chosen token was the one guessed."""
        if self._guesses:
            kind, guess = self._guesses.pop(0)
            self._odds.note(kind, guess == token)
