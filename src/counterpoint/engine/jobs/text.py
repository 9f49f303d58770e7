"""What the jobs that write text have in common: generation, beam search and contrastive search."""

from abc import abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, Protocol

from counterpoint.completion import Completion, Piece
from counterpoint.engine.jobs.base import Job, Need, Steps
from counterpoint.engine.jobs.cite import cite
from counterpoint.engine.lane import Lane
from counterpoint.methods import Opening
from counterpoint.output.handle import TextHandle
from counterpoint.output.transcript import Transcript
from counterpoint.runners.base import Output
from counterpoint.sampling.batch import SampleRequest
from counterpoint.sampling.sampler import Sampler


class Reviewer(Protocol):
    """Work that a job does around its answer, on lanes of the same job. `checking/` has the one there is."""

    def declined(self, job: "TextJob") -> Completion | None:
        """Returns a completion to give in place of the model's answer, or `None` to let the model write."""

    def reviewed(self, job: "TextJob", completion: Completion) -> Generator[Need, None, Completion]:
        """Returns the completion with what the review has found."""


class TextJob(Job[TextHandle]):
    """Writes an answer, and then cites and reviews it if the request asks for that."""

    def __init__(self, lanes: Sequence[Lane], output: TextHandle, sampler: Sampler) -> None:
        super().__init__(lanes, output)
        self.spec = output.spec
        self.sampler = sampler
        self._prompt_lengths = [len(lane.tokens) for lane in lanes]
        self.reviewer: Reviewer | None = None
        self._unreviewed: Completion | None = None

    @abstractmethod
    def _write(self) -> Steps:
        """Writes the answer, and leaves a lane of the main branch first among `live_lanes`."""

    def steps(self) -> Steps:
        """Writes the answer. If it has a reviewer, a last piece with no text brings the review."""
        if self.reviewer is None:
            yield from self._write()
            return
        if declined := self.reviewer.declined(self):
            self.output.publish(Piece(declined.text), declined)
            return
        yield from self._write()
        completion = self._unreviewed
        assert completion is not None
        if self.spec.omissions:
            citations = yield from cite(self._lane_for_citing(), self.spec, completion)
            completion = replace(completion, citations=citations)
        elif self.spec.options.cite:
            completion = replace(completion, citations=[])
        self.output.publish(Piece(), (yield from self.reviewer.reviewed(self, completion)))

    def _lane_for_citing(self) -> Lane:
        self.drop(self.live_lanes[1:])
        lane = self.live_lanes[0]
        if lane.runner.forks_freely:
            # A fork, so that the prompt's cache stays for the next question unless its room is needed.
            lane = lane.extended([], origin=None)
            self.live_lanes.append(lane)
            self.reuses_prefix = True
        return lane

    def _publish(self, piece: Piece, transcript: Transcript) -> None:
        completion = transcript.completion()
        if completion and self.reviewer:
            self._unreviewed, completion, piece.awaits_review = completion, None, True
        self.output.publish(piece, completion)

    def _new_transcript(self) -> Transcript:
        return Transcript(self.spec, self.sampler.stop_tokens)

    def _opening_state(self) -> Any:
        prompts = [lane.source or lane.tokens for lane in self.lanes]
        return self.spec.method.opening_state(Opening(prompts, self.spec.texts.name, asked=self.spec.asked))

    def _ask_for_best(
        self, count: int, outputs: Sequence[Output], text: Sequence[int], state: Any
    ) -> SampleRequest:
        """A request for the `count` best tokens after the main branch's `text`, as a search needs them."""
        return SampleRequest(
            method=self.spec.method,
            sampler=self.sampler,
            vocabulary_size=self.spec.model.vocabulary_size,
            outputs=outputs,
            position=len(text) - self._prompt_lengths[0],
            seen=text,
            seen_count=len(text),
            state=state,
            alternatives=count,
        )
