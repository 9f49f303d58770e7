"""Scores given continuations. They fork from one prompt, and each is fed whole."""

import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from counterpoint.completion import Score
from counterpoint.engine.jobs.base import Job, Steps
from counterpoint.engine.lane import Lane
from counterpoint.methods import Opening
from counterpoint.methods.apply import LOWEST_LOGPROB, Verdict, apply_method, no_finite_score
from counterpoint.methods.maths import confidence
from counterpoint.output.handle import OutputHandle
from counterpoint.planning.plan import ScoringPlan
from counterpoint.runners.base import Output
from counterpoint.sequences import common_length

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
) -> Generator[Sequence[Lane], None, Tensor]:
    """Reads one text after a prompt, from inside any job. The lane keeps what it has of the prompt.

    `measure` gets the outputs that predict some of the text's tokens, and those tokens, and returns a row for
    each. Only those rows are kept, and they are returned in order. `hidden` also asks for hidden states.
    """
    rows = []
    for start in range(0, len(text), ROUND_POSITIONS):
        targets = text[start : start + ROUND_POSITIONS]
        tokens = [*prompt, *text[: start + len(targets) - 1]]
        lane.truncate(common_length(lane.tokens, tokens))
        lane.tokens = tokens
        yield [lane.ask(len(targets), len(targets) if hidden else 0)]
        output = lane.take()
        rows.append(measure(output, torch.tensor(targets, device=output.logits.device)).cpu())
    return torch.cat(rows)


class ScoreJob(Job[OutputHandle[list[Score]]]):
    """Gives a `Score` for each continuation of a plan."""

    def __init__(self, lanes: Sequence[Lane], scoring: ScoringPlan) -> None:
        super().__init__(lanes, OutputHandle())
        self._method = scoring.plan.method
        self._texts, self._chat = scoring.texts, scoring.chat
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
        opening = Opening(prompts, self._texts.name, prompt_logprobs, self._chat)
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
            for item, count in batch:
                self._score(item, [lane.take() for lane in item.lanes], count, last_tokens[0])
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

    def _score(self, item: Continuation, outputs: list[Output], count: int, prompt_end: int) -> None:
        at_once = CPU_RULE_ROWS if outputs[0].logits.is_cpu else count
        text = [prompt_end, *item.tokens]
        # A rule with state must see the positions in turn.
        most = at_once if item.state is None else 1
        for start in range(0, count, most):
            size = min(most, count - start)
            rows = slice(start, start + size)
            verdict = apply_method(
                self._method,
                [output.logits[rows] for output in outputs],
                vocabulary_size=self._vocabulary_size,
                exits=[logits[rows] for logits in outputs[0].exits],
                states=[item.state] * size,
                previous=text[item.scored : item.scored + size],
            )
            tokens = item.tokens[item.scored : item.scored + size]
            targets = torch.tensor(tokens, device=verdict.step.allowed.device)
            item.score += float(self._logprobs(verdict, targets[:, None]).sum())
            item.greedy = item.greedy and bool((verdict.scores.argmax(-1) == targets).all())
            item.confidences += confidence(verdict.step.logprobs[0]).tolist()
            if verdict.ruling.gate is not None:
                item.gates_opened = (item.gates_opened or 0) + int(verdict.ruling.gate.sum())
            item.state = verdict.state(size - 1)
            item.scored += size
        if math.isnan(item.score):
            raise no_finite_score(self._method)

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
