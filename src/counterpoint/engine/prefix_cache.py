"""Reuses the cache of any text that begins as a new one does, whether it is finished or still running."""

from collections import Counter
from collections.abc import Iterable

from counterpoint.engine.lane import Lane
from counterpoint.sequences import common_length

# Fewer tokens than this are quicker to compute than to look up.
WORTH_REUSING = 8
MAX_ENTRIES = 256


def shared_length(lane: Lane, other: Lane) -> int:
    """How many of `lane`'s first tokens could come from `other`'s cache, once that has caught up."""
    runner = lane.runner
    if other is lane or other.runner is not runner or other.variant is not lane.variant or other.lender:
        return 0
    if other.cache_salt != lane.cache_salt:
        return 0
    if max(len(lane.tokens), len(other.tokens)) > runner.rope_switch:
        return 0
    return min(common_length(lane.tokens, other.tokens), lane.reusable)


class PrefixCache:
    """The caches of finished texts. They count against the KV budget, and are the first to give way."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.entries: list[Lane] = []  # least recently used first

    def keep(self, lanes: Iterable[Lane]) -> None:
        """Takes over these lanes' caches. They stay even if they alone pass the limit."""
        kept = [lane for lane in lanes if self.limit and _is_worth_keeping(lane)]
        for lane in kept:
            entry = Lane(lane.runner, lane.tokens[: lane.cached], lane.variant, cache_salt=lane.cache_salt)
            entry.cache, lane.cache = lane.cache, None
            contained = [old for old in self.entries if shared_length(old, entry) == old.cached]
            for old in contained:
                self.entries.remove(old)
                old.release()
            self.entries.append(entry)
        while kept and len(self.entries) > len(kept) and self._is_over_limit():
            self.evict()

    def touch(self, lane: Lane) -> None:
        """Marks an entry as just used. Any other lane is ignored."""
        if lane in self.entries:
            self.entries.remove(lane)
            self.entries.append(lane)

    def evict(self) -> bool:
        """Frees the least recently used entry. Returns false if there is none."""
        if not self.entries:
            return False
        self.entries.pop(0).release()
        return True

    def size(self) -> int:
        """The bytes that no running text also holds."""
        caches = [entry.cache for entry in list(self.entries)]
        holders = Counter(block for cache in caches if cache for block in cache.blocks)
        return sum(block.size for block, count in holders.items() if count == block.owners)

    def _is_over_limit(self) -> bool:
        # A runner that can hold only so many caches needs most of them for running texts.
        most = min(MAX_ENTRIES, *(entry.runner.max_caches / 4 for entry in self.entries))
        return len(self.entries) > most or self.size() > self.limit


def _is_worth_keeping(lane: Lane) -> bool:
    return lane.runner.forks_freely and lane.cached >= WORTH_REUSING and not lane.is_private
