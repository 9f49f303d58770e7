"""Computes a model's outputs once, when several jobs ask the same of it.

Methods that are compared on one text mostly ask the same: when scoring always, and when writing until their
answers part. A lane that is answered from here gains no cache, and takes one from a prefix when it needs it.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from counterpoint.engine.jobs.base import Job
from counterpoint.engine.lane import Lane
from counterpoint.runners.base import Output


class Recall:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._outputs: OrderedDict[Hashable, Output] = OrderedDict()  # oldest first
        self._size = 0
        self._claimed: set[Hashable] = set()

    def begin_step(self, running: Iterable[Job]) -> None:
        self._claimed.clear()
        for job in running:
            self.assign(job)

    def assign(self, job: Job) -> None:
        """The first lane to ask something computes it, and later ones wait for that."""
        for lane, question in self._questions(job):
            if question in self._outputs:
                lane.recall(self._outputs[question])
            else:
                lane.follows = question in self._claimed
                self._claimed.add(question)

    def answer(self, job: Job) -> bool:
        """Returns whether it answered any lane."""
        known = [(lane, question) for lane, question in self._questions(job) if question in self._outputs]
        for lane, question in known:
            lane.recall(self._outputs[question])
        return bool(known)

    def keep(self, lane: Lane) -> None:
        if not self.limit or lane.uncached or (question := lane.question) is None:
            return
        if question not in self._outputs:
            self._outputs[question] = output = lane.peek()
            self._size += output.size

    def trim(self, limit: int) -> None:
        while self._size > limit:
            self._size -= self._outputs.popitem(last=False)[1].size

    def _questions(self, job: Job) -> list[tuple[Lane, Hashable]]:
        # A lane that lends its cache has to have one.
        if not self.limit or any(lane.lender for lane in job.lanes):
            return []
        asking = (lane for lane in job.waiting_on if lane.uncached)
        return [(lane, question) for lane in asking if (question := lane.question) is not None]
