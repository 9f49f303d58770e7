"""The KV memory of one set of weights. It follows the load, although a llama.cpp context has a fixed size."""

import heapq
import math
from collections.abc import Sequence
from typing import Any

import llama_cpp

from counterpoint.runners.llamacpp.context import LEAST_TOKENS, Capacity, Context, Row
from counterpoint.runners.llamacpp.weights import Weights

# llama.cpp rounds a cache's size up to a multiple of this.
TOKEN_STEP = 256
GROWTH = 1.125
ROOM_FOR_ANSWER = 16
# Room for this many tokens at once is taken for a prompt, and never for an answer's next tokens.
PROMPT_TOKENS = 48
FIRST_SEQUENCES = 4
# Without a recurrent state, an id costs only a row of logits.
SEQUENCE_GROWTH = 4
# A context of more tokens than this is made smaller once half of it would do.
WORTH_SHRINKING = 8192


def ids_per_sequence(weights: Weights) -> int:
    """Return how many of llama.cpp's sequence ids one of our sequences takes.

    llama.cpp overwrites a token that has left its sliding window, unless two ids hold it. A draft or a fork
    may still need that token, so such a model's sequences each have a second id that holds the same tokens.
    """
    return 2 if weights.has_sliding_window and not weights.has_recurrent_state else 1


def max_sequences(weights: Weights) -> int:
    """Return how many sequences a pool for these weights can hold."""
    return int(llama_cpp.llama_max_parallel_sequences()) // ids_per_sequence(weights)


class Pool:
    """Hands out sequences and room for tokens. To change its size, it moves them all into a new context."""

    def __init__(self, weights: Weights, threads: int, adapter: Any = None) -> None:
        self._weights, self._threads, self._adapter = weights, threads, adapter
        self._ids = ids_per_sequence(weights)
        self._most_ids = max_sequences(weights) * self._ids
        self._free = list(range(0, self._most_ids, self._ids))  # a heap
        self._least_tokens = max(LEAST_TOKENS, _tokens_for_long_rope(weights))
        self._capacity = Capacity(self._least_tokens, FIRST_SEQUENCES)
        self._context: Context | None = None
        self._saved: Any = None
        self.tokens = 0
        """How many tokens there is room promised for."""

    def open(self) -> Context:
        """Return the context that holds the sequences. It is made on first use, and after a resize."""
        if self._context is None:
            context = Context(self._weights, self._capacity, self._threads, self._adapter)
            if self._saved is not None:
                context.restore(self._saved)
            self._context, self._saved = context, None
        return self._context

    def take_tokens(self, count: int, limit: float) -> bool:
        """Promise room for more tokens, and return whether there is any. Spare room ends at `limit`."""
        needed, size = self.tokens + count, self._capacity.tokens
        # A resize copies the cache, so it is best done as a prompt comes in, with room for the answers.
        in_use = self._most_ids // self._ids - len(self._free)
        with_answers = needed + ROOM_FOR_ANSWER * (in_use + 8)
        roomy = max(with_answers, GROWTH * min(size, needed))
        wanted = math.ceil(max(min(roomy, limit), needed, self._least_tokens) / TOKEN_STEP) * TOKEN_STEP
        grows = wanted > size and (with_answers if count >= PROMPT_TOKENS else needed) > size
        if grows or (size > WORTH_SHRINKING and 2 * wanted < size):
            self._resize(Capacity(wanted, self._capacity.sequences))
        if needed > self._capacity.tokens:
            return False
        self.tokens = needed
        return True

    def take_sequence(self) -> int | None:
        """Return an empty sequence, or `None` if there can be no more."""
        if not self._free:
            return None
        ids = self._capacity.sequences
        if self._free[0] >= ids:
            # llama.cpp allocates a recurrent state for every id, used or not.
            more = ids + max(ids // 4, 2) if self._weights.has_recurrent_state else SEQUENCE_GROWTH * ids
            if not self._resize(Capacity(self._capacity.tokens, min(more, self._most_ids))):
                return None
        return heapq.heappop(self._free)

    def give_back(self, sequence: int) -> None:
        """Empty a sequence, for another to use."""
        self.truncate(sequence, 0)
        heapq.heappush(self._free, sequence)
        if self._weights.has_recurrent_state and len(self._free) == self._most_ids:
            self._resize(Capacity(self._capacity.tokens, FIRST_SEQUENCES))

    def share(self, source: int, target: int, length: int | None) -> None:
        """Let the empty sequence `target` hold the first `length` tokens of `source`, or all of them."""
        for offset in range(self._ids):
            self.open().share(source, target + offset, 0, -1 if length is None else length)

    def truncate(self, sequence: int, length: int) -> None:
        """Drop a sequence's tokens from `length` on."""
        for offset in range(self._ids):
            if not self.open().truncate(sequence + offset, length):
                raise RuntimeError(f"llama.cpp cannot wind this model's cache back to {length} tokens")

    def keep(self, rows: Sequence[Row]) -> None:
        """Protect the rows of the last pass from being overwritten. See `ids_per_sequence`."""
        if self._ids > 1:
            starts = {row.sequence: row.position for row in reversed(rows)}
            for sequence, start in starts.items():
                self.open().share(sequence, sequence + 1, start, -1)

    def _resize(self, capacity: Capacity) -> bool:
        """Returns false, with nothing changed, if the device has no room for that."""
        before = self._capacity
        if capacity == before:
            return True
        try:
            if self._context is not None:
                # The old context goes first, so that the two never take memory together.
                self._saved = self._context.save()
                old, self._context = self._context, None
                old.close()
            self._capacity = capacity
            self.open()
        except MemoryError:
            self._capacity = before
            return False
        return True


def _tokens_for_long_rope(weights: Weights) -> int:
    """llama.cpp chooses LongRoPE's frequencies by the cache's size, so that must stay past the switch."""
    scaling = f"{weights.architecture}.rope.scaling"
    switch = int(weights.metadata(f"{scaling}.original_context_length") or 0)
    has_long_rope = 0 < switch < weights.window and weights.metadata(f"{scaling}.type") != "yarn"
    return switch + 1 if has_long_rope else 0
