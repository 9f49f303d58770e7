"""Applies rules and draws tokens for many jobs at once, with one read from the device for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from counterpoint.methods import Method
from counterpoint.methods.apply import Verdict, apply_method, no_finite_score
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.output.transcript import ChosenToken
from counterpoint.runners.base import Output
from counterpoint.sampling.sampler import Sampler
from counterpoint.sampling.trace import ScoredPosition, record_choice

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
    """The main branch's tokens. The first row follows `seen_count` of them, and each other row one more."""
    seen_count: int
    state: Any
    """The method's state before the first row."""

    verdict: Verdict = field(init=False)
    """Shared by a group of requests. This one's rows start at `first_row`."""
    first_row: int = field(init=False)
    tokens: list[int] = field(default_factory=list, init=False)
    gates: list[bool | None] = field(default_factory=list, init=False)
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
        logits = self.outputs[0].logits[row]
        scored = ScoredPosition(
            self.verdict, self.first_row + row, logits, self.seen_at(row), self.position + row
        )
        return record_choice(self.tokens[row], self.gates[row], scored, self.sampler, texts)

    def state_after(self, row: int) -> Any:
        """The method's state once a row's token is written."""
        return self.verdict.state(self.first_row + row)


def sample_all(requests: Sequence[SampleRequest]) -> None:
    """Fills in every request's tokens and gates, or its error."""
    results = []
    for group in _groups(requests):
        results += _sample_or_split(group)
    if not results:
        return
    values = iter(torch.cat([rows for _, rows in results]).tolist())
    for group, _ in results:
        for request in group:
            rows = list(islice(values, request.rows))
            has_gate = request.verdict.ruling.gate is not None
            request.gates = [bool(gate) if has_gate else None for _, gate in rows]
            request.tokens = [token for token, _ in rows]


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


def _sample_or_split(group: list[SampleRequest]) -> list[tuple[list[SampleRequest], Tensor]]:
    """A rule that raises fails only the texts on which it does."""
    try:
        return [(group, _sample(group))]
    except Exception as error:
        if len(group) == 1:
            group[0].error = error
            return []
    return [result for request in group for result in _sample_or_split([request])]


def _sample(group: list[SampleRequest]) -> Tensor:
    """[rows, 2]: each row's token, and whether its gate was open."""
    verdict = apply_rule(group)
    best, tokens = verdict.scores.max(-1)
    start = 0
    for request in group:
        request.verdict, request.first_row = verdict, start
        sampler = request.sampler
        if sampler.penalises or sampler.samples:
            for row in range(request.rows):
                logits = request.outputs[0].logits[row]
                scores = sampler.penalise(verdict.scores[start + row], logits, request.seen_at(row))
                best[start + row] = scores.max()
                tokens[start + row] = sampler.draw(scores, request.position + row)
        start += request.rows
    tokens = torch.where(best.isfinite(), tokens, _NO_TOKEN)
    gate = verdict.ruling.gate
    return torch.stack([tokens, tokens if gate is None else gate.long()], dim=1)
