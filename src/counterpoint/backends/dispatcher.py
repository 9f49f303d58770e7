"""Takes a request through the planner and a backend to the engine."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from counterpoint.backends.base import Backend
from counterpoint.completion import Check, Score
from counterpoint.engine.background import BackgroundStepper
from counterpoint.engine.base import BaseJob
from counterpoint.output.handle import OutputHandle, TextHandle
from counterpoint.output.stream import AsyncStream
from counterpoint.planning.planner import Planner
from counterpoint.request import CheckRequest, Request, TokenQuery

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

    def run_each(
        self, plan: Callable[[Any], BaseJob[OutputHandle[T]]], items: Iterable[Any]
    ) -> Iterator[T | Exception]:
        """Runs the job that `plan` makes of each item. Yields each result or error, in order."""

        def job_or_error(item: Any) -> BaseJob[OutputHandle[T]] | Exception:
            try:
                return plan(item)
            except Exception as error:
                return error

        jobs = self.engine.run_in_order(map(job_or_error, items))
        return (job if isinstance(job, Exception) else job.output.outcome() for job in jobs)

    async def start_streams(
        self, request: Request, samples: int = 1, fill_up_to: int | None = None
    ) -> list[AsyncStream]:
        """Plans a request away from the event loop, and starts its samples in the background."""
        if self.stepper.failure:
            raise self.stepper.failure
        plan = partial(self.text_jobs, request, streamed=True, samples=samples, fill_up_to=fill_up_to)
        jobs = await asyncio.get_running_loop().run_in_executor(self._planning_threads, plan)
        return [self.stepper.submit(job) for job in jobs]

    async def check(self, item: CheckRequest) -> Check:
        """Plans a check away from the event loop, and runs it in the background."""
        if self.stepper.failure:
            raise self.stepper.failure
        plan = partial(self.backend.checker.job, item)
        job = await asyncio.get_running_loop().run_in_executor(self._planning_threads, plan)
        return await self.stepper.result_of(job)

    def close(self) -> None:
        """Fails every unfinished request, and frees the caches."""
        self.stepper.stop()
        self._planning_threads.shutdown(wait=False)
        self.engine.close()
