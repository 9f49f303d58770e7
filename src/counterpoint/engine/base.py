"""What callers need of an engine, whether it is ours or vLLM's."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

from counterpoint.errors import GenerationError
from counterpoint.output.handle import OutputHandle

T = TypeVar("T")
H = TypeVar("H", bound=OutputHandle[Any], covariant=True)

# How many batches of results may wait behind one slow job.
BATCHES_AHEAD = 8


@dataclass(eq=False)
class BaseJob(Generic[H]):
    """A piece of work for an engine. Callers see only its output handle."""

    output: H


class Engine(ABC):
    """Runs jobs in batches. Any thread may add, cancel and step, and whoever steps moves every job on."""

    def __init__(self, max_batch: int) -> None:
        self.max_batch = max_batch
        self.lock = threading.Lock()
        """Held during a step, and for anything else that touches the jobs' caches."""

    @abstractmethod
    def add(self, job: Any) -> None:
        """Queues a job that this engine's backend made."""

    @abstractmethod
    def step(self) -> None:
        """Runs each model once, and lets every job that has its outputs go on."""

    @abstractmethod
    def clear_prefixes(self) -> None:
        """Frees what was kept from finished jobs."""

    @abstractmethod
    def close(self) -> None:
        """Fails every unfinished job with `engine_closed`, and frees all caches."""

    @abstractmethod
    def _retire(self) -> None:
        """Ends the cancelled jobs, and frees the caches of all that have ended."""

    def cancel(self, job: BaseJob[Any]) -> None:
        """Frees the job's caches now, or at the end of the step in progress."""
        job.output.cancelled = True
        self._retire_unless_stepping()

    def _retire_unless_stepping(self) -> None:
        # Never waits: the garbage collector or a signal handler can come here from inside a step.
        if self.lock.acquire(blocking=False):
            try:
                self._retire()
            finally:
                self.lock.release()

    def run_in_order(self, items: Iterable[T]) -> Iterator[T]:
        """Runs those items that are jobs, and yields every item in turn, reading only a little ahead."""
        source = iter(items)
        pending: deque[T] = deque()
        try:
            while True:
                running = sum(map(_is_unfinished, pending))
                room = min(self.max_batch - running, self.max_batch * BATCHES_AHEAD - len(pending))
                for item in islice(source, room):
                    pending.append(item)
                    if isinstance(item, BaseJob):
                        self.add(item)
                if not pending:
                    return
                if _is_unfinished(pending[0]):
                    self.step()
                while pending and not _is_unfinished(pending[0]):
                    yield pending.popleft()
        finally:
            for item in pending:
                if isinstance(item, BaseJob) and not item.output.done:
                    self.cancel(item)


def engine_closed() -> GenerationError:
    """The error of a job that was unfinished when its `LLM` was closed."""
    return GenerationError("The LLM was closed before this request finished.")


def _is_unfinished(item: object) -> bool:
    return isinstance(item, BaseJob) and not item.output.done
