"""An answer that is read while it is written."""

import weakref
from collections.abc import Callable, Iterator
from typing import Self

from counterpoint.completion import Completion, Piece
from counterpoint.engine.base import Loop
from counterpoint.output.handle import Writing


class Stream(Iterator[Piece]):
    """Yields a piece for each token. Closing it, or dropping it, cancels the request."""

    def __init__(self, engine: Loop, job: Writing, on_finish: Callable[[Completion], None]) -> None:
        self._engine = engine
        self._job = job
        self._on_finish = on_finish
        self._cancel = weakref.finalize(self, engine.cancel, job)
        self._cancel.atexit = False
        engine.add(job)

    @property
    def completion(self) -> Completion | None:
        """The whole result, once the answer has ended."""
        return self._job.completion

    def __next__(self) -> Piece:
        job = self._job
        self._engine.run_until(lambda: job.pieces or job.done or job.cancelled)
        if job.cancelled:
            raise StopIteration
        if not job.pieces:
            self.close()
            raise job.error or StopIteration
        piece = job.pieces.popleft()
        if piece.completion:
            self._on_finish(piece.completion)
        return piece

    def close(self) -> None:
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
