"""From a method's scores to a token: bans, penalties, temperature, filters and the draw."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from counterpoint.options import BAN, DecodingOptions
from counterpoint.runners.base import upload
from counterpoint.sampling.grammar import Grammar


class Sampler:
    """Chooses the tokens of one text. `seen` is always the main branch's prompt, and the answer so far."""

    def __init__(
        self,
        options: DecodingOptions,
        model_eos: Sequence[int],
        prompt_length: int,
        sample_index: int = 0,
        grammar: Grammar | None = None,
    ) -> None:
        self.options = options
        self._prompt_length = prompt_length
        self._grammar = grammar
        self.eos = () if options.ignore_eos else tuple(model_eos)
        self.stop_tokens = tuple({*self.eos, *options.stop_token_ids})
        self.seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self.sample_index = sample_index
        self.samples = options.temperature > 0
        self._counts = bool(options.presence_penalty or options.frequency_penalty)
        self.penalises = options.repetition_penalty != 1 or self._counts or bool(options.logit_bias)
        self.reads_text = self.penalises or grammar is not None
        self._biased = torch.tensor(list(options.logit_bias), dtype=torch.long)
        self._biases = torch.tensor(list(options.logit_bias.values()))
        self._always_banned = self._biased[self._biases == BAN]
        self._filters: list[Any] = []
        if options.top_k:
            self._filters.append(TopKLogitsWarper(options.top_k))
        if options.top_p < 1:
            self._filters.append(TopPLogitsWarper(options.top_p))
        if options.min_p:
            self._filters.append(MinPLogitsWarper(options.min_p))

    def banned(self, position: int, seen: Sequence[int]) -> Tensor:
        """The ids that cannot be written at this position of the answer."""
        bans = [self._always_banned]
        if position < self.options.min_tokens:
            bans.append(torch.tensor(self.stop_tokens, dtype=torch.long))
        if self._grammar:
            bans.append(self._grammar.banned(seen[self._prompt_length :]))
        return torch.cat(bans)

    def penalise(self, scores: Tensor, logits: Tensor, seen: Sequence[int]) -> Tensor:
        """Adds the penalties and the logit bias to one row."""
        options, device = self.options, scores.device
        penalty = options.repetition_penalty
        if penalty != 1:
            # The change that transformers' penalty makes to the main branch's raw logits.
            tokens = upload(torch.tensor([token for token in set(seen) if token < len(logits)]), device)
            raw = logits[tokens].float().nan_to_num(neginf=0.0)
            scores = scores.index_add(0, tokens, torch.where(raw < 0, raw * penalty, raw / penalty) - raw)
        written = seen[self._prompt_length :] if self._counts else ()
        if written:
            tokens, counts = torch.tensor(written).unique(return_counts=True)
            losses = options.presence_penalty + options.frequency_penalty * counts
            scores = scores.index_add(0, upload(tokens, device), upload(-losses, device))
        if options.logit_bias:
            scores = scores.index_add(0, upload(self._biased, device), upload(self._biases, device))
        return scores

    def draw(self, scores: Tensor, position: int) -> Tensor:
        """Draws a token from one row. The noise depends on the seed and the position, never on the batch."""
        if not self.samples:
            return scores.argmax()
        # Shifted first, so that a tiny temperature cannot overflow.
        tempered = (scores - scores.max())[None] / max(self.options.temperature, 1e-30)
        for keep in self._filters:
            tempered = keep(None, tempered)
        # The Gumbel-max trick: rounding in the scores changes the token only at a near-tie.
        key = np.random.SeedSequence(self.seed, spawn_key=(self.sample_index, position))
        waits = torch.from_numpy(np.random.default_rng(key).standard_exponential(len(scores)))
        noisy: Tensor = tempered[0] - upload(waits.log().float(), scores.device)
        return noisy.argmax()
