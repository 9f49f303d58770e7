"""The step loop: schedule, run one pass for each model, let each job that has caught up go on."""

import threading
from collections import defaultdict

import torch

from counterpoint.engine.base import Loop
from counterpoint.engine.jobs.base import Job
from counterpoint.engine.scheduler import Scheduler, Work
from counterpoint.errors import GenerationError, first_line
from counterpoint.runners.base import Runner
from counterpoint.sampling.batch import resolve


class Engine(Loop):
    def __init__(
        self, max_batch: int, max_step_tokens: int, prefix_memory: int, output_memory: int = 0
    ) -> None:
        self.scheduler = Scheduler(max_batch, max_step_tokens, prefix_memory, output_memory)
        self.max_batch = max_batch
        self._lock = threading.Lock()

    def add(self, job: Job) -> None:
        # No lock, which a thread that steps without pause would keep for long. Appending is atomic.
        self.scheduler.waiting.append(job)

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        # Never waits: the garbage collector can close a stream from inside a step.
        if self._lock.acquire(blocking=False):
            try:
                self.scheduler.retire()
            finally:
                self._lock.release()

    def clear_prefixes(self) -> None:
        with self._lock:
            self.scheduler.recall.trim(0)
            while self.scheduler.prefixes.evict():
                pass

    def step(self) -> None:
        with self._lock, torch.inference_mode():
            try:
                self._step()
            except BaseException:
                # Ctrl-C can land between a pass and its bookkeeping. Other callers' jobs recompute.
                for job in self.scheduler.running:
                    job.release()
                raise
            finally:
                self.scheduler.retire()

    def _step(self) -> None:
        self.scheduler.retire()
        passes: dict[tuple[Runner, Job | None], list[Work]] = defaultdict(list)
        for work in self.scheduler.plan():
            passes[work.lane.runner, work.job if work.job.runs_alone else None].append(work)
        spoiled: set[Job] = set()
        for (runner, _), batch in passes.items():
            if batch := [work for work in batch if work.job not in spoiled]:
                spoiled |= self._run(runner, batch)
        jobs = [job for job in self.scheduler.running if not job.done]
        recall = self.scheduler.recall
        while jobs:
            for job in jobs:
                job.advance()
            jobs = [job for job in jobs if job.draw or recall.answer(job)]
            resolve([job.draw for job in jobs if job.draw])
        recall.trim(recall.limit)

    def _run(self, runner: Runner, batch: list[Work]) -> set[Job]:
        """Returns the jobs whose caches a failure has spoiled."""
        try:
            outputs = runner.run([work.feed for work in batch])
        except Exception as cause:
            jobs = {work.job for work in batch}
            for job in jobs:
                if len(jobs) == 1:
                    error = GenerationError(f"The model failed: {type(cause).__name__}: {first_line(cause)}")
                    error.__cause__ = cause
                    job.finish(error)
                else:
                    # Which job is at fault is unknown, so each is tried again in passes of its own.
                    job.release()
                    job.runs_alone = True
            return jobs
        for work, output in zip(batch, outputs, strict=True):
            work.lane.receive(output)
            self.scheduler.recall.keep(work.lane)
        return set()
