"""The packed runner's keys and values: contiguous segments that forks share."""

from __future__ import annotations

from typing import Self

from torch import Tensor

from counterpoint.runners.base import Cache, Runner

GROWTH = 32
# A fork copies a shared last segment shorter than this. Otherwise beams would gain a segment each step.
COPY_BELOW = 64
# Attention pays for each segment, and a conversation would gain one each turn.
MAX_SEGMENTS = 4


def capacity_for(tokens: int) -> int:
    """Round a number of tokens up to the size in which segments grow."""
    return -(-tokens // GROWTH) * GROWTH


class Segment:
    """The keys and values of consecutive positions from `start`, with room for `capacity` of them.

    Only one cache adds to a segment, and never below `shared_until`, where its forks read.
    """

    def __init__(self, start: int, capacity: int) -> None:
        self.start = start
        self.capacity = capacity
        self.size = 0
        self.owners = 1
        self.shared_until = 0
        self.layers: dict[int, Tensor] = {}  # each [2, kv heads, capacity, head size]: keys, then values

    def write(self, layer: int, position: int, entries: Tensor) -> None:
        """Store `entries` [2, kv heads, tokens, head size] from `position` of the text on."""
        if layer not in self.layers:
            self.layers[layer] = entries.new_empty(*entries.shape[:2], self.capacity, entries.shape[3])
        self.layers[layer].narrow(2, position - self.start, entries.shape[2]).copy_(entries)

    def resize(self, capacity: int, filled: int) -> None:
        """Move to tensors of a new capacity, keeping the first `filled` positions."""
        self.capacity = capacity
        # A layer at a time, so that the old and the new segment are never both held whole.
        for layer in list(self.layers):
            self.write(layer, self.start, self.layers.pop(layer)[:, :, :filled])


class SegmentedCache(Cache):
    """A cache as a list of segments. A fork shares them, and writes its new tokens to a new one."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.segments: list[Segment] = []
        self._writes: Segment | None = None

    def fork(self, length: int) -> Self:
        """Share the segments with a new cache. Nothing is copied until one of the two is fed."""
        twin = type(self)(self.runner)
        twin.length, twin.segments = self.length, list(self.segments)
        for segment in twin.segments:
            segment.owners += 1
        twin.truncate(length)
        twin._keep(twin.length)
        for segment in twin.segments:
            segment.shared_until = max(segment.shared_until, twin.length)
        return twin

    @property
    def blocks(self) -> list[Segment]:
        """Its segments."""
        return self.segments

    def read(self, layer: int, start: int, end: int) -> list[Tensor]:
        """Return views of positions `start` to `end`, in order, each [2, kv heads, tokens, head size]."""
        views = []
        for segment in reversed(self.segments):
            first = max(start, segment.start)
            if first < end:
                views.append(segment.layers[layer].narrow(2, first - segment.start, end - first))
                end = first
        return views[::-1]

    def _make_room(self, total: int) -> bool:
        if total <= self.length:
            return True
        last = self.segments[-1] if self.segments else None
        if last and last.owners == 1:
            self._writes, last.shared_until = last, 0
        if last and last is self._writes and self.length >= last.shared_until:
            capacity = capacity_for(total - last.start)
            # It shrinks when it has inherited a long text's segment, and uses little of it.
            if capacity > last.capacity or capacity + COPY_BELOW < last.capacity // 2:
                if not self._charge(last, capacity):
                    return False
                last.resize(capacity, self.length - last.start)
            return True

        return self._add_segment(total)

    def _add_segment(self, total: int) -> bool:
        """Start a segment that only this cache writes, because a fork shares the last one."""
        last = self.segments[-1] if self.segments else None
        start = self._copy_from()
        fresh = Segment(start, capacity_for(total - start))
        if not self._charge(fresh, fresh.capacity):
            return False
        for layer in last.layers if last else ():
            position = start
            for part in self.read(layer, start, self.length):
                fresh.write(layer, position, part)
                position += part.shape[2]
        self._drop_from(start)
        self.segments.append(fresh)
        self._writes = fresh
        return True

    def _copy_from(self) -> int:
        """Where a new segment should start. What is cached beyond that is copied into it."""
        if len(self.segments) >= MAX_SEGMENTS:
            return self.segments[1].start
        if self.segments:
            last = self.segments[-1]
            # A small part of a large segment would keep all of it alive.
            if self.length - last.start < max(COPY_BELOW, last.capacity // 2):
                return last.start
        return self.length

    def _keep(self, length: int) -> None:
        self._drop_from(length)
        self.length = length

    def _charge(self, segment: Segment, capacity: int) -> bool:
        size = capacity * self.runner.bytes_per_token
        if not self.runner.budget.take(size - segment.size):
            return False
        segment.size = size
        return True

    def _drop_from(self, position: int) -> None:
        while self.segments and self.segments[-1].start >= position:
            segment = self.segments.pop()
            segment.owners -= 1
            if segment is self._writes:
                self._writes = None
            if not segment.owners:
                self._charge(segment, 0)
