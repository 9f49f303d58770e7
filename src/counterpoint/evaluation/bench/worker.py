"""Gives each side a process of its own, so that its peak memory is its own."""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import psutil
import torch

from counterpoint.errors import GenerationError
from counterpoint.evaluation.bench.systems import Ours, Setup, Side, Timing

T = TypeVar("T")

_side: Side


class Worker:
    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise GenerationError(
                "A benchmark process died, probably out of memory: each side holds its own copy of the model."
            ) from None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def load(kind: Callable[[Setup], Side], setup: Setup) -> str | None:
    """Returns the runner, if the side has one."""
    global _side
    _side = kind(setup)
    return _side.llm.runner.name if isinstance(_side, Ours) else None


def time(*arguments: Any) -> Timing:
    return _side.time(*arguments)


def peak_memory() -> int:
    """In bytes, loading included: on the CUDA device if one was used, else of the process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def hardware() -> str:
    if torch.cuda.is_initialized():
        return torch.cuda.get_device_name()
    memory = psutil.virtual_memory().total / 2**30
    return f"{torch.get_num_threads()} {torch.backends.cpu.get_cpu_capability()} threads, {memory:.0f} GiB"
