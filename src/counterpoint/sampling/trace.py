"""What is recorded about a chosen token on request: its trace and its log-probabilities."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from counterpoint.completion import Candidate, Logprob, Ranking, TokenLogprobs, TraceStep
from counterpoint.methods.apply import Verdict
from counterpoint.methods.maths import confidence, jsd
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.output.transcript import ChosenToken
from counterpoint.sampling.sampler import Sampler

RANKED_TOKENS = 20


class ScoredPosition(NamedTuple):
    """One position of a text, after the method's rule."""

    verdict: Verdict
    row: int
    """Its row in the verdict."""
    logits: Tensor
    """The main branch's raw logits."""
    seen: Sequence[int]
    """The main branch's tokens before it."""
    position: int
    """Its place in the answer."""


def record_choice(
    token: int, gate: bool | None, scored: ScoredPosition, sampler: Sampler, texts: TokenTexts
) -> ChosenToken:
    """The token with its trace and its log-probabilities, where the options ask for them."""
    options = sampler.options
    trace = _trace_step(token, gate, scored, sampler, texts) if options.trace else None
    logprobs = None if options.logprobs is None else _token_logprobs(token, scored, options.logprobs, texts)
    return ChosenToken(token, gate, trace, logprobs)


def _trace_step(
    token: int, gate: bool | None, scored: ScoredPosition, sampler: Sampler, texts: TokenTexts
) -> TraceStep:
    verdict, row = scored.verdict, scored.row
    main, *others = verdict.step.logprobs
    rival = verdict.ruling.rival if verdict.ruling.rival is not None else next(iter(others), None)
    plain_scores = main[row].masked_fill(~verdict.step.allowed[row], -math.inf)
    plain_token = int(
        sampler.draw(sampler.penalise(plain_scores, scored.logits, scored.seen), scored.position)
    )
    moved = verdict.scores[row].softmax(-1) - plain_scores.softmax(-1)
    weight, top = verdict.ruling.weight, sampler.options.trace_top
    return TraceStep(
        token_id=token,
        text=texts.name(token),
        weight=float(weight[row]) if isinstance(weight, Tensor) else weight,
        gate=gate,
        divergence=None if rival is None else float(jsd(main[row], rival[row])),
        effect=min(float(moved.abs().sum()) / 2, 1.0),
        plain_token_id=plain_token,
        plain_text=texts.name(plain_token),
        confidence=float(confidence(main[row])),
        rank_correlation=_rank_correlation(verdict, row, plain_scores),
        top=_rankings(verdict, row, top, texts) if top else (),
    )


def _rankings(verdict: Verdict, row: int, top: int, texts: TokenTexts) -> tuple[Ranking, ...]:
    """The best tokens of each branch, and last those of the method."""
    names = [branch.name for branch in verdict.method.branches()]
    views = [(name, logprobs[row]) for name, logprobs in zip(names, verdict.step.logprobs, strict=True)]
    rival = verdict.ruling.rival
    if rival is not None and all(rival is not logprobs for logprobs in verdict.step.logprobs):
        views.append(("rival", rival[row]))
    views.append(("contrasted", verdict.scores[row].log_softmax(-1)))

    rankings = []
    for name, logprobs in views:
        best = logprobs.topk(min(top, int(logprobs.isfinite().sum())))
        pairs = zip(best.indices.tolist(), best.values.exp().tolist(), strict=True)
        candidates = tuple(Candidate(token, texts.name(token), share) for token, share in pairs)
        rankings.append(Ranking(name, candidates))
    return tuple(rankings)


def _rank_correlation(verdict: Verdict, row: int, plain_scores: Tensor) -> float:
    """Spearman's rho between the main branch's ranks of its best tokens and the method's."""
    count = min(RANKED_TOKENS, int(verdict.step.allowed[row].sum()))
    best = plain_scores.topk(count).indices
    order = verdict.ruling.scores[row][best].argsort(descending=True, stable=True).tolist()
    squares = sum((new - old) ** 2 for new, old in enumerate(order))
    return float(1 - 6 * squares / max(count**3 - count, 1))


def _token_logprobs(token: int, scored: ScoredPosition, top: int, texts: TokenTexts) -> TokenLogprobs:
    verdict, row = scored.verdict, scored.row
    main, contrasted = verdict.step.logprobs[0][row], verdict.scores[row].log_softmax(-1)

    def entry(index: int) -> Logprob:
        return Logprob(index, texts.name(index), float(main[index]), float(contrasted[index]))

    best = contrasted.topk(min(top, int(verdict.candidates[row].sum()))).indices.tolist()
    return TokenLogprobs(**vars(entry(token)), top=tuple(map(entry, best)))
