"""Keeps a process's resident memory on a CPU close to what its tensors really use."""

import ctypes
import mmap
import platform
import sys

import torch
from torch import Tensor


def unwritten(like: Tensor, *shape: int) -> Tensor:
    """Return a tensor whose memory is taken only as it is written. Raise `OutOfMemoryError` if refused."""
    try:
        tensor = like.new_empty(shape)
    except RuntimeError as error:  # the CPU's allocator has no error of its own
        raise torch.OutOfMemoryError(str(error)) from error
    if sys.platform == "linux":
        _advise(tensor, mmap.MADV_NOHUGEPAGE)  # or one write could take 2 MB
    return tensor


def discard(tensor: Tensor) -> None:
    """Give a contiguous tensor's memory back to the system. Its contents are lost."""
    if sys.platform == "linux":
        _advise(tensor, mmap.MADV_DONTNEED)


def return_freed_memory() -> None:
    """Have glibc give back the memory that has been freed, which it would otherwise keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _advise(tensor: Tensor, advice: int) -> None:
    """Calls `madvise` on the system's pages that lie wholly inside the tensor."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
