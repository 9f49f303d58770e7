"""The unit that the engine admits, preempts and retires."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence

from counterpoint.engine.lane import Lane, extend_all
from counterpoint.errors import GenerationError

Steps = Generator[Sequence[Lane], None, None]


class Job(ABC):
    """An algorithm written as a generator: it yields lanes, and resumes when they have caught up.

    It never sees batching, chunking or preemption.
    """

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.lanes = list(lanes)
        self.waiting_on: Sequence[Lane] = ()
        self.done = False
        self.cancelled = False
        self.error: Exception | None = None
        self.runs_alone = False
        self._owned = set(lanes)
        self._steps = self.steps()

    @abstractmethod
    def steps(self) -> Steps: ...

    def behind(self) -> list[Lane]:
        """The lanes to feed now. Origins go first, so that their forks can share them."""
        lanes = [lane for lane in self.waiting_on if lane.uncached]
        origins = [lane.origin for lane in lanes if lane.origin and not lane.cache and lane.origin.uncached]
        return list(dict.fromkeys(origins)) or lanes

    def advance(self) -> None:
        """Runs the algorithm until it needs the model again, or ends."""
        try:
            while not self.behind():
                self.waiting_on = next(self._steps)
        except StopIteration:
            self.finish()
        except Exception as error:
            self.finish(error)
        except BaseException:
            self.finish(GenerationError("The request was interrupted."))
            raise

    def finish(self, error: Exception | None = None) -> None:
        self._steps.close()
        self.release()
        self.waiting_on = ()
        self.error = error
        self.done = True

    def release(self) -> None:
        for lane in self._owned:
            lane.release()

    def _fork(self, lanes: Sequence[Lane], tokens: Sequence[int], origins: Sequence[Lane]) -> list[Lane]:
        forks = extend_all(lanes, tokens, origins)
        self._owned.update(forks)
        return forks

    def _drop(self, lanes: Iterable[Lane]) -> None:
        for lane in lanes:
            lane.release()
            self._owned.remove(lane)
