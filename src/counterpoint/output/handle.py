"""A text being written, as its reader sees it."""

from collections import deque
from collections.abc import Sequence

from counterpoint.completion import Completion, Piece
from counterpoint.engine.base import Task
from counterpoint.output.transcript import Brief, Transcript
from counterpoint.sampling.sampler import Sampler


class Writing(Task):
    def __init__(self, prompt: Sequence[int], brief: Brief) -> None:
        self.brief = brief
        self.prompt = tuple(prompt)
        self.sampler = Sampler(brief.options, brief.eos, len(self.prompt), brief.sample_index, brief.grammar)
        self.pieces: deque[Piece] = deque()
        self.completion: Completion | None = None

    def _new_transcript(self) -> Transcript:
        return Transcript(self.brief, self.sampler.stop_tokens)

    def _publish(self, piece: Piece, transcript: Transcript) -> None:
        self._hand_over(piece, transcript.completion() if transcript.finish_reason else None)

    def _hand_over(self, piece: Piece, completion: Completion | None) -> None:
        self.completion = piece.completion = completion
        if self.brief.streamed:
            self.pieces.append(piece)
