"""Applies rules and draws tokens for many jobs at once, with one read from the device for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from counterpoint.methods import Method
from counterpoint.methods.apply import Verdict, apply_method, no_finite_score
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.output.transcript import ChosenToken
from counterpoint.runners.base import Output
from counterpoint.sampling.readout import Readout, read_all
from counterpoint.sampling.sampler import Position, Sampler, draw, penalise
from counterpoint.sampling.trace import Choices

_NO_TOKEN = -1
# On a CPU, a rule is quickest while its rows stay in the processor's cache.
CPU_GROUP_ROWS = 8
ACCELERATOR_GROUP_ROWS = 128


@dataclass(eq=False)
class SampleRequest:
    """Asks for a token at each of some consecutive positions of one text. `sample_all` answers it."""

    method: Method
    sampler: Sampler
    vocabulary_size: int
    outputs: Sequence[Output]
    """One for each branch, with a row for each position."""
    position: int
    """The first row's place in the answer."""
    seen: Sequence[int]
    """The main branch's tokens, with any draft. The first row follows `seen_count` of them."""
    seen_count: int
    state: Any
    """The method's state before the first row."""

    verdict: Verdict = field(init=False)
    """Shared by a group of requests, as are `choices`. This one's rows start at `first_row`."""
    choices: Choices = field(init=False)
    first_row: int = field(init=False)
    tokens: list[int] = field(default_factory=list, init=False)
    error: Exception | None = field(default=None, init=False)

    @property
    def answered(self) -> bool:
        """Whether it has its tokens, or an error."""
        return self.error is not None or len(self.tokens) == self.rows

    @property
    def rows(self) -> int:
        """How many positions it covers."""
        return len(self.outputs[0].logits)

    def seen_at(self, row: int) -> Sequence[int]:
        """The tokens before a row, if the sampler looks at them."""
        return self.seen[: self.seen_count + row] if self.sampler.reads_text else ()

    def chosen_at(self, row: int, texts: TokenTexts) -> ChosenToken:
        """A row's token, with its trace and log-probabilities. Raises if none could be drawn."""
        if self.error:
            raise self.error
        if self.tokens[row] == _NO_TOKEN:
            raise no_finite_score(self.method)
        return self.choices.chosen(self.first_row + row, texts)

    def rows_reached(self, tokens: Sequence[int]) -> range:
        """The rows up to the first at which these tokens part from the draft."""
        draft = self.seen[self.seen_count : self.seen_count + self.rows - 1]
        return range(1 + next((row for row, token in enumerate(draft) if token != tokens[row]), len(draft)))

    def state_after(self, row: int) -> Any:
        """The method's state once a row's token is written."""
        return self.verdict.state(self.first_row + row)


def sample_all(requests: Sequence[SampleRequest | Readout]) -> None:
    """Fills in every request's tokens, or its error. Any other readouts share the read."""
    readouts = [request for request in requests if isinstance(request, Readout)]
    sampled = [request for request in requests if isinstance(request, SampleRequest)]
    for group in _groups(sampled):
        readouts += _sample_or_split(group)
    read_all(readouts)
    for request in sampled:
        if request.error is None:
            request.tokens = [request.choices.token(request.first_row + row) for row in range(request.rows)]


def apply_rule(group: Sequence[SampleRequest]) -> Verdict:
    """Applies one method to the rows of several requests, in one call."""
    banned, states, previous = [], [], []
    for request in group:
        for row in range(request.rows):
            banned.append(request.sampler.banned(request.position + row, request.seen_at(row)))
            states.append(request.state)
            previous.append(request.seen[request.seen_count + row - 1])
    by_branch = zip(*(request.outputs for request in group), strict=True)
    outputs = [Output.joined(parts) for parts in by_branch]
    return apply_method(
        group[0].method,
        [output.logits for output in outputs],
        vocabulary_size=group[0].vocabulary_size,
        banned=banned,
        eos=group[0].sampler.eos,
        exits=outputs[0].exits,
        states=states,
        previous=previous,
    )


def _groups(requests: Sequence[SampleRequest]) -> list[list[SampleRequest]]:
    """Puts together the requests that one call of a rule can serve."""
    groups: list[list[SampleRequest]] = []
    for request in requests:
        most = CPU_GROUP_ROWS if request.outputs[0].logits.is_cpu else ACCELERATOR_GROUP_ROWS
        kind, room = _kind(request), most - request.rows
        for group in groups:
            if _kind(group[0]) == kind and sum(member.rows for member in group) <= room:
                group.append(request)
                break
        else:
            groups.append([request])
    return groups


def _kind(request: SampleRequest) -> tuple[object, ...]:
    return request.method, request.sampler.eos, [output.logits.shape[1] for output in request.outputs]


def _sample_or_split(group: list[SampleRequest]) -> list[Choices]:
    """A rule that raises fails only the texts on which it does."""
    try:
        return [_sample(group)]
    except Exception as error:
        if len(group) == 1:
            group[0].error = error
            return []
    return [choices for request in group for choices in _sample_or_split([request])]


def _sample(group: list[SampleRequest]) -> Choices:
    verdict = apply_rule(group)
    positions: list[Position] = []
    for request in group:
        request.verdict, request.first_row = verdict, len(positions)
        for row in range(request.rows):
            place, seen = request.position + row, request.seen_at(row)
            positions.append(Position(request.sampler, place, seen, len(positions), request.outputs[0], row))
    scores = penalise(verdict.scores, positions)
    best, tokens = scores.max(-1)
    if any(request.sampler.samples for request in group):
        tokens = draw(scores, positions)
    tokens = torch.where(best.isfinite(), tokens, _NO_TOKEN)

    reached = None
    if tokens.is_cpu and any(request.rows > 1 and request.sampler.records for request in group):
        # Here a look at the tokens is free, and saves the records of a draft's rejected part.
        drawn = tokens.tolist()
        reached = [
            request.first_row + row
            for request in group
            for row in request.rows_reached(drawn[request.first_row :])
        ]
    choices = Choices(verdict, positions, tokens, reached)
    for request in group:
        request.choices = choices
    return choices
