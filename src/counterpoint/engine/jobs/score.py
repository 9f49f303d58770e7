"""Scores given continuations. They fork from one prompt, and each is fed whole."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from counterpoint.completion import Score
from counterpoint.engine.jobs.base import Job, Need, Steps
from counterpoint.engine.lane import Lane
from counterpoint.methods import Opening, Step
from counterpoint.methods.apply import LOWEST_LOGPROB, Verdict, judge, no_finite_score, open_step, step_rows
from counterpoint.methods.maths import confidence
from counterpoint.output.handle import OutputHandle
from counterpoint.planning.plan import ScoringPlan
from counterpoint.runners.base import Output
from counterpoint.sequences import common_length
from counterpoint.transfers import Readout, upload

# These bound the logits and the forks that are held at once.
ROUND_POSITIONS = 256
ROUND_CONTINUATIONS = 16
# A rule passes over its rows many times, so it gets as few as a processor's cache holds.
CPU_RULE_ROWS = 8


@dataclass
class Continuation:
    """A text to score, and how far its scoring has come."""

    tokens: Sequence[int]
    score: float = 0.0
    scored: int = 0
    greedy: bool = True
    gates_opened: int | None = None
    confidences: list[float] = field(default_factory=list)
    state: Any = None
    lanes: list[Lane] = field(default_factory=list)


def read_text(
    lane: Lane,
    prompt: Sequence[int],
    text: Sequence[int],
    measure: Callable[[Output, Tensor], Tensor],
    *,
    hidden: bool = False,
) -> Generator[Need, None, Tensor]:
    """Reads one text after a prompt, from inside any job. The lane keeps what it has of the prompt.

    `measure` gets the outputs that predict some of the text's tokens, and those tokens, and returns a row for
    each. Only those rows are kept, and they are returned in order, on the CPU. `hidden` also asks for
    hidden states.
    """
    rows = []
    for start in range(0, len(text), ROUND_POSITIONS):
        targets = text[start : start + ROUND_POSITIONS]
        tokens = [*prompt, *text[: start + len(targets) - 1]]
        lane.truncate(common_length(lane.tokens, tokens))
        lane.tokens = tokens
        yield [lane.ask(len(targets), len(targets) if hidden else 0)]
        output = lane.take()
        rows.append(measure(output, upload(targets, output.logits.device)))
    readout = Readout({"rows": torch.cat(rows)})
    yield readout
    return readout.on_host["rows"]


class ScoreJob(Job[OutputHandle[list[Score]]]):
    """Gives a `Score` for each continuation of a plan."""

    def __init__(self, lanes: Sequence[Lane], scoring: ScoringPlan) -> None:
        super().__init__(lanes, OutputHandle())
        self._method = scoring.plan.method
        self._texts, self._asked = scoring.texts, scoring.asked
        self._vocabulary_size = scoring.plan.branches[0].model.info.vocabulary_size
        self._mask_floor = scoring.mask_floor
        self._continuations = [Continuation(tokens) for tokens in scoring.continuations]

    def steps(self) -> Steps:
        """Reads the prompt once, and then the continuations, a few at a time."""
        prompts = [list(lane.source or lane.tokens) for lane in self.lanes]
        # The prompt's last token predicts a continuation's first, so it is fed with each of them.
        last_tokens = [lane.tokens.pop() for lane in self.lanes]
        main = self.lanes[0]
        prompt_logprobs = None
        history = min(self._method.prompt_history, len(main.tokens))
        if history:
            yield [main.ask(history)]
            prompt_logprobs = main.take().logits.float().log_softmax(-1).clamp_min(LOWEST_LOGPROB)
        opening = Opening(prompts, self._texts.name, prompt_logprobs, self._asked)
        initial_state = self._method.opening_state(opening)

        queue = deque(item for item in self._continuations if item.tokens)
        while queue:
            batch = self._next_round(queue)
            for item, count in batch:
                if not item.lanes:
                    item.state, item.lanes = initial_state, self._fork(self.lanes, [], self.lanes)
                for lane, last in zip(item.lanes, last_tokens, strict=True):
                    lane.tokens += [last, *item.tokens][item.scored : item.scored + count]
            yield [lane.ask(count) for item, count in batch for lane in item.lanes]
            yield from self._score([item for item, _ in batch], last_tokens[0])
            for item, _ in batch:
                if item.scored == len(item.tokens):
                    self.drop(item.lanes)
                else:
                    queue.appendleft(item)
        self.output.result = [
            Score(item.score, len(item.tokens), item.greedy, item.gates_opened, item.confidences)
            for item in self._continuations
        ]

    @staticmethod
    def _next_round(queue: deque[Continuation]) -> list[tuple[Continuation, int]]:
        """The continuations to feed next, and how many tokens of each."""
        batch: list[tuple[Continuation, int]] = []
        room = ROUND_POSITIONS
        while queue and len(batch) < ROUND_CONTINUATIONS:
            count = min(len(queue[0].tokens) - queue[0].scored, ROUND_POSITIONS)
            if count > room:
                break
            batch.append((queue.popleft(), count))
            room -= count
        return batch

    def _score(self, items: Sequence[Continuation], prompt_end: int) -> Steps:
        """Scores the tokens that were just fed, in two reads at most."""
        opened: list[Iterable[Step]] = []
        observed: list[Readout] = []
        for item in items:
            outputs = [lane.take() for lane in item.lanes]
            steps: Iterable[Step] = self._open(item, outputs, prompt_end)
            # A CPU makes each step only when its turn comes, and has nothing to read.
            if not outputs[0].logits.is_cpu:
                steps = list(steps)
                observed += [step.observed for step in steps if step.observed]
            opened.append(steps)
        if observed:
            yield Readout({}, observed)
        readouts = [self._measure(item, opened.pop(0)) for item in items]
        yield Readout({}, readouts)
        for item, readout in zip(items, readouts, strict=True):
            found = readout.values
            item.score += sum(found["logprob"])
            item.greedy = item.greedy and all(found["greedy"])
            item.confidences += found["confidence"]
            if "gate" in found:
                item.gates_opened = (item.gates_opened or 0) + sum(found["gate"])
            if math.isnan(item.score):
                raise no_finite_score(self._method)

    def _open(self, item: Continuation, outputs: list[Output], prompt_end: int) -> Iterator[Step]:
        """The steps for the outputs' positions, each with as many rows as suit the device."""
        count = len(outputs[0].logits)
        at_once = CPU_RULE_ROWS if outputs[0].logits.is_cpu else count
        previous = [prompt_end, *item.tokens][item.scored : item.scored + count]
        for start in range(0, count, at_once):
            rows = slice(start, start + at_once)
            yield open_step(
                self._method,
                [output.logits[rows] for output in outputs],
                vocabulary_size=self._vocabulary_size,
                exits=[logits[rows] for logits in outputs[0].exits],
                previous=previous[rows],
            )

    def _measure(self, item: Continuation, steps: Iterable[Step]) -> Readout:
        """Applies the rule, and moves `item` on. The readout has numbers for each token."""
        columns: dict[str, list[Tensor]] = defaultdict(list)
        for step in steps:
            count = len(step.allowed)
            targets = upload(item.tokens[item.scored : item.scored + count], step.allowed.device)
            # A rule with state must see the positions in turn.
            size = count if item.state is None else 1
            for start in range(0, count, size):
                rows = slice(start, start + size)
                verdict = judge(self._method, step_rows(step, rows), [item.state] * size)
                columns["logprob"].append(self._logprobs(verdict, targets[rows, None])[:, 0])
                columns["greedy"].append(verdict.scores.argmax(-1) == targets[rows])
                columns["confidence"].append(confidence(verdict.step.logprobs[0]))
                if verdict.ruling.gate is not None:
                    columns["gate"].append(verdict.ruling.gate)
                item.state = verdict.state(size - 1)
            item.scored += count
        return Readout({name: torch.cat(parts) for name, parts in columns.items()})

    def _logprobs(self, verdict: Verdict, targets: Tensor) -> Tensor:
        allowed = verdict.step.allowed
        kept = allowed if self._mask_floor is None else verdict.candidates
        logprobs = torch.where(kept, verdict.ruling.scores, -math.inf).log_softmax(-1).gather(-1, targets)
        # A contrast over a head's padding rows is noise, so they keep the share that the model gave them.
        # That also makes `plain` equal to the model's own likelihood.
        logprobs += torch.where(allowed, verdict.step.logprobs[0], -math.inf).logsumexp(-1, keepdim=True)
        if self._mask_floor is None:
            return logprobs
        return torch.where(kept.gather(-1, targets), logprobs, self._mask_floor)
