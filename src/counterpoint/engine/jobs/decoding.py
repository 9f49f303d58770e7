"""What all jobs that write text on lanes have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from counterpoint.completion import Completion, Piece, TokenLogprobs, TraceStep
from counterpoint.engine.jobs.base import Job, Steps
from counterpoint.engine.jobs.cite import cite
from counterpoint.engine.lane import Lane
from counterpoint.methods import Opening
from counterpoint.methods.apply import Verdict, apply_method, no_finite_score
from counterpoint.output.handle import Writing
from counterpoint.output.transcript import Brief, Choice, Transcript
from counterpoint.runners.base import Output
from counterpoint.sampling import trace as notes


class Decoding(Job, Writing):
    def __init__(self, lanes: Sequence[Lane], brief: Brief) -> None:
        Job.__init__(self, lanes)
        Writing.__init__(self, lanes[0].tokens, brief)
        self._uncited: tuple[Piece, Completion] | None = None

    @abstractmethod
    def _write(self) -> Steps:
        """Leaves a lane of the main branch first among `owned`."""

    def steps(self) -> Steps:
        yield from self._write()
        if self._uncited:
            piece, completion = self._uncited
            self._drop(self.owned[1:])
            lane = self.owned[0]
            if lane.runner.forks_freely:
                # The prompt's own cache stays for the next question, unless the scheduler needs its room.
                self.owned.append(lane := lane.extended([], origin=None))
                self.reuses_prefix = True
            citations = yield from cite(lane, lane.source or self.prompt, self.brief, completion)
            self._hand_over(piece, replace(completion, citations=citations))

    def _opening_state(self) -> Any:
        prompts = [lane.source or lane.tokens for lane in self.lanes]
        return self.brief.method.opening_state(Opening(prompts, self.brief.texts.name))

    def _publish(self, piece: Piece, transcript: Transcript) -> None:
        if transcript.finish_reason and self.brief.omissions:
            self._uncited = piece, transcript.completion()
        else:
            super()._publish(piece, transcript)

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
        return notes.take(self.sampler, self.brief.texts, token, verdict, row, logits, seen, position)
