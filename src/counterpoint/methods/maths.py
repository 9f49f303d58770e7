"""Formulas that several rules share. Inputs are finite log-probabilities, [rows, vocabulary]."""

import math

import torch
from torch import Tensor

LN2 = math.log(2)


def jsd(first: Tensor, second: Tensor) -> Tensor:
    """Return the Jensen-Shannon divergence in nats, for each row."""
    middle = torch.logaddexp(first, second) - LN2
    terms = first.exp() * (first - middle) + second.exp() * (second - middle)
    return (terms.sum(-1) / 2).clamp(0, LN2)


def confidence(logprobs: Tensor) -> Tensor:
    """Return each row's largest probability."""
    return logprobs.amax(-1).exp()


def extrapolate(towards: Tensor, away: Tensor, weight: Tensor | float) -> Tensor:
    """Return `towards + weight (towards - away)`, with one weight, or one for each row."""
    return towards + (weight[:, None] if isinstance(weight, Tensor) else weight) * (towards - away)


def plausible(logprobs: Tensor, ratio: float, allowed: Tensor) -> Tensor:
    """Mark the `allowed` tokens that are at least `ratio` times as likely as the likeliest allowed one."""
    if ratio == 0:
        return allowed
    best = logprobs.masked_fill(~allowed, -math.inf).amax(-1, keepdim=True)
    return allowed & (logprobs >= best + math.log(ratio))


def likeliest(logprobs: Tensor, count: int, allowed: Tensor) -> Tensor:
    """Mark the `count` likeliest `allowed` tokens of each row."""
    best = logprobs.masked_fill(~allowed, -math.inf).topk(min(count, logprobs.shape[-1]), sorted=False)
    return allowed & torch.zeros_like(allowed).scatter_(-1, best.indices, True)
