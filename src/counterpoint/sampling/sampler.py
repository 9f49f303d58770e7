"""From a method's scores to tokens: bans, penalties, temperature, filters and the draw.

Each row has its own options, and the operations on the device do not grow with the number of rows.
"""

import math
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from counterpoint.options import BAN, DecodingOptions
from counterpoint.runners.base import Output
from counterpoint.sampling.grammar import Grammar
from counterpoint.sampling.noise import negated_gumbel
from counterpoint.transfers import upload


class Sampler:
    """One text's options and seed. `seen` is always the main branch's prompt, and the answer so far."""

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
        self.records = options.trace or options.logprobs is not None
        self.reads_text = self.penalises or grammar is not None
        banned = [token for token, bias in options.logit_bias.items() if bias == BAN]
        self._always_banned = torch.tensor(banned, dtype=torch.long)

    def banned(self, position: int, seen: Sequence[int]) -> Tensor:
        """The ids that cannot be written at this position of the answer."""
        bans = [self._always_banned]
        if position < self.options.min_tokens:
            bans.append(torch.tensor(self.stop_tokens, dtype=torch.long))
        if self._grammar:
            bans.append(self._grammar.banned(seen[self._prompt_length :]))
        return torch.cat(bans)

    def count_penalties(self, seen: Sequence[int]) -> dict[int, float]:
        """What the presence and frequency penalties add to each token that has been written."""
        presence, frequency = self.options.presence_penalty, self.options.frequency_penalty
        counts = Counter(seen[self._prompt_length :] if self._counts else ())
        return {token: -(presence + frequency * count) for token, count in counts.items()}

    def noise_key(self, position: int) -> np.random.SeedSequence:
        """What decides the noise at this position of the answer."""
        return np.random.SeedSequence(self.seed, spawn_key=(self.sample_index, position))


class Position(NamedTuple):
    """One position of a text, at which a token is chosen."""

    sampler: Sampler
    place: int
    """How many tokens of the answer come before it."""
    seen: Sequence[int]
    """The main branch's tokens before it, if the sampler looks at them."""
    row: int
    """Its row in the verdict."""
    output: Output
    """The main branch's. The raw logits of this position are its row `output_row`."""
    output_row: int


def take_rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """Return those rows of a tensor. Consecutive ones are not copied."""
    if list(rows) == list(range(rows[0], rows[0] + len(rows))):
        return tensor[rows[0] : rows[0] + len(rows)]
    return tensor[upload(rows, tensor.device)]


def penalise(scores: Tensor, positions: Sequence[Position]) -> Tensor:
    """Return `scores` [positions, vocabulary] with each row's penalties and logit bias added."""
    if not any(position.sampler.penalises for position in positions):
        return scores
    scores = scores.clone()
    _add_repetition_penalties(scores, positions)
    counted = [position.sampler.count_penalties(position.seen) for position in positions]
    for changes in (counted, [position.sampler.options.logit_bias for position in positions]):
        entries = [(row, *change) for row, by_token in enumerate(changes) for change in by_token.items()]
        if entries:
            rows, tokens, amounts = (upload(column, scores.device) for column in zip(*entries, strict=True))
            scores[rows, tokens] += amounts
    return scores


def _add_repetition_penalties(scores: Tensor, positions: Sequence[Position]) -> None:
    """Adds the change that transformers' penalty makes to the main branch's raw logits."""
    penalties = [position.sampler.options.repetition_penalty for position in positions]
    if all(penalty == 1 for penalty in penalties):
        return
    logits = torch.stack([position.output.logits[position.output_row] for position in positions])
    seen = [
        np.fromiter(set(position.seen) if penalty != 1 else (), np.int64)
        for position, penalty in zip(positions, penalties, strict=True)
    ]
    pairs = np.stack([np.repeat(np.arange(len(seen)), list(map(len, seen))), np.concatenate(seen)])
    rows, tokens = upload(pairs[:, pairs[1] < logits.shape[1]], scores.device)
    raw, penalty = logits[rows, tokens].float().nan_to_num(neginf=0.0), upload(penalties, scores.device)[rows]
    scores[rows, tokens] += torch.where(raw < 0, raw * penalty, raw / penalty) - raw


def draw(scores: Tensor, positions: Sequence[Position]) -> Tensor:
    """Return a token for each row of `scores` [positions, vocabulary]: the best one, or a sample."""
    rows = [row for row, position in enumerate(positions) if position.sampler.samples]
    if len(rows) == len(positions):
        return _sample(scores, positions)
    tokens = scores.argmax(-1)
    if rows:
        tokens[upload(rows, scores.device)] = _sample(
            take_rows(scores, rows), [positions[row] for row in rows]
        )
    return tokens


def _sample(scores: Tensor, positions: Sequence[Position]) -> Tensor:
    options = [position.sampler.options for position in positions]
    temperatures = upload([[max(chosen.temperature, 1e-30)] for chosen in options], scores.device)
    # Shifted first, so that a tiny temperature cannot overflow.
    tempered = (scores - scores.amax(-1, keepdim=True)) / temperatures
    _filter(tempered, _outside_top_k, [chosen.top_k for chosen in options])
    _filter(tempered, _outside_top_p, [1 - chosen.top_p for chosen in options])
    _filter(tempered, _below_min_p, [chosen.min_p for chosen in options])
    # The Gumbel-max trick: rounding in the scores changes the token only at a near-tie.
    keys = [position.sampler.noise_key(position.place) for position in positions]
    return (tempered - negated_gumbel(keys, scores.shape[1], scores.device)).argmax(-1)


def _filter(scores: Tensor, removed: Callable[[Tensor, list[Any]], Tensor], settings: Sequence[Any]) -> None:
    """Sets the tokens that a filter removes to minus infinity, in each row whose setting is not 0."""
    rows = [row for row, setting in enumerate(settings) if setting]
    if len(rows) == len(settings):
        scores.masked_fill_(removed(scores, list(settings)), -math.inf)
    elif rows:
        some = take_rows(scores, rows)
        mask = removed(some, [settings[row] for row in rows])
        scores[upload(rows, scores.device)] = some.masked_fill(mask, -math.inf)


def _outside_top_k(scores: Tensor, counts: list[int]) -> Tensor:
    counts = [min(count, scores.shape[1]) for count in counts]
    last_kept = upload([[count - 1] for count in counts], scores.device)
    return scores < scores.topk(max(counts)).values.gather(-1, last_kept)


def _outside_top_p(scores: Tensor, tails: list[float]) -> Tensor:
    """The unlikeliest tokens whose probabilities add up to a row's tail at most. The best always stays."""
    ascending, order = scores.sort(stable=True)
    in_tail = ascending.softmax(-1).cumsum(-1) <= upload(tails, scores.device)[:, None]
    in_tail[:, -1] = False
    return in_tail.scatter(-1, order, in_tail)


def _below_min_p(scores: Tensor, ratios: list[float]) -> Tensor:
    probabilities = scores.softmax(-1)
    return probabilities < probabilities.amax(-1, keepdim=True) * upload(ratios, scores.device)[:, None]
