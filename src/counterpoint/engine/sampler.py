"""From a method's scores to a token: bans, penalties, temperature, filters and the draw."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from counterpoint.models.runner import upload
from counterpoint.options import DecodingOptions


class Sampler:
    def __init__(self, options: DecodingOptions, model_eos: Sequence[int], sample_index: int = 0) -> None:
        self._options = options
        self.eos = () if options.ignore_eos else tuple(model_eos)
        self.stop_tokens = tuple({*self.eos, *options.stop_token_ids})
        seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self._key = (seed, sample_index)
        self.samples = options.temperature > 0
        self.penalises = options.repetition_penalty != 1
        self._filters: list[Any] = []
        if options.top_k:
            self._filters.append(TopKLogitsWarper(options.top_k))
        if options.top_p < 1:
            self._filters.append(TopPLogitsWarper(options.top_p))
        if options.min_p:
            self._filters.append(MinPLogitsWarper(options.min_p))

    def banned(self, position: int) -> tuple[int, ...]:
        return self.stop_tokens if position < self._options.min_tokens else ()

    def penalise(self, scores: Tensor, logits: Tensor, seen: Sequence[int]) -> Tensor:
        """Adds to one row the change that transformers' penalty makes to the main branch's raw logits."""
        if not self.penalises:
            return scores
        penalty = self._options.repetition_penalty
        tokens = upload(torch.tensor([token for token in set(seen) if token < len(logits)]), scores.device)
        raw = logits[tokens].float().nan_to_num(neginf=0.0)
        return scores.index_add(0, tokens, torch.where(raw < 0, raw * penalty, raw / penalty) - raw)

    def draw(self, scores: Tensor, position: int) -> Tensor:
        """`scores` is one row. The noise depends on the seed and the position, never on the batch."""
        if not self.samples:
            return scores.argmax()
        # Shifted first, so that a tiny temperature cannot overflow.
        tempered = (scores - scores.max())[None] / max(self._options.temperature, 1e-30)
        for keep in self._filters:
            tempered = keep(None, tempered)
        # The Gumbel-max trick: rounding in the scores changes the token only at a near-tie.
        key = np.random.SeedSequence(self._key[0], spawn_key=(self._key[1], position))
        waits = torch.from_numpy(np.random.default_rng(key).standard_exponential(len(scores)))
        noisy: Tensor = tempered[0] - upload(waits.log().float(), scores.device)
        return noisy.argmax()
