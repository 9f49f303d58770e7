"""The step loop: schedule, run one pass for each model, and let each job that has caught up go on."""

from collections import defaultdict

import torch

from counterpoint.engine.base import Engine, engine_closed
from counterpoint.engine.jobs.base import AnyJob
from counterpoint.engine.scheduler import ScheduledFeed, Scheduler
from counterpoint.errors import GenerationError, first_line
from counterpoint.runners.base import Runner
from counterpoint.sampling.batch import read_once

# One for what the rules need on the host, and one for their results.
READS_IN_A_STEP = 2


class BuiltinEngine(Engine):
    """Runs jobs on runners in this process."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler.max_batch)
        self.scheduler = scheduler
        self._closed = False

    def add(self, job: AnyJob) -> None:
        """Puts a job at the end of the queue."""
        # No lock, which a thread that steps without pause would keep for long. Appending is atomic.
        self.scheduler.waiting.append(job)

    def clear_prefixes(self) -> None:
        """Empties the prefix cache and the logits cache."""
        with self.lock:
            self.scheduler.clear_caches()

    def close(self) -> None:
        """Fails every job, also any that is added later, and frees all caches."""
        self._closed = True
        self._retire_unless_stepping()

    def step(self) -> None:
        """Schedules, runs each model once, and lets the jobs go on."""
        with self.lock, torch.inference_mode():
            try:
                self._retire()
                self._run_models(self.scheduler.schedule())
                self._advance_jobs()
            except BaseException:
                # Ctrl-C can land between a pass and its bookkeeping. Other callers' jobs recompute.
                for job in self.scheduler.running:
                    job.release()
                raise
            finally:
                self._retire()

    def _retire(self) -> None:
        if self._closed:
            self.scheduler.fail_all(engine_closed())
            self.scheduler.clear_caches()
        self.scheduler.retire()

    def _run_models(self, scheduled: list[ScheduledFeed]) -> None:
        """One pass for each model, and a separate one for each job that must run alone."""
        passes: dict[tuple[Runner, AnyJob | None], list[ScheduledFeed]] = defaultdict(list)
        for item in scheduled:
            passes[item.lane.runner, item.job if item.job.runs_alone else None].append(item)
        spoiled: set[AnyJob] = set()
        for (runner, _), batch in passes.items():
            sound = [item for item in batch if item.job not in spoiled]
            if sound:
                spoiled |= self._run_pass(runner, sound)

    def _run_pass(self, runner: Runner, batch: list[ScheduledFeed]) -> set[AnyJob]:
        """Returns the jobs whose caches a failure has spoiled."""
        try:
            outputs = runner.run([item.feed for item in batch])
        except Exception as cause:
            jobs = {item.job for item in batch}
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
        for item, output in zip(batch, outputs, strict=True):
            item.lane.receive(output)
            self.scheduler.logits_cache.keep(item.lane)
        return set()

    def _advance_jobs(self) -> None:
        """Lets jobs go on, and samples for all of them together, until each needs the model again."""
        jobs = [job for job in self.scheduler.running if not job.output.done]
        logits_cache = self.scheduler.logits_cache
        reads = 0
        while jobs:
            for job in jobs:
                job.advance()
            # Only a job that the logits cache serves, or whose rule has failed, can want more. It can wait.
            if reads == READS_IN_A_STEP:
                break
            jobs = [job for job in jobs if job.device_requests or logits_cache.serve(job)]
            reads += read_once([request for job in jobs for request in job.device_requests])
        logits_cache.trim(logits_cache.limit)
