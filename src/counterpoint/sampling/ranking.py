"""Has a lookahead method, such as contrastive search, rank the candidates of many texts at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from counterpoint.methods.base import Lookahead
from counterpoint.transfers import Readout, upload

# The most numbers, padding included, in the histories of texts that share a call. That is 268 MB.
GROUP_NUMBERS = 2**26


@dataclass(eq=False)
class RankRequest:
    """Asks which of one text's candidates the method prefers. `rank_all` answers it."""

    method: Lookahead
    logprobs: Sequence[float]
    candidates: Sequence[Tensor]
    """Each one's last hidden state, as [1, hidden size]."""
    history: Sequence[Tensor]
    """The last hidden states of the text so far, in parts. `rank_all` leaves them joined in one."""

    error: Exception | None = field(default=None, init=False)
    place: tuple[Readout, int] | None = field(default=None, init=False)
    """The winners that it shares with other requests, and its index among them."""

    @property
    def answered(self) -> bool:
        """Whether it has its winner, or an error."""
        return self.error is not None or (self.place is not None and self.place[0].answered)

    @property
    def positions(self) -> int:
        """How long its history is."""
        return sum(map(len, self.history))

    def winner(self) -> int:
        """Returns the index of the best candidate. Raises if the ranking failed."""
        if self.error:
            raise self.error
        assert self.place is not None
        winners, index = self.place
        return int(winners.values["winner"][index])


def rank_all(requests: Sequence[RankRequest]) -> list[Readout]:
    """Ranks every request's candidates, and returns what must be read to learn the winners."""
    readouts = []
    for group in _groups(requests):
        try:
            readouts.append(_rank(group))
        except Exception as error:
            for request in group:
                request.error = error
    return readouts


def _groups(requests: Sequence[RankRequest]) -> Iterator[list[RankRequest]]:
    """Puts together the requests that one call of a method can serve, longest first."""
    waiting = sorted(requests, key=lambda request: -request.positions)
    while waiting:
        first = waiting[0]
        kind = first.method, len(first.candidates)
        most = max(GROUP_NUMBERS // (first.positions * first.candidates[0].numel()), 1)
        group = [request for request in waiting if (request.method, len(request.candidates)) == kind][:most]
        yield group
        waiting = [request for request in waiting if request not in group]


def _rank(group: Sequence[RankRequest]) -> Readout:
    lengths = np.array([request.positions for request in group])
    states = torch.cat([part for request in group for part in request.history])  # [all positions, hidden]
    # A shorter history repeats its last position.
    rows = (lengths.cumsum() - lengths)[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    candidates = torch.cat([state for request in group for state in request.candidates])
    scores = group[0].method.rank(
        upload([request.logprobs for request in group], states.device).exp(),
        candidates.float().unflatten(0, (len(group), -1)),
        states[upload(rows, states.device)].float(),
    )
    winners = Readout({"winner": scores.argmax(-1)})
    # Copies, made in one call. With a view, a preempted text would keep the whole group's states alive.
    histories = torch._foreach_mul(states.split(lengths.tolist()), 1)
    for index, (request, history) in enumerate(zip(group, histories, strict=True)):
        request.place, request.history = (winners, index), [history]
    return winners
