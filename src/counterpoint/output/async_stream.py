"""An answer that a coroutine reads while it is written."""

import asyncio
import weakref
from collections.abc import AsyncIterator

from counterpoint.completion import Completion, Piece
from counterpoint.output.handle import Writing

Event = Piece | Exception | None
"""The next piece, the error that ended the answer, or its end."""


class AsyncStream(AsyncIterator[Piece]):
    """Yields a piece for each token. Closing it, or dropping it, cancels the request.

    Pieces wait here for as long as the reader takes, so a slow reader holds no cache and delays nobody.
    """

    def __init__(self, job: Writing, events: asyncio.Queue[Event]) -> None:
        self._events = events
        self._ended = False
        self._cancel = weakref.finalize(self, setattr, job, "cancelled", True)
        self.method = job.brief.method
        """The method as it runs, with its defaults settled."""
        self.prompt_token_ids = job.prompt
        """The main branch's prompt."""
        self.usage = job.brief.usage
        """The counts that are known before the first token."""
        self.notes = job.brief.notes
        """As in `Completion.notes`."""
        self.completion: Completion | None = None
        """The whole result, once the last piece has been read."""

    async def __anext__(self) -> Piece:
        event = None if self._ended else await self._events.get()
        if not isinstance(event, Piece):
            self.close()
            raise event or StopAsyncIteration
        self.completion = event.completion
        return event

    def close(self) -> None:
        """Cancels the request, and wakes a waiting reader. Its caches are freed after the present step."""
        self._ended = True
        self._cancel()
        self._events.put_nowait(None)
