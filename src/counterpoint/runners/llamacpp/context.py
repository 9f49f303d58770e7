"""One llama.cpp context: a KV cache of fixed size, and the forward pass over it."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from counterpoint.runners.llamacpp.weights import Weights, free_with, take_error

LEAST_TOKENS = 512
"""The smallest cache."""

Matrix = NDArray[np.float32]


class Row(NamedTuple):
    """One token of a pass, at a position of a sequence."""

    token: int
    position: int
    sequence: int
    wants_logits: bool


@dataclass(frozen=True)
class Capacity:
    """How many tokens a context's cache holds, and in how many sequences. Sequences may share tokens."""

    tokens: int
    sequences: int


def batch_tokens(weights: Weights) -> int:
    """Return the most tokens in one pass. llama.cpp aborts the process on more."""
    return 512 if weights.uses_gpu else 256  # a CPU gains nothing from more, and needs more memory


class Context:
    """A cache for `weights`, with the LoRA `adapter` on every pass if there is one.

    Raises `MemoryError` if llama.cpp cannot allocate it.
    """

    def __init__(self, weights: Weights, capacity: Capacity, threads: int, adapter: Any = None) -> None:
        self._weights = weights
        settings = _settings(weights, capacity, threads)
        with weights.lock:
            self._pointer = llama_cpp.llama_init_from_model(weights.pointer, settings)
        if not self._pointer:
            raise MemoryError(take_error())
        self._batch = llama_cpp.llama_batch_init(batch_tokens(weights), 0, 1)
        self.close = free_with(self, _free, self._pointer, self._batch, weights)
        self.memory = llama_cpp.llama_get_memory(self._pointer)
        """`None` for a model that has no cache, because it does not write text."""
        if adapter:
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter)
            llama_cpp.llama_set_adapters_lora(self._pointer, adapters, 1, (ctypes.c_float * 1)(1.0))

    def logits(self, rows: Sequence[Row]) -> Matrix:
        """Add the rows to the cache, and return the logits of those that want them."""
        self._decode(rows, hidden=False)
        return self._copy_logits(sum(row.wants_logits for row in rows))

    def logits_and_states(self, rows: Sequence[Row]) -> tuple[Matrix, Matrix]:
        """Add the rows to the cache, and return the logits and the last layer's hidden state of each."""
        self._decode(rows, hidden=True)
        width = llama_cpp.llama_model_n_embd_out(self._weights.pointer)
        return self._copy_logits(len(rows)), self._copy(llama_cpp.llama_get_embeddings, len(rows), width)

    def share(self, source: int, target: int, start: int, end: int) -> None:
        """Let the sequence `target` hold these positions of `source` too. An `end` of -1 is its end.

        Nothing is copied. A model that cannot be wound back may abort on anything but the whole sequence.
        """
        llama_cpp.llama_memory_seq_cp(self.memory, source, target, start, end)

    def truncate(self, sequence: int, length: int) -> bool:
        """Drop a sequence's positions from `length` on, and return whether the model allowed it."""
        return bool(llama_cpp.llama_memory_seq_rm(self.memory, sequence, length, -1))

    def bytes_in(self, sequence: int) -> int:
        """Return the size of one sequence's keys, values and states."""
        return int(llama_cpp.llama_state_seq_get_size(self._pointer, sequence))

    def save(self) -> Any:
        """Return a copy of everything in the cache, for `restore`."""
        saved = (ctypes.c_uint8 * llama_cpp.llama_state_get_size(self._pointer))()
        if llama_cpp.llama_state_get_data(self._pointer, saved, len(saved)) != len(saved):
            raise MemoryError(take_error())
        return saved

    def restore(self, saved: Any) -> None:
        """Fill the cache with what `save` returned for another context of the same model."""
        if llama_cpp.llama_state_set_data(self._pointer, saved, len(saved)) != len(saved):
            raise MemoryError(take_error())

    def _decode(self, rows: Sequence[Row], *, hidden: bool) -> None:
        if len(rows) > batch_tokens(self._weights):
            raise ValueError(f"{len(rows)} tokens are too many for one pass.")
        batch = self._batch
        batch.n_tokens = len(rows)
        tokens, positions, outputs = batch.token, batch.pos, batch.logits
        counts, sequences = batch.n_seq_id, batch.seq_id
        for index, row in enumerate(rows):
            tokens[index], positions[index] = row.token, row.position
            counts[index], sequences[index][0] = 1, row.sequence
            outputs[index] = hidden or row.wants_logits
        llama_cpp.llama_set_embeddings(self._pointer, hidden)
        with self._weights.lock:
            status = llama_cpp.llama_decode(self._pointer, batch)
        if status:
            cause = "its cache is full" if status == 1 else take_error()
            raise RuntimeError(f"llama.cpp refused a pass: {cause}")

    def _copy_logits(self, rows: int) -> Matrix:
        logits = self._copy(llama_cpp.llama_get_logits, rows, self._weights.tokens)
        logits[:, self._weights.suppressed_tokens] = -np.inf
        return logits

    def _copy(self, address_of: Any, rows: int, width: int) -> Matrix:
        """Copies an output of the last pass, which the next one overwrites."""
        copy = np.empty((rows, width), np.float32)
        if rows:
            address = address_of(self._pointer)
            if not address:
                raise RuntimeError(f"llama.cpp gave no output: {take_error()}")
            ctypes.memmove(copy.ctypes.data, address, copy.nbytes)
        return copy


def _settings(weights: Weights, capacity: Capacity, threads: int) -> Any:
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = max(capacity.tokens, LEAST_TOKENS)
    settings.n_seq_max = capacity.sequences
    settings.n_batch = settings.n_ubatch = batch_tokens(weights)
    settings.n_threads = settings.n_threads_batch = threads
    settings.kv_unified = True  # without it, sharing part of a sequence aborts the process
    settings.swa_full = True  # without it, a sliding window cannot be wound back
    settings.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
    settings.op_offload = weights.uses_gpu
    if weights.is_float32:
        # Flash attention, and the default cache, would round the keys and values to 16 bits.
        settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return settings


def _free(context: Any, batch: Any, weights: Weights) -> None:
    """`weights` is passed so that it outlives the context."""
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
