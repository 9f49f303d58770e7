"""Computes a model's outputs once, when several jobs ask the same of it.

Methods that are compared on one text mostly ask the same: when scoring always, and when writing until their
answers part. A lane that is answered from here gains no cache, and takes one from a prefix when it needs it.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from counterpoint.engine.jobs.base import AnyJob
from counterpoint.engine.lane import Lane
from counterpoint.runners.base import Output


class LogitsCache:
    """The latest outputs, up to `limit` bytes. With a limit of 0 it does nothing."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._outputs: OrderedDict[Hashable, Output] = OrderedDict()  # oldest first
        self._size = 0
        self._claimed: set[Hashable] = set()

    def begin_step(self, running: Iterable[AnyJob]) -> None:
        """Decides afresh which lanes compute, and which wait for another."""
        self._claimed.clear()
        for job in running:
            self.assign(job)

    def assign(self, job: AnyJob) -> None:
        """The first lane to ask something computes it, and later ones wait for that."""
        for lane, key in self._wanted(job):
            if key in self._outputs:
                lane.receive_cached(self._outputs[key])
            else:
                lane.waits_for_shared_output = key in self._claimed
                self._claimed.add(key)

    def serve(self, job: AnyJob) -> bool:
        """Gives a job's lanes the outputs that are here. Returns whether there were any."""
        known = [(lane, key) for lane, key in self._wanted(job) if key in self._outputs]
        for lane, key in known:
            lane.receive_cached(self._outputs[key])
        return bool(known)

    def keep(self, lane: Lane) -> None:
        """Stores the outputs of a lane that has just caught up."""
        if not self.limit or lane.uncached:
            return
        key = lane.output_key
        if key is not None and key not in self._outputs:
            self._outputs[key] = output = lane.peek()
            self._size += output.size

    def trim(self, limit: int) -> None:
        """Drops the oldest outputs until the rest fit in `limit` bytes."""
        while self._size > limit:
            self._size -= self._outputs.popitem(last=False)[1].size

    def _wanted(self, job: AnyJob) -> list[tuple[Lane, Hashable]]:
        # A lane that lends its cache has to have one.
        if not self.limit or any(lane.lender for lane in job.lanes):
            return []
        keyed = [(lane, lane.output_key) for lane in job.waiting_on if lane.uncached]
        return [(lane, key) for lane, key in keyed if key is not None]
