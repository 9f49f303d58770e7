"""Gives each runtime a separate process, so that its peak memory is measured alone.

The functions at the end run in that process.
"""

import importlib
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import psutil
import torch

from counterpoint.errors import GenerationError
from counterpoint.evaluation.bench.systems import CounterpointRuntime, Runtime, RuntimeConfig, Timing

T = TypeVar("T")

_runtime: Runtime


class RuntimeProcess:
    """A process that keeps one runtime loaded between calls."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run the function in the process, and return its result."""
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise GenerationError(
                "A benchmark process died, probably out of memory: each runtime holds a copy of the model."
            ) from None

    def close(self) -> None:
        """End the process."""
        self._pool.shutdown(cancel_futures=True)


def load(kind: Callable[[RuntimeConfig], Runtime], config: RuntimeConfig) -> str | None:
    """Load the process's runtime. Return the name of its runner, if it is Counterpoint."""
    global _runtime
    _runtime = kind(config)
    return _runtime.llm.runner.name if isinstance(_runtime, CounterpointRuntime) else None


def import_memory(modules: Sequence[str]) -> int:
    """Import the modules, and return the bytes that the process has before it loads a model."""
    for module in modules:
        importlib.import_module(module)
    return int(psutil.Process().memory_info().rss)


def time(*arguments: Any) -> Timing:
    """Call `Runtime.time` on the process's runtime."""
    return _runtime.time(*arguments)


def peak_memory() -> int:
    """Return the peak in bytes, loading included: on the CUDA device if one was used, else of the process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def hardware() -> str:
    """Describe the CUDA device if one was used, else the CPU threads and the memory."""
    if torch.cuda.is_initialized():
        return torch.cuda.get_device_name()
    memory = psutil.virtual_memory().total / 2**30
    return f"{torch.get_num_threads()} {torch.backends.cpu.get_cpu_capability()} threads, {memory:.0f} GiB"
