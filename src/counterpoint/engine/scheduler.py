"""Decides which jobs hold memory, and which tokens are fed in the next step. It touches no tensor."""

from collections import deque
from typing import NamedTuple

from counterpoint.engine.jobs.base import Job
from counterpoint.engine.lane import Lane
from counterpoint.engine.logits_cache import Recall
from counterpoint.engine.prefix_cache import WORTH_REUSING, PrefixStore, shared_length
from counterpoint.errors import InputError
from counterpoint.runners.base import Feed

# A lane sits out a step if another is computing at least this many of its tokens.
WORTH_WAITING = 32


class Work(NamedTuple):
    job: Job
    lane: Lane
    feed: Feed


class Scheduler:
    def __init__(
        self, max_batch: int, max_step_tokens: int, prefix_memory: int, output_memory: int = 0
    ) -> None:
        self.max_batch = max_batch
        self.max_step_tokens = max_step_tokens
        self.prefixes = PrefixStore(prefix_memory)
        self.recall = Recall(output_memory)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # oldest first
        self.preemptions = 0
        self.tokens_reused = self.drafted = self.accepted = 0
        self._full = False

    def plan(self) -> list[Work]:
        self.recall.begin_step(self.running)
        self._make_room()
        work: list[Work] = []
        allowance = self.max_step_tokens
        # Jobs that wait only on a second model go alone, so that all then share the main model's pass.
        errands = [job for job in self.running if job.on_errand()]
        # Short needs go first, so that a long prompt does not stall the answers being streamed.
        for job in sorted(
            errands or self.running, key=lambda job: sum(lane.uncached for lane in job.behind())
        ):
            allowance -= self._feed(job, allowance, work)
        while allowance > 0 and not errands and (admitted := self._admit()):
            allowance -= self._feed(admitted, allowance, work)
        for job in self.running:
            job.load = len(self.running)
        return work

    def retire(self) -> None:
        # A copy, because other threads append.
        for job in (job for job in list(self.waiting) if job.cancelled):
            self.waiting.remove(job)
            job.finish()
        for job in self.running:
            if job.cancelled and not job.done:
                job.finish()
            if job.done:
                self.drafted += job.drafted
                self.accepted += job.accepted
                self.prefixes.keep(job.owned)
                job.release()
                self._full = False
        self.running = [job for job in self.running if not job.done]

    def _make_room(self) -> None:
        """Older jobs take memory from younger ones, so the oldest always gets on."""
        index = 0
        while index < len(self.running):
            job = self.running[index]
            if self._reserve(job):
                index += 1
            elif len(self.running) > 1:
                youngest = self.running.pop()
                youngest.release()
                self.waiting.appendleft(youngest)
                self.preemptions += 1
                # Until a job ends, one that is let in would only be preempted again.
                self._full = True
            elif job.reuses_prefix:
                # A prefix can hold on to more memory than the part that is used of it.
                job.release()
                job.reuses_prefix = False
            else:
                self.running.pop().finish(_cannot_fit())

    def _admit(self) -> Job | None:
        while self.waiting and len(self.running) < self.max_batch and not (self._full and self.running):
            job = self.waiting[0]
            if job.cancelled:
                job.finish()
            else:
                job.load = min(len(self.running) + len(self.waiting), self.max_batch)
                job.advance()
                self.recall.assign(job)
            if not job.done:
                if self._reserve(job):
                    self.running.append(self.waiting.popleft())
                    self._full = False
                    return job
                job.release()
                if self.running:
                    return None
                job.finish(_cannot_fit())
            self.waiting.popleft()
        return None

    def _reserve(self, job: Job) -> bool:
        lanes = job.behind()
        for lane in lanes:
            if lane.cache is None and lane.origin is None:
                self._reuse(job, lane)
            while not lane.reserve():
                if not self.prefixes.evict():
                    return False
        # Reuse can catch an origin up at once, and then it is its forks' turn.
        return job.behind() == lanes or self._reserve(job)

    def _feed(self, job: Job, allowance: int, work: list[Work]) -> int:
        """Lanes go in order and each is finished before the next, so a lender is ahead of its borrower."""
        used = 0
        idle: list[Lane] = []
        for lane in job.behind():
            if used >= allowance:
                break
            if (self._reuse(job, lane) and not lane.reserve()) or lane.lender in idle or _waits(lane, work):
                idle.append(lane)
            elif lane.uncached:
                work.append(Work(job, lane, lane.next_feed(allowance - used)))
                used += len(work[-1].feed.tokens)
        return used

    def _reuse(self, job: Job, lane: Lane) -> bool:
        """Swaps the lane's cache for a fork of a longer one, if there is any."""
        least = lane.cached + WORTH_REUSING
        if lane.reusable < least:
            return False
        donors = [*self.prefixes.entries[::-1], *(own for other in self.running for own in other.owned)]
        offers = [(min(shared_length(lane, own), own.cached), own) for own in donors if own.cached >= least]
        length, donor = max(offers, key=lambda offer: offer[0], default=(0, lane))
        if length < least:
            return False
        self.tokens_reused += length - lane.cached
        lane.adopt(donor, length)
        self.prefixes.touch(donor)
        job.reuses_prefix |= donor not in job.owned
        return True


def _waits(lane: Lane, work: list[Work]) -> bool:
    least = lane.cached + WORTH_WAITING
    return lane.reusable >= least and any(shared_length(lane, other.lane) >= least for other in work)


def _cannot_fit() -> InputError:
    return InputError(
        "This request needs more KV memory than there is, even alone. Raise --kv-memory (kv_memory in "
        "Python), or ask for fewer tokens, beams or candidates."
    )
