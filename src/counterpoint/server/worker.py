"""The one thread that steps the engine, and hands what it writes to the event loop."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Literal

from counterpoint.backends.base import Backend
from counterpoint.completion import Piece
from counterpoint.output.handle import Writing
from counterpoint.request import Request
from counterpoint.server.errors import ApiError, log_failure

Outcome = Literal["finished", "cancelled", "failed"]
Event = tuple[int, Piece] | BaseException | None
"""A choice's next piece, a failure, or the end."""


class Ticket:
    """One request's jobs. Its events are unbounded, so that a slow reader holds no cache and no place."""

    def __init__(self, jobs: Sequence[Writing], on_end: Callable[["Ticket"], None]) -> None:
        self.jobs = jobs
        self.on_end = on_end
        self.loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self.outcome: Outcome | None = None
        self.first_token_at: float | None = None
        self.tokens = 0

    def cancel(self) -> None:
        """The engine frees the caches at the end of its present step."""
        if self.outcome is None:
            for job in self.jobs:
                job.cancelled = True

    def receive(self, events: Sequence[Event], outcome: Outcome | None) -> None:
        for event in events:
            self.events.put_nowait(event)
        if outcome:
            self.outcome = outcome
            self.on_end(self)
            self.jobs = ()


def engine_died() -> ApiError:
    return ApiError(
        503, "The engine has stopped. Restart the server, and see its log.", code="engine_stopped"
    )


class Worker:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._inbox: SimpleQueue[Ticket | None] = SimpleQueue()
        self._tickets: list[Ticket] = []
        self._probe: Writing | None = None
        self.alive = True

    def start(self) -> None:
        threading.Thread(target=self.run, name="engine", daemon=True).start()

    def stop(self) -> None:
        self._inbox.put(None)

    def submit(self, ticket: Ticket) -> None:
        self._inbox.put(ticket)

    def run(self) -> None:
        """Returns after `stop`."""
        while self._admit():
            if self.alive:
                try:
                    self._step()
                except BaseException as error:
                    self.alive = False
                    log_failure(error)
            if not self.alive:
                while self._tickets:
                    self._send(self._tickets.pop(), [engine_died()], "failed")

    def _admit(self) -> bool:
        """Waits while there is nothing to do. False means stop."""
        with suppress(Empty):
            while ticket := self._inbox.get(block=not (self._tickets or (self._probe and self.alive))):
                self._tickets.append(ticket)
                for job in ticket.jobs if self.alive else ():
                    self._backend.engine.add(job)
            return False
        return True

    def _step(self) -> None:
        self._backend.engine.step()
        model_failed = False
        for ticket in list(self._tickets):
            jobs = ticket.jobs
            events: list[Event] = []
            for index, job in enumerate(jobs):
                while job.pieces:
                    events.append((index, piece := job.pieces.popleft()))
                    ticket.tokens += len(piece.token_ids)
                    ticket.first_token_at = ticket.first_token_at or time.monotonic()
            outcome: Outcome | None = None
            if error := next((job.error for job in jobs if job.error), None):
                outcome, model_failed = "failed", model_failed or error.__cause__ is not None
            elif all(job.completion for job in jobs):
                outcome = "finished"
            elif jobs[0].cancelled:
                outcome = "cancelled"
            if outcome:
                for job in (job for job in jobs if not job.done):
                    self._backend.engine.cancel(job)
                self._tickets.remove(ticket)
                events.append(error)
            if events:
                self._send(ticket, events, outcome)
        if self._probe and self._probe.done:
            if self._probe.error:
                raise self._probe.error
            self._probe = None
        if model_failed and not self._probe:
            # Tells a request that the model cannot run from a model that can run none, as on a lost GPU.
            self._probe = self._backend.planner.decoding(Request(prompt="", max_tokens=1), streamed=False)
            self._backend.engine.add(self._probe)

    @staticmethod
    def _send(ticket: Ticket, events: list[Event], outcome: Outcome | None) -> None:
        with suppress(RuntimeError):  # the loop has closed, at a forced exit
            ticket.loop.call_soon_threadsafe(ticket.receive, events, outcome)
