"""What callers need of an engine, whoever runs the model."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")

# How many batches of results may wait behind one slow job.
BATCHES_AHEAD = 8


class Task:
    done = False
    cancelled = False
    error: Exception | None = None


class Loop(ABC):
    """Any thread may add, cancel and step. Whoever steps moves every job on."""

    max_batch: int

    @abstractmethod
    def add(self, job: Any) -> None:
        """Takes a task that this backend's planner made."""

    @abstractmethod
    def cancel(self, job: Any) -> None:
        """Frees the job's caches now, or at the end of the step in progress."""

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def clear_prefixes(self) -> None: ...

    def run_until(self, finished: Callable[[], object]) -> None:
        while not finished():
            self.step()

    def in_order(self, items: Iterable[T]) -> Iterator[T]:
        """Runs those items that are jobs, and yields every item in turn, reading only a little ahead."""
        batch = self.max_batch
        source = iter(items)
        pending: deque[T] = deque()

        def unfinished() -> list[Task]:
            return [item for item in pending if isinstance(item, Task) and not item.done]

        try:
            while True:
                room = min(batch - len(unfinished()), batch * BATCHES_AHEAD - len(pending))
                for item in islice(source, room):
                    pending.append(item)
                    if isinstance(item, Task):
                        self.add(item)
                if not pending:
                    return
                if isinstance(pending[0], Task) and not pending[0].done:
                    self.step()
                while pending and not (isinstance(pending[0], Task) and not pending[0].done):
                    yield pending.popleft()
        finally:
            for job in unfinished():
                self.cancel(job)
