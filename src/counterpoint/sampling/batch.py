"""Applies rules and draws tokens for many jobs at once, in two reads from the device at most."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch

from counterpoint.methods import Method, Step
from counterpoint.methods.apply import Verdict, judge, no_finite_score, open_step, step_rows
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.output.transcript import ChosenToken
from counterpoint.runners.base import Output
from counterpoint.sampling.ranking import RankRequest, rank_all
from counterpoint.sampling.sampler import Position, Sampler, draw, penalise
from counterpoint.sampling.trace import Choices
from counterpoint.transfers import Readout, read_all

_NO_TOKEN = -1
# On a CPU, a rule is quickest while its rows stay in the processor's cache.
CPU_GROUP_ROWS = 8
# On an accelerator, each group costs a rule's operations again, so only memory limits it. This is 128 rows
# of the largest vocabularies, or 136 MB for each tensor in float32.
ACCELERATOR_GROUP_SCORES = 128 * 265_000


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
    alternatives: int = 0
    """If set, its one row gets that many of the best tokens, and none is drawn."""

    error: Exception | None = field(default=None, init=False)
    places: list[tuple[Choices, int]] = field(default_factory=list, init=False)
    """For each row, the choices that it shares with other requests, and its index among them."""
    work: Iterator[list[Readout]] | None = field(default=None, init=False)
    """Its group's sampling, which yields what must be read before it can go on."""

    @property
    def answered(self) -> bool:
        """Whether it has its tokens, or an error."""
        return self.error is not None or (len(self.places) == self.rows and self.places[-1][0].answered)

    @property
    def rows(self) -> int:
        """How many positions it covers."""
        return self.outputs[0].rows

    def seen_at(self, row: int) -> Sequence[int]:
        """The tokens before a row, if the sampler looks at them."""
        return self.seen[: self.seen_count + row] if self.sampler.reads_text else ()

    def chosen_at(self, row: int, texts: TokenTexts, alternative: int = 0) -> ChosenToken:
        """A row's token, with its trace and log-probabilities. Raises if none could be drawn."""
        choices, index = self._place(row)
        return choices.chosen(index, texts, alternative)

    def best(self) -> dict[int, float]:
        """The alternatives that may be written, with their scores, best first. Raises if there is none."""
        choices, index = self._place(0)
        pairs = zip(choices.values["token"][index], choices.values["score"][index], strict=True)
        return {token: score for token, score in pairs if score > -math.inf}

    def follows_draft(self, row: int, token: int) -> bool:
        """Whether a further row follows this token."""
        return row + 1 < self.rows and self.seen[self.seen_count + row] == token

    def state_after(self, row: int) -> Any:
        """The method's state once a row's token is written."""
        choices, index = self.places[row]
        return choices.verdict.state(index)

    def _place(self, row: int) -> tuple[Choices, int]:
        if self.error:
            raise self.error
        choices, index = self.places[row]
        if choices.token(index) == _NO_TOKEN:
            raise no_finite_score(self.method)
        return choices, index


DeviceRequest = SampleRequest | RankRequest | Readout
"""What takes a read from the device: tokens to be sampled, candidates to be ranked, or any tensors."""
Row = tuple[SampleRequest, int]


def sample_all(requests: Sequence[SampleRequest]) -> None:
    """Gives every request its tokens, or its error."""
    while waiting := [request for request in requests if not request.answered]:
        read_once(waiting)


def read_once(requests: Sequence[DeviceRequest]) -> bool:
    """Takes every request as far as one read from the device allows. Returns whether there was a read.

    A method that observes needs a second call. Any other request is answered by the first.
    """
    requests = [request for request in requests if not request.answered]
    sampled = [request for request in requests if isinstance(request, SampleRequest)]
    for group in _groups([request for request in sampled if request.work is None]):
        work = _sample_or_split(group)
        for request in group:
            request.work = work
    readouts = [request for request in requests if isinstance(request, Readout)]
    readouts += rank_all([request for request in requests if isinstance(request, RankRequest)])
    works = dict.fromkeys(request.work for request in sampled if request.work)
    wanted = {work: next(work, None) for work in works}
    read = read_all([*readouts, *(readout for some in wanted.values() for readout in some or ())])
    for request in sampled:
        if request.answered:
            request.work = None  # it refers back to the request, which would keep the logits alive
        elif request.work and wanted[request.work] is None:
            request.work, request.places = None, []  # Ctrl-C has ended it halfway
    return read


def apply_rule(request: SampleRequest) -> Verdict:
    """Applies the method to a request of one row, and draws nothing."""
    return judge(request.method, _open([(request, 0)], request.outputs), [request.state])


def accelerator_group_rows(head_size: int) -> int:
    """Returns how many positions one call of a rule serves on an accelerator, with logits this wide."""
    return ACCELERATOR_GROUP_SCORES // head_size


def _groups(requests: Sequence[SampleRequest]) -> list[list[SampleRequest]]:
    """Puts together the requests that one call of a rule can serve."""
    groups: list[list[SampleRequest]] = []
    for request in requests:
        logits = request.outputs[0].logits
        most = CPU_GROUP_ROWS if logits.is_cpu else accelerator_group_rows(logits.shape[1])
        kind, room = _kind(request), most - request.rows
        for group in groups:
            if _kind(group[0]) == kind and sum(member.rows for member in group) <= room:
                group.append(request)
                break
        else:
            groups.append([request])
    return groups


def _kind(request: SampleRequest) -> tuple[object, ...]:
    widths = [output.logits.shape[1] for output in request.outputs]
    return request.method, request.sampler.eos, request.state is None, request.alternatives, widths


def _sample_or_split(group: list[SampleRequest]) -> Iterator[list[Readout]]:
    """A rule that raises fails only the texts on which it does."""
    try:
        yield from _sample(group)
        return
    except Exception as error:
        if len(group) == 1:
            group[0].error = error
            return
    for request in group:
        request.places = []
    for alone in zip_longest(*(_sample_or_split([request]) for request in group), fillvalue=()):
        yield [readout for readouts in alone for readout in readouts]


def _sample(group: list[SampleRequest]) -> Iterator[list[Readout]]:
    """Yields what the method observes, if anything, and then the choices."""
    turns = [[(request, row) for request in group for row in range(request.rows)]]
    parts = [request.outputs for request in group]
    if group[0].state is not None:
        # A rule with state must see each text's positions in turn. The draft stands in for the tokens.
        most = max(request.rows for request in group)
        turns = [[(request, row) for request in group if row < request.rows] for row in range(most)]
        parts = [
            [output.part(row, row + 1) for output in request.outputs]
            for turn in turns
            for request, row in turn
        ]
    outputs = [Output.joined(branch) for branch in zip(*parts, strict=True)]
    step = _open([row for turn in turns for row in turn], outputs)
    if step.observed:
        yield [step.observed]
    choices: list[Readout] = []
    start = 0
    for number, turn in enumerate(turns):
        states = [request.state_after(row - 1) if number else request.state for request, row in turn]
        verdict = judge(group[0].method, step_rows(step, slice(start, start + len(turn))), states)
        choices.append(_choose(verdict, turn))
        start += len(turn)
    yield choices


def _open(rows: Sequence[Row], outputs: Sequence[Output]) -> Step:
    """`outputs` has each branch's logits for all the rows."""
    first = rows[0][0]
    return open_step(
        first.method,
        [output.logits for output in outputs],
        vocabulary_size=first.vocabulary_size,
        banned=[
            request.sampler.banned(request.position + row, request.seen_at(row)) for request, row in rows
        ],
        eos=first.sampler.eos,
        exits=outputs[0].exits,
        previous=[request.seen[request.seen_count + row - 1] for request, row in rows],
    )


def _choose(verdict: Verdict, rows: Sequence[Row]) -> Choices:
    positions = [
        Position(
            request.sampler, request.position + row, request.seen_at(row), index, request.outputs[0], row
        )
        for index, (request, row) in enumerate(rows)
    ]
    scores = penalise(verdict.scores, positions)
    alternatives = min(rows[0][0].alternatives, scores.shape[1])
    # Each is [rows, alternatives].
    best, tokens = scores.topk(alternatives) if alternatives else scores.max(-1, keepdim=True)
    if not alternatives and any(request.sampler.samples for request, _ in rows):
        tokens = draw(scores, positions)[:, None]
    tokens = torch.where(best.isfinite(), tokens, _NO_TOKEN)

    reached = None
    if tokens.is_cpu and any(request.rows > 1 and request.sampler.records for request, _ in rows):
        # Here a look at the tokens is free, and saves the records of a draft's rejected part.
        reached = _reached(rows, tokens[:, 0].tolist())
    choices = Choices(verdict, positions, tokens, reached)
    if alternatives:
        choices.tensors["score"] = best
    for index, (request, _) in enumerate(rows):
        request.places.append((choices, index))
    return choices


def _reached(rows: Sequence[Row], tokens: Sequence[int]) -> list[int]:
    """The indices of each request's rows, up to the first whose token parts from the draft."""
    reached, parted = [], set()
    for index, (request, row) in enumerate(rows):
        if request not in parted:
            reached.append(index)
            if not request.follows_draft(row, tokens[index]):
                parted.add(request)
    return reached
