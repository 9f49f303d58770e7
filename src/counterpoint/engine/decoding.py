"""What every job that writes text has in common."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from counterpoint.completion import Completion, Piece, TokenLogprobs, TraceStep
from counterpoint.engine import notes
from counterpoint.engine.job import Job
from counterpoint.engine.lane import Lane
from counterpoint.engine.sampler import Sampler
from counterpoint.engine.transcript import Brief, Choice, Transcript
from counterpoint.methods.apply import Verdict, apply_method, no_finite_score
from counterpoint.models.runner import Output


class Decoding(Job):
    def __init__(self, lanes: Sequence[Lane], brief: Brief) -> None:
        super().__init__(lanes)
        self.brief = brief
        self.prompt = tuple(lanes[0].tokens)
        self.sampler = Sampler(brief.options, brief.eos, len(self.prompt), brief.sample_index, brief.grammar)
        self.pieces: deque[Piece] = deque()
        self.completion: Completion | None = None

    def _new_transcript(self) -> Transcript:
        return Transcript(self.brief, self.sampler.stop_tokens)

    def _judge(self, outputs: Sequence[Output], seen: Sequence[list[int]], states: Sequence[Any]) -> Verdict:
        """`outputs` has one entry for each branch, with a row for each text in `seen`."""
        return apply_method(
            self.brief.method,
            [output.logits for output in outputs],
            vocabulary_size=self.brief.vocabulary_size,
            banned=[self.sampler.banned(len(own) - len(self.prompt), own) for own in seen],
            eos=self.sampler.eos,
            exits=outputs[0].exits,
            states=states,
        )

    def _scores(self, verdict: Verdict, row: int, logits: Tensor, seen: Sequence[int]) -> Tensor:
        """One row's scores after penalties. `logits` and `seen` are the main branch's."""
        scores = self.sampler.penalise(verdict.scores[row], logits, seen)
        if not torch.isfinite(scores.max()):
            raise no_finite_score(self.brief.method)
        return scores

    def _choice(
        self, token: int, verdict: Verdict, row: int, logits: Tensor, seen: Sequence[int], position: int
    ) -> Choice:
        gate = notes.gate_at(verdict, row)
        return Choice(token, gate, *self._notes(token, verdict, row, logits, seen, position))

    def _notes(
        self, token: int, verdict: Verdict, row: int, logits: Tensor, seen: Sequence[int], position: int
    ) -> tuple[TraceStep | None, TokenLogprobs | None]:
        options, texts = self.brief.options, self.brief.texts
        trace = logprobs = None
        if options.trace:
            plain = self.sampler.penalise(notes.plain_scores(verdict, row), logits, seen)
            plain_token = int(self.sampler.draw(plain, position))
            trace = notes.trace_step(verdict, row, token, plain_token, options.trace_top, texts)
        if options.logprobs is not None:
            logprobs = notes.token_logprobs(verdict, row, token, options.logprobs, texts)
        return trace, logprobs

    def _publish(self, piece: Piece, transcript: Transcript) -> None:
        if transcript.finish_reason:
            self.completion = piece.completion = transcript.completion()
        if self.brief.streamed:
            self.pieces.append(piece)
