"""Answers that are read while they are written, by a loop or by a coroutine."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing
from typing import Self

from counterpoint.completion import Completion, Piece
from counterpoint.errors import GenerationError, warn_of_idle_gate
from counterpoint.output.handle import TextHandle

Event = Piece | Exception | None
"""The next piece, the error that ended the answer, or its end."""


class Stream(Iterator[Piece]):
    """Yields a piece for each token. Closing it, or dropping it, cancels the request."""

    def __init__(self, output: TextHandle, step: Callable[[], None], cancel: Callable[[], None]) -> None:
        """`step` moves the engine on, and `cancel` withdraws the job."""
        self._output = output
        self._step = step
        self._cancel = weakref.finalize(self, cancel)
        self._cancel.atexit = False
        self.max_tokens = output.spec.max_tokens
        """The most tokens that the answer has room for."""

    @property
    def completion(self) -> Completion | None:
        """The whole result, once the answer has ended."""
        return self._output.result

    def __next__(self) -> Piece:
        output = self._output
        while not (output.pieces or output.done or output.cancelled):
            self._step()
        if output.cancelled:
            raise StopIteration
        if not output.pieces:
            self.close()
            raise output.error or StopIteration
        piece = output.pieces.popleft()
        if piece.completion and piece.completion.gate_rate == 0:
            warn_of_idle_gate(piece.completion.method)
        return piece

    def close(self) -> None:
        """Cancels the request, and frees its caches."""
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(AsyncIterator[Piece]):
    """Yields a piece for each token. Closing it, or dropping it, cancels the request.

    Pieces wait here for as long as the reader takes, so a slow reader holds no cache and delays nobody.
    """

    def __init__(self, output: TextHandle, events: asyncio.Queue[Event]) -> None:
        self._events, self._output = events, output
        self._ended = False
        self._cancel = weakref.finalize(self, setattr, output, "cancelled", True)
        self.method = output.spec.method
        """The method as it runs, with its defaults settled."""
        self.prompt_token_ids = output.spec.prompt
        """The main branch's prompt."""
        self.usage = output.spec.usage
        """The counts that are known before the first token."""
        self.notes = output.spec.notes
        """As in `Completion.notes`."""
        self.completion: Completion | None = None
        """The whole result, once the last piece has been read."""

    @property
    def cached_tokens(self) -> int:
        """How much of the prompt came from the prefix cache. It is final once the first piece has come."""
        return self._output.cached_tokens

    async def __anext__(self) -> Piece:
        event = None if self._ended else await self._events.get()
        if not isinstance(event, Piece):
            self.close()
            raise event or StopAsyncIteration
        self.completion = event.completion
        return event

    async def read_to_end(self) -> Completion:
        """Waits for the whole result. If the wait is cancelled, so is the request."""
        with closing(self):
            async for _ in self:
                pass
        if self.completion is None:
            raise GenerationError("The stream was closed before its answer ended.")
        return self.completion

    def close(self) -> None:
        """Cancels the request, and wakes a waiting reader. Its caches are freed after the present step."""
        self._ended = True
        self._cancel()
        self._events.put_nowait(None)
