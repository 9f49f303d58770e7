"""The unit of work that the engine admits, preempts and retires."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from counterpoint.engine.base import BaseJob, H
from counterpoint.engine.lane import Lane, extend_all
from counterpoint.errors import GenerationError
from counterpoint.sampling.batch import DeviceRequest

Need = Sequence[Lane] | Sequence[DeviceRequest] | DeviceRequest
"""What a job waits for: the model's outputs on these lanes, or the answers to these requests."""
Steps = Generator[Need, None, None]


class Job(BaseJob[H], ABC):
    """An algorithm written as a generator, which yields what it needs and resumes when it has that.

    It never sees batching, chunking or preemption.
    """

    def __init__(self, lanes: Sequence[Lane], output: H) -> None:
        """`lanes` has one for each branch, the main one first."""
        super().__init__(output)
        self.lanes = list(lanes)
        self.live_lanes = list(lanes)
        """Every lane whose cache this job must free, forks included."""
        self.waiting_on: Sequence[Lane] = ()
        self.device_requests: Sequence[DeviceRequest] = ()
        self.runs_alone = False
        self.has_run = False
        """Whether the model has given it any output yet."""
        self.reuses_prefix = False
        self.batch_size = 1
        """How many jobs are running, which decides whether a draft pays."""
        self.drafted = self.accepted = 0
        self._steps = self.steps()

    @abstractmethod
    def steps(self) -> Steps:
        """The algorithm. It leaves its result in `output`."""

    def lanes_to_feed(self) -> list[Lane]:
        """The lanes that the model must read next. Origins go first, so that their forks can share them."""
        lanes = [lane for lane in self.waiting_on if lane.uncached and not lane.waits_for_shared_output]
        origins = [lane.origin for lane in lanes if lane.origin and not lane.cache and lane.origin.uncached]
        return list(dict.fromkeys(origins)) or lanes

    def waits_only_on_auxiliary_model(self) -> bool:
        """Whether it needs a second model, such as an amateur, and not the main one."""
        runners = {lane.runner for lane in self.lanes_to_feed()}
        return bool(runners and self.lanes) and self.lanes[0].runner not in runners

    def advance(self) -> None:
        """Runs the algorithm until it needs the model or the sampler again, or ends."""
        try:
            while self._has_what_it_needs():
                self.has_run |= bool(self.waiting_on)
                self.device_requests = ()
                need = next(self._steps)
                needs = need if isinstance(need, Sequence) else [need]
                self.waiting_on = [item for item in needs if isinstance(item, Lane)]
                self.device_requests = [item for item in needs if not isinstance(item, Lane)]
        except StopIteration:
            self.finish()
        except Exception as error:
            self.finish(error)
        except BaseException:
            self.finish(GenerationError("The request was interrupted."))
            raise

    def finish(self, error: Exception | None = None) -> None:
        """Ends the job. If it ran to its end its caches stay, for the scheduler to keep or free."""
        self._steps.close()
        if error or self.output.cancelled:
            self.release()
        self.waiting_on = self.device_requests = ()
        self.output.finish(error)

    def release(self) -> None:
        """Frees every cache. The job can still go on, and then computes them again."""
        for lane in self.live_lanes:
            lane.release()

    def drop(self, lanes: Iterable[Lane]) -> None:
        """Frees lanes that it has no further use for."""
        for lane in lanes:
            lane.release()
            self.live_lanes.remove(lane)

    def _has_what_it_needs(self) -> bool:
        is_answered = all(request.answered for request in self.device_requests)
        return is_answered and not any(lane.uncached for lane in self.waiting_on)

    def _fork(self, lanes: Sequence[Lane], tokens: Sequence[int], origins: Sequence[Lane]) -> list[Lane]:
        forks = extend_all(lanes, tokens, origins)
        self.live_lanes += forks
        return forks


AnyJob = Job[Any]
