"""Has the model read a text with its documents and without them, on lanes of a job."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from counterpoint.checking.parts import ReadingPlan
from counterpoint.engine.jobs.base import AnyJob, Need
from counterpoint.engine.jobs.score import CPU_RULE_ROWS, read_text
from counterpoint.engine.lane import Lane
from counterpoint.errors import GenerationError, InputError
from counterpoint.methods.apply import LOWEST_LOGPROB
from counterpoint.runners.base import Output
from counterpoint.runners.model import RunnerModel
from counterpoint.sentences import Edges


@dataclass(frozen=True)
class TokenScores:
    """What the model found at each token of a text. Every tensor has a row for each token."""

    spans: Tensor
    """[tokens, 2]: where each starts and ends in the text."""
    surprisal: Tensor
    """Minus its log-probability with the documents, in nats."""
    gain: Tensor
    """How far the documents raise its log-probability, in nats."""
    entropy: Tensor
    """How unsure the model was before it, with the documents."""
    bare_entropy: Tensor
    """The same, without them."""
    hidden: Tensor
    """[tokens, width]: the hidden states after it with the documents, and then what the documents changed.

    Each layer's states are scaled to length 1. The width is 0 if no layer was asked for.
    """

    def within(self, start: int, end: int) -> Tensor:
        """[tokens]: whether each token writes part of that stretch of the text."""
        return _within(self.spans, start, end)


@dataclass(frozen=True)
class TextReader:
    """Reads texts on one model. The other two fields are a `Lane`'s."""

    model: RunnerModel
    cache_salt: str | None
    is_private: bool

    def read(
        self, job: AnyJob, plan: ReadingPlan, sentences: Sequence[Edges], layers: tuple[int, ...] = ()
    ) -> Generator[Need, None, TokenScores]:
        """Reads a text after each of its prompts. `layers` are those whose hidden states are wanted.

        Where the documents come in parts, a sentence is scored by the part that makes it likeliest.
        """
        self._check_tokens(plan)
        spans = torch.tensor(plan.spans).reshape(-1, 2)
        bare = yield from self._after(job, plan.bare_prompt, plan, layers, keep_cache=False)
        best = None
        for prompt in plan.prompts:
            rows = yield from self._after(job, prompt, plan, layers, keep_cache=len(plan.prompts) == 1)
            best = rows if best is None else best
            for edges in sentences:
                tokens = _within(spans, *edges)
                if rows[tokens, 0].sum() > best[tokens, 0].sum():
                    best[tokens] = rows[tokens]
        assert best is not None
        if not (best.isfinite().all() and bare.isfinite().all()):
            raise GenerationError("The model overflowed while checking. Try dtype float32 or bfloat16.")
        hidden = torch.cat([best[:, 2:], best[:, 2:] - bare[:, 2:]], dim=1)
        return TokenScores(spans, -best[:, 0], best[:, 0] - bare[:, 0], best[:, 1], bare[:, 1], hidden)

    def _after(
        self,
        job: AnyJob,
        prompt: Sequence[int],
        plan: ReadingPlan,
        layers: tuple[int, ...],
        *,
        keep_cache: bool,
    ) -> Generator[Need, None, Tensor]:
        """[tokens, 2 + width]: a token's log-probability, the entropy before it, the states after it."""
        info = self.model.info
        lane = Lane(
            self.model.runner,
            [],
            hidden_layers=layers,
            source=prompt if info.has_encoder else (),
            cache_salt=self.cache_salt,
            is_private=self.is_private,
        )
        job.live_lanes.append(lane)
        pieces, measure = [], partial(_measure, len(layers))
        for start in range(0, len(plan.tokens), plan.piece_length):
            piece = plan.tokens[start : start + plan.piece_length]
            # One token more, because the state after a token comes with the prediction of the next.
            opening = info.decoder_start if info.has_encoder else prompt
            rows = yield from read_text(lane, opening, [*piece, piece[-1]], measure, hidden=bool(layers))
            pieces.append(torch.cat([rows[:-1, :2], rows[1:, 2:]], dim=1))
        if not (keep_cache and lane.runner.forks_freely):
            job.drop([lane])
        return torch.cat(pieces)

    def _check_tokens(self, plan: ReadingPlan) -> None:
        info = self.model.info
        largest_in_prompts = max(max(prompt) for prompt in (plan.bare_prompt, *plan.prompts))
        if max(plan.tokens) >= info.vocabulary_size or largest_in_prompts >= info.embedding_rows:
            raise InputError(
                f"The text holds a token that {info.name} has no weights for. Use its own tokenizer."
            )


def _within(spans: Tensor, start: int, end: int) -> Tensor:
    return (spans[:, 0] < end) & (spans[:, 1] > start)


def _measure(layers: int, output: Output, targets: Tensor) -> Tensor:
    at_once = CPU_RULE_ROWS if output.logits.is_cpu else len(targets)
    rows = []
    for logits, tokens in zip(output.logits.split(at_once), targets.split(at_once), strict=True):
        logprobs = logits.float().log_softmax(-1).clamp_min(LOWEST_LOGPROB)
        entropy = -(logprobs.exp() * logprobs).sum(-1, keepdim=True)
        rows.append(torch.cat([logprobs.gather(-1, tokens[:, None]), entropy], dim=1))
    if output.hidden is None:
        return torch.cat(rows)
    hidden = functional.normalize(output.hidden.float().unflatten(1, (layers, -1)), dim=-1)
    return torch.cat([torch.cat(rows), hidden.flatten(1)], dim=1)
