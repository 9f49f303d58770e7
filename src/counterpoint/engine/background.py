"""Steps an engine away from the event loop, and hands the pieces that it writes to async readers."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import TypeVar

from counterpoint.engine.base import BaseJob, Engine
from counterpoint.errors import GenerationError, describe
from counterpoint.output.handle import TextHandle
from counterpoint.output.stream import AsyncStream, Event

T = TypeVar("T")

# A thread with nothing to do ends after this long, so that it keeps no unused model in memory.
IDLE_SECONDS = 5.0


@dataclass
class _Subscription:
    job: BaseJob[TextHandle]
    loop: asyncio.AbstractEventLoop
    events: asyncio.Queue[Event]


class BackgroundStepper:
    """Keeps the engine going while any async request is unfinished, whether or not it is being read."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arrivals: SimpleQueue[_Subscription | None] = SimpleQueue()
        self._active: list[_Subscription] = []
        self._thread_lock = threading.Lock()
        self._has_thread = False
        self.failure: GenerationError | None = None
        """Set for good when a step raises, since the engine's state is then unknown."""

    def submit(self, job: BaseJob[TextHandle]) -> AsyncStream:
        """Starts a job. Call this on the event loop that will read the stream."""
        subscription = _Subscription(job, asyncio.get_running_loop(), asyncio.Queue())
        self._arrivals.put(subscription)
        with self._thread_lock:
            self._start_thread()
        return AsyncStream(job.output, subscription.events)

    def run_during(self, function: Callable[[], T]) -> T:
        """Calls `function` on another thread, and steps the engine on this one until it returns."""
        with self._thread_lock:
            if self._has_thread:
                raise RuntimeError(
                    "Another thread steps this engine already. Call this before any async call."
                )
            self._has_thread = True
        try:
            with ThreadPoolExecutor(1) as pool:
                outcome = pool.submit(function)
                outcome.add_done_callback(lambda _: self._arrivals.put(None))
                while not outcome.done():
                    self._admit(timeout=None)
                    self._step()
                return outcome.result()
        finally:
            with self._thread_lock:
                self._has_thread = False
                if self._active or not self._arrivals.empty():
                    self._start_thread()

    def _start_thread(self) -> None:
        if not self._has_thread:
            self._has_thread = True
            threading.Thread(target=self._run_until_idle, name="engine", daemon=True).start()

    def _run_until_idle(self) -> None:
        while True:
            self._admit(timeout=IDLE_SECONDS)
            with self._thread_lock:
                if not self._active and self._arrivals.empty():
                    self._has_thread = False
                    return
            self._step()

    def _admit(self, timeout: float | None) -> None:
        """Gives the engine the jobs that have arrived. With nothing to do, it waits for one."""
        with suppress(Empty):
            while subscription := self._arrivals.get(block=not self._active, timeout=timeout):
                self._active.append(subscription)
                if not self.failure:
                    self._engine.add(subscription.job)

    def _step(self) -> None:
        if self._active and not self.failure:
            try:
                self._engine.step()
            except BaseException as cause:
                self.failure = GenerationError(f"The engine has stopped: {describe(cause)}")
                self.failure.__cause__ = cause
        self._active = [subscription for subscription in self._active if self._deliver(subscription)]

    def _deliver(self, subscription: _Subscription) -> bool:
        """Sends a job's new pieces to its reader. Returns whether more will come."""
        output = subscription.job.output
        # Read before the pieces, because another thread may be stepping the engine too.
        ended = output.done or output.cancelled or self.failure is not None
        events: list[Event] = [output.pieces.popleft() for _ in range(len(output.pieces))]
        if ended:
            events.append(output.error if output.done else self.failure)
        if events:
            try:
                subscription.loop.call_soon_threadsafe(_put_all, subscription.events, events)
            except RuntimeError:  # the reader's event loop has closed
                ended = True
        if ended and not output.done and not self.failure:
            self._engine.cancel(subscription.job)
        return not ended


def _put_all(queue: asyncio.Queue[Event], events: list[Event]) -> None:
    for event in events:
        queue.put_nowait(event)
