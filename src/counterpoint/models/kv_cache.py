"""The packed runner's keys and values: contiguous segments that forks share."""

from __future__ import annotations

from typing import Self

from torch import Tensor

from counterpoint.models.runner import Cache, Runner

GROWTH = 32
# A fork copies a shared last segment shorter than this. Otherwise beams would gain a segment each step.
COPY_BELOW = 64


def capacity_for(tokens: int) -> int:
    return -(-tokens // GROWTH) * GROWTH


class Segment:
    """Consecutive positions from `start`. It is written only while it has one owner."""

    def __init__(self, start: int, capacity: int) -> None:
        self.start = start
        self.capacity = capacity
        self.owners = 1
        self.layers: dict[int, Tensor] = {}  # each [2, kv heads, capacity, head size]: keys, then values

    def write(self, layer: int, position: int, entries: Tensor) -> None:
        """`entries` is [2, kv heads, tokens, head size]."""
        if layer not in self.layers:
            self.layers[layer] = entries.new_empty(*entries.shape[:2], self.capacity, entries.shape[3])
        self.layers[layer].narrow(2, position - self.start, entries.shape[2]).copy_(entries)

    def grow(self, capacity: int, filled: int) -> None:
        self.capacity = capacity
        # A layer at a time, so that the old and the new segment are never both held whole.
        for layer in list(self.layers):
            self.write(layer, self.start, self.layers.pop(layer)[:, :, :filled])


class SegmentedCache(Cache):
    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.segments: list[Segment] = []

    def fork(self) -> Self:
        twin = type(self)(self.runner)
        twin.length = self.length
        twin.segments = [segment for segment in self.segments if segment.start < self.length]
        for segment in twin.segments:
            segment.owners += 1
        return twin

    def read(self, layer: int, start: int, end: int) -> list[Tensor]:
        """Views of positions `start` to `end`, in order, each [2, kv heads, tokens, head size]."""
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
            capacity = capacity_for(total - last.start)
            if capacity > last.capacity:
                if not self._take(capacity - last.capacity):
                    return False
                last.grow(capacity, self.length - last.start)
            return True

        copied = last if last and self.length - last.start < COPY_BELOW else None
        start = copied.start if copied else self.length
        own = Segment(start, capacity_for(total - start))
        if not self._take(own.capacity):
            return False
        if copied:
            for layer, entries in copied.layers.items():
                own.write(layer, start, entries[:, :, : self.length - start])
            self._drop_last()
        self.segments.append(own)
        return True

    def _keep(self, length: int) -> None:
        while self.segments and self.segments[-1].start >= length:
            self._drop_last()
        self.length = length

    def _take(self, tokens: int) -> bool:
        return self.runner.budget.take(tokens * self.runner.bytes_per_token)

    def _drop_last(self) -> None:
        segment = self.segments.pop()
        segment.owners -= 1
        if not segment.owners:
            self._take(-segment.capacity)
