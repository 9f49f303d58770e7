"""Decides which jobs hold memory, and which tokens are fed in the next step. It touches no tensor."""

from collections import deque
from typing import NamedTuple

from counterpoint.engine.job import Job
from counterpoint.engine.lane import Lane
from counterpoint.errors import InputError
from counterpoint.models.runner import Feed


class Work(NamedTuple):
    job: Job
    lane: Lane
    feed: Feed


class Scheduler:
    def __init__(self, max_batch: int, max_step_tokens: int) -> None:
        self.max_batch = max_batch
        self.max_step_tokens = max_step_tokens
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # oldest first
        self.preemptions = 0
        self._full = False

    def plan(self) -> list[Work]:
        self._make_room()
        work: list[Work] = []
        allowance = self.max_step_tokens
        # Short needs go first, so that a long prompt does not stall the answers being streamed.
        for job in sorted(self.running, key=lambda job: sum(lane.uncached for lane in job.behind())):
            allowance -= self._feed(job, allowance, work)
        while allowance > 0 and (admitted := self._admit()):
            allowance -= self._feed(admitted, allowance, work)
        return work

    def retire(self) -> None:
        for job in self.running:
            if job.cancelled and not job.done:
                job.finish()
        running = [job for job in self.running if not job.done]
        if len(running) < len(self.running):
            self.running, self._full = running, False

    def _make_room(self) -> None:
        """Older jobs take memory from younger ones, so the oldest always gets on."""
        index = 0
        while index < len(self.running):
            job = self.running[index]
            if _reserve(job):
                index += 1
            elif len(self.running) == 1:
                self.running.pop().finish(_cannot_fit())
            else:
                youngest = self.running.pop()
                youngest.release()
                self.waiting.appendleft(youngest)
                self.preemptions += 1
                # Until a job ends, one that is let in would only be preempted again.
                self._full = True

    def _admit(self) -> Job | None:
        while self.waiting and len(self.running) < self.max_batch and not (self._full and self.running):
            job = self.waiting[0]
            if job.cancelled:
                job.finish()
            else:
                job.advance()
            if not job.done:
                if _reserve(job):
                    self.running.append(self.waiting.popleft())
                    self._full = False
                    return job
                job.release()
                if self.running:
                    return None
                job.finish(_cannot_fit())
            self.waiting.popleft()
        return None

    @staticmethod
    def _feed(job: Job, allowance: int, work: list[Work]) -> int:
        """Lanes go in order and each is finished before the next, so a lender is ahead of its borrower."""
        used = 0
        for lane in job.behind():
            if used >= allowance:
                break
            feed = lane.next_feed(allowance - used)
            work.append(Work(job, lane, feed))
            used += len(feed.tokens)
        return used


def _reserve(job: Job) -> bool:
    return all(lane.reserve() for lane in job.behind())


def _cannot_fit() -> InputError:
    return InputError(
        "This request needs more KV memory than there is, even alone. Raise --kv-memory (kv_memory in "
        "Python), or ask for fewer tokens, beams or candidates."
    )
