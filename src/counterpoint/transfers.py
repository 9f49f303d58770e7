"""Moves numbers between the host and a device. A read waits for the device, so many tensors share one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return numbers, an array or a host tensor on `device`, without waiting for a CUDA device's queue."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


class Readout:
    """Tensors that the host needs, by name. `read_all` fetches many readouts at once.

    One that is used before that makes a read of its own.
    """

    def __init__(self, tensors: Mapping[str, Tensor], parts: Sequence[Readout] = ()) -> None:
        """`parts` are read with it. Tensors travel as float32, which holds whole numbers up to 16 million."""
        self.tensors = dict(tensors)
        self.answered = False
        """Whether it has been read."""
        self._parts = parts
        self._copies: dict[str, Tensor] = {}

    @property
    def on_host(self) -> Mapping[str, Tensor]:
        """The tensors, on the CPU."""
        if not self.answered:
            read_all([self])
        return self._copies

    @cached_property
    def values(self) -> Mapping[str, Any]:
        """The tensors' contents, as nested lists."""
        return {name: tensor.tolist() for name, tensor in self.on_host.items()}

    def rows(self, rows: slice) -> Readout:
        """Return a readout of those rows of each tensor. It needs no further read."""
        part = Readout({name: tensor[rows] for name, tensor in self.tensors.items()})
        part._copies, part.answered = {name: tensor[rows] for name, tensor in self.on_host.items()}, True
        return part


def read_all(readouts: Sequence[Readout]) -> bool:
    """Answers every readout with one read at most. Returns whether that read was needed."""
    every = [part for readout in readouts for part in (readout, *readout._parts)]
    away = []
    for readout in every:
        readout._copies = dict(readout.tensors)
        away += [(readout, name, tensor) for name, tensor in readout.tensors.items() if not tensor.is_cpu]
    if away:
        device = away[0][2].device
        numbers = torch.cat([tensor.flatten().to(device, torch.float32) for _, _, tensor in away]).cpu()
        pieces = numbers.split([tensor.numel() for _, _, tensor in away])
        for (readout, name, tensor), piece in zip(away, pieces, strict=True):
            readout._copies[name] = piece.reshape(tensor.shape).to(tensor.dtype)
    for readout in every:
        readout.answered = True
    return bool(away)
