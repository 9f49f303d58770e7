"""What is noted about a token on request: its trace and its log-probabilities."""

import math
from collections.abc import Sequence

from torch import Tensor

from counterpoint.completion import Candidate, Logprob, Ranking, TokenLogprobs, TraceStep
from counterpoint.methods.apply import Verdict
from counterpoint.methods.maths import confidence, jsd
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.sampling.sampler import Sampler

RANKED_TOKENS = 20


def take(
    sampler: Sampler,
    texts: TokenTexts,
    token: int,
    verdict: Verdict,
    row: int,
    logits: Tensor,
    seen: Sequence[int],
    position: int,
) -> tuple[TraceStep | None, TokenLogprobs | None]:
    """`logits` and `seen` are the main branch's."""
    options = sampler.options
    trace = logprobs = None
    if options.trace:
        plain = sampler.penalise(plain_scores(verdict, row), logits, seen)
        trace = trace_step(verdict, row, token, int(sampler.draw(plain, position)), options.trace_top, texts)
    if options.logprobs is not None:
        logprobs = token_logprobs(verdict, row, token, options.logprobs, texts)
    return trace, logprobs


def plain_scores(verdict: Verdict, row: int) -> Tensor:
    return verdict.step.logprobs[0][row].masked_fill(~verdict.step.allowed[row], -math.inf)


def gate_at(verdict: Verdict, row: int) -> bool | None:
    return None if verdict.ruling.gate is None else bool(verdict.ruling.gate[row])


def trace_step(
    verdict: Verdict, row: int, token: int, plain_token: int, top: int, texts: TokenTexts
) -> TraceStep:
    main, *others = verdict.step.logprobs
    rival = verdict.ruling.rival if verdict.ruling.rival is not None else next(iter(others), None)
    weight = verdict.ruling.weight
    moved = verdict.scores[row].softmax(-1) - plain_scores(verdict, row).softmax(-1)
    return TraceStep(
        token_id=token,
        text=texts.name(token),
        weight=float(weight[row]) if isinstance(weight, Tensor) else weight,
        gate=gate_at(verdict, row),
        divergence=None if rival is None else float(jsd(main[row], rival[row])),
        effect=min(float(moved.abs().sum()) / 2, 1.0),
        plain_token_id=plain_token,
        plain_text=texts.name(plain_token),
        confidence=float(confidence(main[row])),
        rank_correlation=_rank_correlation(verdict, row),
        top=_rankings(verdict, row, top, texts) if top else (),
    )


def _rankings(verdict: Verdict, row: int, top: int, texts: TokenTexts) -> tuple[Ranking, ...]:
    names = (branch.name for branch in verdict.method.branches())
    views = list(zip(names, verdict.step.logprobs, strict=True))
    rival = verdict.ruling.rival
    if rival is not None and all(rival is not own for _, own in views):
        views.append(("rival", rival))

    def ranking(name: str, logprobs: Tensor) -> Ranking:
        best = logprobs.topk(min(top, int(logprobs.isfinite().sum())))
        pairs = zip(best.indices.tolist(), best.values.exp().tolist(), strict=True)
        return Ranking(name, tuple(Candidate(token, texts.name(token), share) for token, share in pairs))

    contrasted = ranking("contrasted", verdict.scores[row].log_softmax(-1))
    return *(ranking(name, logprobs[row]) for name, logprobs in views), contrasted


def _rank_correlation(verdict: Verdict, row: int) -> float:
    count = min(RANKED_TOKENS, int(verdict.step.allowed[row].sum()))
    best = plain_scores(verdict, row).topk(count).indices
    order = verdict.ruling.scores[row][best].argsort(descending=True, stable=True).tolist()
    squares = sum((new - old) ** 2 for new, old in enumerate(order))
    return float(1 - 6 * squares / max(count**3 - count, 1))


def token_logprobs(verdict: Verdict, row: int, token: int, top: int, texts: TokenTexts) -> TokenLogprobs:
    own, contrasted = verdict.step.logprobs[0][row], verdict.scores[row].log_softmax(-1)

    def entry(index: int) -> Logprob:
        return Logprob(index, texts.name(index), float(own[index]), float(contrasted[index]))

    best = contrasted.topk(min(top, int(verdict.candidates[row].sum()))).indices.tolist()
    return TokenLogprobs(**vars(entry(token)), top=tuple(map(entry, best)))
