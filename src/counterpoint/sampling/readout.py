"""Brings the results of many jobs from the device in one read, since each read waits for the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class Readout:
    """Tensors that the host needs, by name. `read_all` sets `values` to their contents, as nested lists."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        """The tensors travel as float32, which holds every whole number up to 16 million."""
        self.tensors = dict(tensors)
        self.values: dict[str, Any] = {}

    @property
    def answered(self) -> bool:
        """Whether it has been read."""
        return bool(self.values)


def read_all(readouts: Sequence[Readout]) -> None:
    """Fills in the `values` of every readout."""
    wanted = [(readout, name, tensor) for readout in readouts for name, tensor in readout.tensors.items()]
    if not wanted:
        return
    numbers = torch.cat([tensor.flatten().float() for _, _, tensor in wanted]).cpu().numpy()
    start = 0
    for readout, name, tensor in wanted:
        part = numbers[start : start + tensor.numel()].reshape(tensor.shape)
        readout.values[name] = (part if tensor.is_floating_point() else part.astype(int)).tolist()
        start += tensor.numel()
