"""Steps an engine away from the event loop, and hands the pieces that it writes to async readers."""

import asyncio
import atexit
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from counterpoint.engine.base import BaseJob, Engine, engine_closed
from counterpoint.errors import GenerationError, InputError, describe
from counterpoint.output.handle import OutputHandle, TextHandle
from counterpoint.output.stream import AsyncStream, Event

T = TypeVar("T")

# A thread with nothing to do ends after this long, so that it keeps no unused model in memory.
IDLE_SECONDS = 5.0
# A step that hangs, as on a lost GPU, must not keep the program from ending.
JOIN_SECONDS = 120.0


@dataclass
class _Subscription:
    job: BaseJob[OutputHandle[Any]]
    loop: asyncio.AbstractEventLoop
    events: asyncio.Queue[Event]


class BackgroundStepper:
    """Keeps the engine going while any async request is unfinished, whether or not it is being read."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # `None` only wakes the thread that waits for arrivals.
        self._arrivals: SimpleQueue[_Subscription | None] = SimpleQueue()
        self._active: list[_Subscription] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._caller_steps = False
        self.failure: GenerationError | None = None
        """Set for good by `stop`, or when the engine raises, since its state is then unknown."""
        _steppers.add(self)

    def submit(self, job: BaseJob[TextHandle]) -> AsyncStream:
        """Starts a job. Call this on the event loop that will read the stream."""
        return AsyncStream(job.output, self._subscribe(job))

    async def result_of(self, job: BaseJob[OutputHandle[T]]) -> T:
        """Runs a job that streams nothing. If the wait is cancelled, so is the job."""
        try:
            ending = await self._subscribe(job).get()
        except asyncio.CancelledError:
            job.output.cancelled = True
            raise
        outcome = ending if isinstance(ending, Exception) else job.output.outcome()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run_during(self, function: Callable[[], T]) -> T:
        """Calls `function` on another thread, and steps the engine on this one until it returns."""
        with self._lock:
            if self._caller_steps:
                raise InputError("run_engine_during is already running on another thread.")
            self._caller_steps = True
        pool = ThreadPoolExecutor(1)
        try:
            self._join_thread()
            outcome = pool.submit(function)
            outcome.add_done_callback(lambda _: self._arrivals.put(None))
            while not outcome.done():
                self._step(idle_seconds=None)
            return outcome.result()
        finally:
            pool.shutdown(wait=False)
            self._caller_steps = False
            self._start_thread()

    def stop(self) -> None:
        """Fails every stream, and waits for the step in progress to end."""
        self.failure = self.failure or engine_closed()
        self._join_thread()

    def _subscribe(self, job: BaseJob[Any]) -> asyncio.Queue[Event]:
        subscription = _Subscription(job, asyncio.get_running_loop(), asyncio.Queue())
        self._arrivals.put(subscription)
        self._start_thread()
        return subscription.events

    def _has_work(self) -> bool:
        return not self._caller_steps and bool(self._active or not self._arrivals.empty())

    def _start_thread(self) -> None:
        with self._lock:
            if self._thread is None and self._has_work():
                self._thread = threading.Thread(target=self._run_while_needed, name="engine", daemon=True)
                self._thread.start()

    def _join_thread(self) -> None:
        with self._lock:
            thread = self._thread
        self._arrivals.put(None)
        if thread and thread is not threading.current_thread():
            thread.join(JOIN_SECONDS if self.failure else None)

    def _run_while_needed(self) -> None:
        while True:
            had_jobs = self._step(0 if self.failure else IDLE_SECONDS)
            with self._lock:
                if self._caller_steps or not (had_jobs or self._has_work()):
                    self._thread = None
                    return

    def _step(self, idle_seconds: float | None) -> bool:
        """Admits new jobs, steps once and delivers. Returns false if no job came in `idle_seconds`."""
        arrived = self._take_arrivals(idle_seconds)
        self._active += arrived
        if not self._active:
            return False
        if not self.failure:
            try:
                for subscription in arrived:
                    self._engine.add(subscription.job)
                self._engine.step()
            except KeyboardInterrupt:
                raise
            except BaseException as cause:
                self.failure = GenerationError(f"The engine has stopped: {describe(cause)}")
                self.failure.__cause__ = cause
        self._active = [subscription for subscription in self._active if self._deliver(subscription)]
        return True

    def _take_arrivals(self, idle_seconds: float | None) -> list[_Subscription]:
        arrived: list[_Subscription] = []
        with suppress(Empty):
            while subscription := self._arrivals.get(
                block=not (self._active or arrived), timeout=idle_seconds
            ):
                arrived.append(subscription)
        return arrived

    def _deliver(self, subscription: _Subscription) -> bool:
        """Sends a job's new pieces to its reader. Returns whether the engine still has the job."""
        output = subscription.job.output
        # Read before the pieces, because another thread may be stepping the engine too.
        ended = output.done or self.failure is not None
        events: list[Event] = []
        if isinstance(output, TextHandle):
            events += [output.pieces.popleft() for _ in range(len(output.pieces))]
        if ended:
            events.append(output.error if output.done else self.failure)
        if events:
            try:
                subscription.loop.call_soon_threadsafe(_put_all, subscription.events, events)
            except RuntimeError:  # the reader's event loop has closed
                output.cancelled = True
        return not ended


def _put_all(queue: asyncio.Queue[Event], events: list[Event]) -> None:
    for event in events:
        queue.put_nowait(event)


_steppers: weakref.WeakSet[BackgroundStepper] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is inside torch when Python exits would abort the process."""
    for stepper in list(_steppers):
        stepper.stop()
