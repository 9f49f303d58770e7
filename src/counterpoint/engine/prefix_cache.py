"""Reuses the cache of any text that begins as a new one does, whether it is finished or still running."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from itertools import islice

from counterpoint.engine.lane import Lane
from counterpoint.runners.base import Cache
from counterpoint.sequences import common_length

# Fewer tokens than this are quicker to compute than to look up. It is also the size of a hashed block.
WORTH_REUSING = 8
MAX_ENTRIES = 256
# Under a sliding window, another prompt can start from a kept one if it parts this near that one's end.
PROMPT_TAIL = 256


def shared_length(lane: Lane, other: Lane) -> int:
    """How many of `lane`'s first tokens could come from `other`'s cache, once that has caught up."""
    runner = lane.runner
    if other is lane or other.runner is not runner or other.variant is not lane.variant or other.lender:
        return 0
    if other.cache_salt != lane.cache_salt:
        return 0
    if max(len(lane.tokens), len(other.tokens)) > runner.rope_switch:
        return 0
    length = min(common_length(lane.tokens, other.tokens), lane.reusable)
    return length if other.cache is None or length >= other.cache.shortest else 0


def block_hashes(lane: Lane) -> Iterator[int]:
    """One for each whole block of a lane's tokens. Each stands for all the blocks up to its own."""
    chained = hash((id(lane.runner), id(lane.variant), lane.cache_salt))
    for end in range(WORTH_REUSING, len(lane.tokens) + 1, WORTH_REUSING):
        chained = hash((chained, *lane.tokens[end - WORTH_REUSING : end]))
        yield chained


class PrefixCache:
    """The caches of finished texts, and of prompts that a sliding window has left behind.

    They count against the KV budget, and are the first to give way.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.entries: list[Lane] = []  # least recently used first
        self._hashes: dict[Lane, list[int]] = {}
        self._by_hash: dict[int, list[Lane]] = {}
        self._jobs: dict[Lane, object] = {}  # for each prompt that a running job has left here

    def keep(self, lanes: Iterable[Lane], job: object) -> None:
        """Takes over a finished job's caches. They and its prompts stay even if they alone pass the limit."""
        kept = [entry for entry, owner in self._jobs.items() if owner is job and not entry.is_private]
        for entry in kept:
            self.touch(entry)
        for lane in lanes:
            if lane.cache and self.limit and _is_worth_keeping(lane):
                kept.append(_entry_for(lane, lane.cache))
                lane.cache = None
                self._add(kept[-1])
        if kept:
            self.trim(spared=kept)

    def keep_prompt(self, lane: Lane, job: object) -> None:
        """Keeps the end of a running lane's prompt, which is about to leave that lane's window."""
        end = lane.prompt_end
        if not (lane.cache and end and self.limit and lane.runner.forks_freely):
            return
        if lane.cached <= end - PROMPT_TAIL:
            return
        lane.prompt_end = 0
        entry = _entry_for(lane, cache := lane.cache.fork(end))
        if entry.cached < WORTH_REUSING:
            entry.release()
            return
        cache.slide(end - PROMPT_TAIL)
        # If there is room, the entry is the one to copy the last page, and the lane's pages stay in one run.
        cache.reserve(cache.length + 1)
        self._add(entry)
        self._jobs[entry] = job

    def disown(self, running: Container[object]) -> None:
        """Frees the private prompts of jobs that no longer run. Their other prompts stay."""
        for entry in [entry for entry, job in self._jobs.items() if job not in running]:
            del self._jobs[entry]
            if entry.is_private:
                self._remove(entry)

    def trim(self, spared: Container[Lane] = ()) -> None:
        """Evicts until the limit is kept, or the next entry to go is one of the `spared`."""
        while self.entries and self.entries[0] not in spared and self._is_over_limit():
            self.evict()

    def candidates(self, lane: Lane) -> list[Lane]:
        """The entries that can give this lane the most whole blocks, the latest first."""
        by_depth: list[list[Lane]] = []
        for key in islice(block_hashes(lane), lane.reusable // WORTH_REUSING):
            if key not in self._by_hash:
                break
            if not by_depth or self._by_hash[key] != by_depth[-1]:
                by_depth.append(self._by_hash[key])
        # An entry that has dropped the pages outside its window may be unable to give them.
        for entries in reversed(by_depth):
            if able := [entry for entry in reversed(entries) if shared_length(lane, entry)]:
                return able
        return []

    def touch(self, lane: Lane) -> None:
        """Marks an entry as just used. Any other lane is ignored."""
        if lane in self._hashes:
            self.entries.remove(lane)
            self.entries.append(lane)

    def evict(self) -> bool:
        """Frees the least recently used entry. Returns false if there is none."""
        if not self.entries:
            return False
        self._remove(self.entries[0])
        return True

    def size(self) -> int:
        """The bytes that no running text also holds."""
        caches = [entry.cache for entry in list(self.entries)]
        holders = Counter(block for cache in caches if cache for block in cache.blocks)
        return sum(block.size for block, count in holders.items() if count == block.owners)

    def _add(self, entry: Lane) -> None:
        """Adds an entry, in the place of those whose tokens it begins with."""
        hashes = list(block_hashes(entry))
        for old in list(self._by_hash.get(hashes[0], ())):
            ends_alike = hashes[len(self._hashes[old]) - 1 :][:1] == self._hashes[old][-1:]
            if ends_alike and shared_length(old, entry) == old.cached and _shortest(entry) <= _shortest(old):
                self._remove(old)
        for key in hashes:
            self._by_hash.setdefault(key, []).append(entry)
        self._hashes[entry] = hashes
        self.entries.append(entry)

    def _remove(self, entry: Lane) -> None:
        self.entries.remove(entry)
        self._jobs.pop(entry, None)
        for key in self._hashes.pop(entry):
            self._by_hash[key].remove(entry)
            if not self._by_hash[key]:
                del self._by_hash[key]
        entry.release()

    def _is_over_limit(self) -> bool:
        # A runner that can hold only so many caches needs most of them for running texts.
        most = min(MAX_ENTRIES, *(entry.runner.max_caches / 4 for entry in self.entries))
        if len(self.entries) > most:
            return True
        return self.entries[0].runner.budget.used > self.limit and self.size() > self.limit


def _entry_for(lane: Lane, cache: Cache) -> Lane:
    tokens = lane.tokens[: cache.length]
    entry = Lane(lane.runner, tokens, lane.variant, cache_salt=lane.cache_salt, is_private=lane.is_private)
    entry.cache = cache
    return entry


def _shortest(entry: Lane) -> int:
    return entry.cache.shortest if entry.cache else 0


def _is_worth_keeping(lane: Lane) -> bool:
    return lane.runner.forks_freely and lane.cached >= WORTH_REUSING and not lane.is_private
