"""The unit that the engine admits, preempts and retires."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence

from counterpoint.engine.base import Task
from counterpoint.engine.lane import Lane, extend_all
from counterpoint.errors import GenerationError
from counterpoint.sampling.batch import Draw

Steps = Generator[Sequence[Lane] | Draw, None, None]


class Job(Task, ABC):
    """An algorithm written as a generator: it yields lanes, and resumes when they have caught up.

    It may also yield a `Draw`, and resumes when that is made. It never sees batching, chunking or preemption.
    """

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.lanes = list(lanes)
        self.waiting_on: Sequence[Lane] = ()
        self.draw: Draw | None = None
        self.runs_alone = False
        self.reuses_prefix = False
        self.load = 1
        """How many jobs are running."""
        self.drafted = self.accepted = 0
        self.owned = list(lanes)
        self._steps = self.steps()

    @abstractmethod
    def steps(self) -> Steps: ...

    def behind(self) -> list[Lane]:
        """The lanes to feed now. Origins go first, so that their forks can share them."""
        lanes = [lane for lane in self.waiting_on if lane.uncached and not lane.follows]
        origins = [lane.origin for lane in lanes if lane.origin and not lane.cache and lane.origin.uncached]
        return list(dict.fromkeys(origins)) or lanes

    def on_errand(self) -> bool:
        """Whether it waits only on models other than the main one."""
        runners = {lane.runner for lane in self.behind()}
        return bool(runners) and self.lanes[0].runner not in runners

    def advance(self) -> None:
        """Runs the algorithm until it needs the model again, or a draw, or ends."""
        try:
            while self._caught_up() and (self.draw is None or self.draw.made):
                self.draw = None
                need = next(self._steps)
                self.waiting_on, self.draw = ((), need) if isinstance(need, Draw) else (need, None)
        except StopIteration:
            self.finish()
        except Exception as error:
            self.finish(error)
        except BaseException:
            self.finish(GenerationError("The request was interrupted."))
            raise

    def _caught_up(self) -> bool:
        return not any(lane.uncached for lane in self.waiting_on)

    def finish(self, error: Exception | None = None) -> None:
        """The caches of a job that ran to its end stay, for the scheduler to keep or free."""
        self._steps.close()
        if error or self.cancelled:
            self.release()
        self.waiting_on, self.draw = (), None
        self.error = error
        self.done = True

    def release(self) -> None:
        for lane in self.owned:
            lane.release()

    def _fork(self, lanes: Sequence[Lane], tokens: Sequence[int], origins: Sequence[Lane]) -> list[Lane]:
        forks = extend_all(lanes, tokens, origins)
        self.owned += forks
        return forks

    def _drop(self, lanes: Iterable[Lane]) -> None:
        for lane in lanes:
            lane.release()
            self.owned.remove(lane)
