"""Trains an adapter's factors so that the fine-tune with them predicts a text as the base does."""

import random
from collections.abc import Mapping

import torch
from torch import Tensor

from counterpoint.errors import InputError
from counterpoint.extraction.model_pair import ModelPair, Windows
from counterpoint.extraction.progress import counted
from counterpoint.extraction.scopes import clear_keys
from counterpoint.methods.base import Scope
from counterpoint.models.adapter_folder import Factors

# As a share of a factor's typical entry, so that one rate suits models of any scale.
# Five times this lost most of the gain on SmolLM2-135M, though tiny random ones bear it.
LEARNING_RATE = 0.02
WARM_UP = 0.1
UNCHANGED_SHARE = 0.01


def train_factors(
    pair: ModelPair, scope: Scope, start: Mapping[str, Factors], windows: Windows, steps: int, progress: bool
) -> dict[str, Factors]:
    """Return the factors after `steps` steps of training from `start`, each on one of the `windows`."""
    device = pair.adapted.device
    factors, groups = {}, []
    for name, initial in start.items():
        down, up = (factor.to(device, copy=True).requires_grad_() for factor in _movable(pair, name, initial))
        factors[name] = Factors(down, up)
        groups.append({"params": [down, up], "lr": LEARNING_RATE * _typical(down)})
    parameters = [factor for both in factors.values() for factor in both]
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser,
        lambda step: min((step + 1) / (WARM_UP * steps), (steps - step) / ((1 - WARM_UP) * steps), 1),
    )
    order = random.Random(0).sample(windows, len(windows))
    with pair.adapted_by(factors), torch.enable_grad():
        for step in counted(range(steps), "Calibrated", "steps") if progress else range(steps):
            window = order[step % len(order)]
            loss = pair.divergence(pair.logprobs(pair.base, window), window)
            if not loss.isfinite():
                raise InputError("A model overflowed while calibrating. Use --dtype float32 or bfloat16.")
            loss.backward()
            for name, (_, up) in factors.items():
                if scope == "qv" and up.grad is not None:
                    clear_keys(pair.adapted, name, up.grad)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    return {name: Factors(down.detach().cpu(), up.detach().cpu()) for name, (down, up) in factors.items()}


def _movable(pair: ModelPair, name: str, factors: Factors) -> Factors:
    """Where the two matrices are the same, both factors are zero, and neither would get a gradient."""
    if factors.down.any():
        return factors
    size = (UNCHANGED_SHARE * _typical(pair.adapted.get_parameter(f"{name}.weight"))) ** 0.5
    noise = torch.randn(factors.down.shape, generator=torch.Generator().manual_seed(0))
    return Factors(size * noise, factors.up)


def _typical(matrix: Tensor) -> float:
    return float(matrix.detach().float().square().mean().sqrt())
