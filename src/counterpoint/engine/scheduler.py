"""Decides which jobs hold memory, and which tokens are fed in the next step. It touches no tensor."""

from collections import deque
from typing import NamedTuple

from counterpoint.engine.jobs.base import AnyJob
from counterpoint.engine.lane import Lane
from counterpoint.engine.logits_cache import LogitsCache
from counterpoint.engine.prefix_cache import WORTH_REUSING, PrefixCache, shared_length
from counterpoint.engine.speculation import MAX_DRAFT
from counterpoint.errors import InputError
from counterpoint.runners.base import Feed

# A lane sits out a step if another is computing at least this many of its tokens.
WORTH_WAITING = 32


class ScheduledFeed(NamedTuple):
    """The tokens that one lane of one job feeds in this step."""

    job: AnyJob
    lane: Lane
    feed: Feed


class Scheduler:
    """Holds the waiting and the running jobs. The arguments are those of `EngineConfig`."""

    def __init__(self, max_batch: int, max_step_tokens: int, prefix_memory: int, output_memory: int) -> None:
        self.max_batch = max_batch
        self.max_step_tokens = max_step_tokens
        self.prefixes = PrefixCache(prefix_memory)
        self.logits_cache = LogitsCache(output_memory)
        self.waiting: deque[AnyJob] = deque()
        self.running: list[AnyJob] = []  # oldest first
        self.preemptions = 0
        self.tokens_reused = self.drafted = self.accepted = 0
        self._admission_paused = False

    def schedule(self) -> list[ScheduledFeed]:
        """Makes room for the running jobs, admits what else fits, and returns what to feed."""
        self.logits_cache.begin_step(self.running)
        self._slide_windows()
        self._make_room()
        work: list[ScheduledFeed] = []
        allowance = self.max_step_tokens
        # Jobs that wait only on a second model go alone, so that all then share the main model's pass.
        auxiliary = [job for job in self.running if job.waits_only_on_auxiliary_model()]
        # Short needs go first, so that a long prompt does not stall the answers being streamed.
        for job in sorted(auxiliary or self.running, key=_tokens_to_feed):
            allowance -= self._feed(job, allowance, work)
        while allowance > 0 and not auxiliary:
            admitted = self._admit()
            if admitted is None:
                break
            allowance -= self._feed(admitted, allowance, work)
        for job in self.running:
            job.batch_size = len(self.running)
        return work

    def retire(self) -> None:
        """Ends the cancelled jobs, and keeps or frees the caches of all that have ended."""
        # A copy, because other threads append.
        for job in list(self.waiting):
            if job.output.cancelled:
                self.waiting.remove(job)
                job.finish()
        for job in self.running:
            if job.output.cancelled and not job.output.done:
                job.finish()
            if job.output.done:
                self.drafted += job.drafted
                self.accepted += job.accepted
                self.prefixes.keep(job.live_lanes, job)
                job.release()
                self._admission_paused = False
        self.running = [job for job in self.running if not job.output.done]
        self.prefixes.disown(set(self.running))

    def fail_all(self, error: Exception) -> None:
        """Ends every waiting and running job with this error."""
        while self.waiting:
            self.waiting.popleft().finish(error)
        for job in self.running:
            if not job.output.done:
                job.finish(error)

    def clear_caches(self) -> None:
        """Empties the prefix cache and the logits cache."""
        self.logits_cache.trim(0)
        while self.prefixes.evict():
            pass

    def _slide_windows(self) -> None:
        """Leaves each running lane only its windows, and what it takes to wind a draft back."""
        lanes = [(job, lane) for job in self.running for lane in job.live_lanes if lane.runner.has_windows]
        # This is the last moment at which a lane can start from the chunk that another has just read.
        for job, lane in lanes:
            if lane.origin is None and lane in job.lanes_to_feed():
                self._reuse(job, lane)
        has_slid = False
        for job, lane in lanes:
            length = lane.settled - MAX_DRAFT
            if lane.cache and lane.cache.can_slide(length):
                self.prefixes.keep_prompt(lane, job)
                lane.cache.slide(length)
                has_slid = True
        if has_slid:
            self.prefixes.trim()

    def _make_room(self) -> None:
        """Older jobs take memory from younger ones, so the oldest always gets on."""
        index = 0
        while index < len(self.running):
            job = self.running[index]
            if self._reserve(job):
                index += 1
            elif len(self.running) > 1:
                # Ctrl-C can land in a release, so the job is in a queue meanwhile.
                self.running[-1].release()
                self.waiting.appendleft(self.running.pop())
                self.preemptions += 1
                # Until a job ends, one that is let in would only be preempted again.
                self._admission_paused = True
            elif job.reuses_prefix:
                # A prefix can hold on to more memory than the part that is used of it.
                job.release()
                job.reuses_prefix = False
            else:
                job.finish(_cannot_fit())
                self.running.pop()

    def _admit(self) -> AnyJob | None:
        """Starts the oldest waiting job, if the batch and the KV budget have room for it."""
        while (
            self.waiting
            and len(self.running) < self.max_batch
            and not (self._admission_paused and self.running)
        ):
            job = self.waiting[0]
            if job.output.cancelled:
                job.finish()
            else:
                job.batch_size = min(len(self.running) + len(self.waiting), self.max_batch)
                job.advance()
                self.logits_cache.assign(job)
            if not job.output.done:
                reused = self.tokens_reused, job.output.cached_tokens
                if self._reserve(job):
                    self.running.append(self.waiting.popleft())
                    self._admission_paused = False
                    return job
                job.release()
                self.tokens_reused, job.output.cached_tokens = reused
                if self.running:
                    self._admission_paused = True
                    return None
                job.finish(_cannot_fit())
            self.waiting.popleft()
        return None

    def _reserve(self, job: AnyJob) -> bool:
        """Takes KV memory for the lanes that are fed next, from the prefix cache if need be."""
        lanes = job.lanes_to_feed()
        for lane in lanes:
            if lane.cache is None and lane.origin is None:
                self._reuse(job, lane)
            while not lane.reserve():
                if not self.prefixes.evict():
                    return False
        # Reuse can catch an origin up at once, and then it is its forks' turn.
        return job.lanes_to_feed() == lanes or self._reserve(job)

    def _feed(self, job: AnyJob, allowance: int, work: list[ScheduledFeed]) -> int:
        """Adds a job's feeds to `work`, and returns how many tokens they hold.

        Lanes go in order and each is finished before the next, so a lender is ahead of its borrower.
        """
        used = 0
        idle: list[Lane] = []
        for lane in job.lanes_to_feed():
            if used >= allowance:
                break
            has_no_room = self._reuse(job, lane) and not lane.reserve()
            if has_no_room or lane.lender in idle or _prefix_is_being_computed(lane, work):
                idle.append(lane)
            elif lane.uncached:
                work.append(ScheduledFeed(job, lane, lane.next_feed(allowance - used)))
                used += len(work[-1].feed.tokens)
                if len(work[-1].feed.tokens) < lane.uncached:  # a runner may take less than is allowed
                    idle.append(lane)
        return used

    def _reuse(self, job: AnyJob, lane: Lane) -> bool:
        """Swaps the lane's cache for a fork of a longer one, if there is any."""
        least = lane.cached + WORTH_REUSING
        if lane.reusable < least:
            return False
        length, donor = self._longest_prefix(lane, least)
        if length < least:
            return False
        cached_before = lane.cached
        lane.adopt(donor, length)
        gained = lane.cached - cached_before
        self.tokens_reused += gained
        # After a preemption, or while citing, a job reuses more than its prompt.
        if job.lanes and lane is job.lanes[0] and donor not in job.live_lanes and not job.has_run:
            # A job that was preempted in its prompt has lost what it reused before.
            job.output.cached_tokens = min(job.output.cached_tokens, cached_before) + gained
        self.prefixes.touch(donor)
        job.reuses_prefix |= donor not in job.live_lanes
        return True

    def _longest_prefix(self, lane: Lane, least: int) -> tuple[int, Lane]:
        """The most tokens that a finished or running lane can give this one, and which lane that is."""
        others = self.prefixes.candidates(lane)
        for job in self.running:
            others += job.live_lanes
        longest, donor = 0, lane
        for other in others:
            length = min(shared_length(lane, other), other.cached) if other.cached >= least else 0
            if length > longest:
                longest, donor = length, other
        return longest, donor


def _tokens_to_feed(job: AnyJob) -> int:
    return sum(lane.uncached for lane in job.lanes_to_feed())


def _prefix_is_being_computed(lane: Lane, work: list[ScheduledFeed]) -> bool:
    least = lane.cached + WORTH_WAITING
    return lane.reusable >= least and any(shared_length(lane, other.lane) >= least for other in work)


def _cannot_fit() -> InputError:
    return InputError(
        "This request needs more KV memory than there is, even alone. Raise --kv-memory (kv_memory in "
        "Python), or ask for fewer tokens, beams or candidates."
    )
