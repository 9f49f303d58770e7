"""The random numbers for sampling. They depend on a text's seed and position, and never on the batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from counterpoint.transfers import upload

# NumPy draws for these. For an accelerator it would take longer than the model's pass.
NUMPY_DEVICES: tuple[str, ...] = ("cpu",)

# SplitMix64's constants, as signed integers. It hashes a counter, so all its numbers can be made at once.
_STEP, _FIRST, _SECOND = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def negated_gumbel(keys: Sequence[np.random.SeedSequence], size: int, device: torch.device) -> Tensor:
    """Return [keys, size] Gumbel noise, negated, on `device`. Each row depends only on its key."""
    if device.type in NUMPY_DEVICES:
        rows = (torch.from_numpy(np.random.default_rng(key).standard_exponential(size)) for key in keys)
        return upload(torch.stack([row.log().float() for row in rows]), device)
    starts = np.stack([key.generate_state(1, np.uint64) for key in keys]).view(np.int64)
    bits = upload(starts, device) + torch.arange(1, size + 1, device=device) * _STEP
    bits = (bits ^ _shifted(bits, 30)) * _FIRST
    bits = (bits ^ _shifted(bits, 27)) * _SECOND
    bits ^= _shifted(bits, 31)
    # An unlikely token wins by a number near 0, where a float32 keeps all its precision.
    uniform = ((_shifted(bits, 1).float() + 0.5) * 2.0**-63).clamp_max(1 - 2.0**-24)
    return uniform.neg().log1p().neg().log()


def _shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, with zeros coming in. torch would shift the sign in."""
    return (bits >> places) & ((1 << (64 - places)) - 1)
