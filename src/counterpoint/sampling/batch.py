"""Applies rules and draws tokens for many jobs at once, with one read from the device for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from counterpoint.methods import Method
from counterpoint.methods.apply import Verdict, apply_method
from counterpoint.runners.base import Output
from counterpoint.sampling.sampler import Sampler

NO_TOKEN = -1
# On a CPU, a rule is quickest while its rows stay in the processor's cache.
CPU_GROUP_ROWS = 8
ACCELERATOR_GROUP_ROWS = 128


@dataclass(eq=False)
class Draw:
    """Consecutive positions of one text."""

    method: Method
    sampler: Sampler
    vocabulary_size: int
    outputs: Sequence[Output]
    """One for each branch."""
    position: int
    seen: Sequence[int]
    """The main branch's tokens. The first position follows `seen_count` of them, and each other one more."""
    seen_count: int
    state: Any

    verdict: Verdict = field(init=False)
    first_row: int = field(init=False)
    tokens: list[int] = field(default_factory=list, init=False)
    gates: list[bool | None] = field(default_factory=list, init=False)
    error: Exception | None = field(default=None, init=False)

    @property
    def made(self) -> bool:
        return self.error is not None or len(self.tokens) == self.rows

    @property
    def rows(self) -> int:
        return len(self.outputs[0].logits)

    @property
    def kind(self) -> tuple[object, ...]:
        return self.method, self.sampler.eos, [output.logits.shape[1] for output in self.outputs]

    def seen_at(self, row: int) -> Sequence[int]:
        return self.seen[: self.seen_count + row] if self.sampler.reads_text else ()


def resolve(draws: Sequence[Draw]) -> None:
    results = [result for group in _groups(draws) for result in _try(group)]
    if not results:
        return
    values = iter(torch.cat([rows for _, rows in results]).tolist())
    for group, _ in results:
        for draw in group:
            own = list(islice(values, draw.rows))
            draw.gates = [None if draw.verdict.ruling.gate is None else bool(gate) for _, gate in own]
            draw.tokens = [token for token, _ in own]


def judge(group: Sequence[Draw]) -> Verdict:
    first = group[0]
    outputs = [Output.joined(parts) for parts in zip(*(draw.outputs for draw in group), strict=True)]
    return apply_method(
        first.method,
        [output.logits for output in outputs],
        vocabulary_size=first.vocabulary_size,
        banned=[
            draw.sampler.banned(draw.position + row, draw.seen_at(row))
            for draw in group
            for row in range(draw.rows)
        ],
        eos=first.sampler.eos,
        exits=outputs[0].exits,
        states=[draw.state for draw in group for _ in range(draw.rows)],
    )


def _groups(draws: Sequence[Draw]) -> list[list[Draw]]:
    groups: list[list[Draw]] = []
    for draw in draws:
        room = (CPU_GROUP_ROWS if draw.outputs[0].logits.is_cpu else ACCELERATOR_GROUP_ROWS) - draw.rows
        fitting = (own for own in groups if own[0].kind == draw.kind and sum(d.rows for d in own) <= room)
        if group := next(fitting, None):
            group.append(draw)
        else:
            groups.append([draw])
    return groups


def _try(group: list[Draw]) -> list[tuple[list[Draw], Tensor]]:
    """A rule that raises fails only the texts on which it does."""
    try:
        return [(group, _choose(group))]
    except Exception as error:
        if len(group) > 1:
            return [result for draw in group for result in _try([draw])]
        group[0].error = error
        return []


def _choose(group: list[Draw]) -> Tensor:
    """[rows, 2]: each row's token, and whether its gate was open."""
    verdict = judge(group)
    best, tokens = verdict.scores.max(-1)
    start = 0
    for draw in group:
        draw.verdict, draw.first_row, sampler = verdict, start, draw.sampler
        if sampler.penalises or sampler.samples:
            for row in range(draw.rows):
                scores = sampler.penalise(
                    verdict.scores[start + row], draw.outputs[0].logits[row], draw.seen_at(row)
                )
                best[start + row], tokens[start + row] = (
                    scores.max(),
                    sampler.draw(scores, draw.position + row),
                )
        start += draw.rows
    tokens = torch.where(best.isfinite(), tokens, NO_TOKEN)
    gate = verdict.ruling.gate
    return torch.stack([tokens, tokens if gate is None else gate.long()], dim=1)
