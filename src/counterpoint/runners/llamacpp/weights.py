"""A GGUF file as llama.cpp holds it in memory, and llama.cpp's account of its own failures."""

import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from counterpoint.errors import InputError

ALL_LAYERS = -1
_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_TEXT_BYTES = 1024

_errors: deque[str] = deque(maxlen=16)


def _keep_error(level: int, text: bytes, unused: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


# llama.cpp would print hundreds of lines at each load. Its errors go into our messages instead.
_log_callback = llama_cpp.llama_log_callback(_keep_error)
llama_cpp.llama_log_set(_log_callback, None)
llama_cpp.llama_backend_init()


def take_error() -> str:
    """Return the first error that llama.cpp has logged since the last call. The rest follow from it."""
    first = _errors[0] if _errors else "no reason was given"
    _errors.clear()
    return first.split(": ", 1)[-1].rstrip(".")  # without the name of the C function


def free_with(owner: object, free: Callable[..., None], *arguments: Any) -> Callable[[], object]:
    """Call `free` once `owner` is collected, or earlier through the function that is returned."""
    finalizer = weakref.finalize(owner, free, *arguments)
    finalizer.atexit = False  # the engine's thread may still be in a pass then
    return finalizer


class Weights:
    """A loaded model. `gpu_layers` layers go to the GPU, and `repack` lays out the rest for the CPU."""

    def __init__(
        self, files: Sequence[Path], gpu_layers: int, *, repack: bool = True, only_vocabulary: bool = False
    ) -> None:
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers = gpu_layers
        settings.use_extra_bufts = repack
        settings.vocab_only = only_vocabulary
        paths = (ctypes.c_char_p * len(files))(*map(os.fsencode, files))
        self.pointer = llama_cpp.llama_model_load_from_splits(paths, len(files), settings)
        if not self.pointer:
            raise InputError(take_error())
        free_with(self, llama_cpp.llama_model_free, self.pointer)
        self.lock = threading.Lock()
        """Held to add an adapter, and for whatever builds a graph, which reads the model's list of them."""
        self.vocabulary = llama_cpp.llama_model_get_vocab(self.pointer)
        self.uses_gpu: bool = gpu_layers != 0 and llama_cpp.llama_supports_gpu_offload()
        self.architecture = self.metadata("general.architecture") or ""
        self.tokens: int = llama_cpp.llama_vocab_n_tokens(self.vocabulary)
        self.layers: int = llama_cpp.llama_model_n_layer(self.pointer)
        self.window: int = llama_cpp.llama_model_n_ctx_train(self.pointer)
        self.size: int = llama_cpp.llama_model_size(self.pointer)
        self.file_type: int = llama_cpp.llama_model_ftype(self.pointer)

    def metadata(self, key: str) -> str | None:
        """Return a short value from the file's header as text, or `None` if it has no such key."""
        buffer = ctypes.create_string_buffer(_TEXT_BYTES)
        length = llama_cpp.llama_model_meta_val_str(self.pointer, key.encode(), buffer, len(buffer))
        return None if length < 0 else buffer.value.decode(errors="replace")

    @cached_property
    def suppressed_tokens(self) -> list[int]:
        """The tokens that the file says must never be written."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self.vocabulary, ctypes.byref(count))
        return [token for token in tokens[: count.value] if 0 <= token < self.tokens] if count.value else []

    @property
    def precision(self) -> str:
        """llama.cpp's name for how the weights are stored, such as `Q8_0`."""
        return str(llama_cpp.llama_ftype_name(self.file_type).decode())

    @property
    def is_float32(self) -> bool:
        """Whether no weight is rounded."""
        return bool(self.file_type == llama_cpp.LLAMA_FTYPE_ALL_F32)

    @property
    def is_quantised(self) -> bool:
        """Whether the matrices are stored as integers, and not as 16- or 32-bit floats."""
        halves = (llama_cpp.LLAMA_FTYPE_MOSTLY_F16, llama_cpp.LLAMA_FTYPE_MOSTLY_BF16)
        return not self.is_float32 and self.file_type not in halves

    @property
    def has_recurrent_state(self) -> bool:
        """Whether any layer sums up the text in a state, which cannot be wound back."""
        return bool(
            llama_cpp.llama_model_is_recurrent(self.pointer) or llama_cpp.llama_model_is_hybrid(self.pointer)
        )

    @property
    def has_sliding_window(self) -> bool:
        """Whether any layer attends only to the latest tokens."""
        return bool(llama_cpp.llama_model_n_swa(self.pointer))
