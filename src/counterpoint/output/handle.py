"""The caller's end of a job: where its pieces, its result or its error arrive."""

from collections import deque
from typing import Generic, TypeVar

from counterpoint.completion import Completion, Piece
from counterpoint.output.spec import GenerationSpec

R = TypeVar("R")


class OutputHandle(Generic[R]):
    """The engine fills it in. The caller reads it, and sets `cancelled` to give up."""

    def __init__(self) -> None:
        self.result: R | None = None
        self.error: Exception | None = None
        self.done = False
        self.cancelled = False
        self.cached_tokens = 0
        """How much of the main branch's prompt came from another request's cache."""

    def finish(self, error: Exception | None = None) -> None:
        """Marks the job as ended, with its `result` or with an error."""
        self.error = error
        self.done = True

    def outcome(self) -> R | Exception:
        """The result of a job that ran to its end, or the error that stopped it."""
        outcome = self.error or self.result
        assert outcome is not None
        return outcome


class TextHandle(OutputHandle[Completion]):
    """The handle of a job that writes text. If it is `streamed`, pieces wait in it until they are read."""

    def __init__(self, spec: GenerationSpec, streamed: bool) -> None:
        super().__init__()
        self.spec = spec
        self.pieces: deque[Piece] = deque()
        self._streamed = streamed

    def publish(self, piece: Piece, completion: Completion | None) -> None:
        """Hands over the next piece. The last one comes with the whole completion."""
        self.result = piece.completion = completion
        if self._streamed:
            self.pieces.append(piece)
