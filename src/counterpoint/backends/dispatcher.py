"""Takes a request through the planner and a backend to the engine."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from counterpoint.backends.base import Backend
from counterpoint.completion import Score
from counterpoint.engine.background import BackgroundStepper
from counterpoint.engine.base import BaseJob
from counterpoint.output.handle import OutputHandle, TextHandle
from counterpoint.output.stream import AsyncStream
from counterpoint.planning.planner import Planner
from counterpoint.request import Request, TokenQuery

T = TypeVar("T")


class Dispatcher:
    """Holds a backend, its planner and the threads for async calls, so that `LLM.close` frees them all."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.engine = backend.engine
        self.planner = Planner(backend)
        self.stepper = BackgroundStepper(backend.engine)
        # Threads of its own, so that an event loop's other work does not queue behind long prompts.
        self._planning_threads = ThreadPoolExecutor(thread_name_prefix="planner")

    def text_jobs(
        self, request: Request, *, streamed: bool, samples: int = 1, fill_up_to: int | None = None
    ) -> list[BaseJob[TextHandle]]:
        """A job for each sample of a request. None is queued yet."""
        plans = self.planner.plan_generation(request, samples, fill_up_to)
        return [self.backend.generation_job(plan, streamed) for plan in plans]

    def scoring_job(
        self, request: Request, continuations: Sequence[str] | TokenQuery, mask_floor: float | None
    ) -> BaseJob[OutputHandle[list[Score]]]:
        """A job that scores continuations after a request's prompt. It is not queued yet."""
        return self.backend.scoring_job(self.planner.plan_scoring(request, continuations, mask_floor))

    def run(self, job: BaseJob[OutputHandle[T]]) -> T:
        """Steps the engine until the job ends. Returns its result, or raises its error."""
        (finished,) = self.engine.run_in_order([job])
        outcome = finished.output.outcome()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def start_streams(
        self, request: Request, samples: int = 1, fill_up_to: int | None = None
    ) -> list[AsyncStream]:
        """Plans a request away from the event loop, and starts its samples in the background."""
        if self.stepper.failure:
            raise self.stepper.failure
        plan = partial(self.text_jobs, request, streamed=True, samples=samples, fill_up_to=fill_up_to)
        jobs = await asyncio.get_running_loop().run_in_executor(self._planning_threads, plan)
        return [self.stepper.submit(job) for job in jobs]

    def close(self) -> None:
        """Fails every unfinished request, and frees the caches."""
        self.stepper.stop()
        self._planning_threads.shutdown(wait=False)
        self.engine.close()
