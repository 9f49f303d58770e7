"""The memory that all caches of one engine may use together."""

import math
from dataclasses import dataclass

import psutil
import torch
from pydantic import ByteSize

ACTIVATION_BYTES = 2**30


@dataclass
class KVBudget:
    """How many bytes the caches may take (`limit`), and how many they have (`used`)."""

    limit: float = math.inf
    used: int = 0

    def take(self, size: int) -> bool:
        """Take `size` bytes if they fit, and return whether they did. A negative size gives bytes back."""
        if size > 0 and self.used + size > self.limit:
            return False
        self.used += size
        return True


def show_size(size: float) -> str:
    """Format a number of bytes for a message, such as `1.5 GiB`."""
    return ByteSize(size).human_readable(separator=" ")


def spare_memory(device: torch.device) -> int:
    """Return the default budget in bytes: most of a CUDA device's free memory, or half of the host's."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available) // 2
    free, _ = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(int(0.9 * free) - ACTIVATION_BYTES, free // 4)
