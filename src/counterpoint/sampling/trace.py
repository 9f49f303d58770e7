"""Chosen tokens, and what is recorded about them on request: their traces and their log-probabilities."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from counterpoint.completion import Candidate, Logprob, Ranking, TokenLogprobs, TraceStep
from counterpoint.methods.apply import Verdict
from counterpoint.methods.maths import confidence, jsd
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.output.transcript import ChosenToken
from counterpoint.sampling.sampler import Position, draw, penalise, take_rows
from counterpoint.transfers import Readout

RANKED_TOKENS = 20


class Choices(Readout):
    """Tokens at each of some positions. Records are computed for all at once, and read with the tokens."""

    def __init__(
        self,
        verdict: Verdict,
        positions: Sequence[Position],
        tokens: Tensor,
        recorded: Sequence[int] | None = None,
    ) -> None:
        """`tokens` is [positions, alternatives]. `recorded` has the positions that may be written, or all."""
        super().__init__({"token": tokens})
        self.verdict, self._positions = verdict, positions
        if verdict.ruling.gate is not None:
            self.tensors["gate"] = verdict.ruling.gate.to(tokens.device)
        options = {index: positions[index].sampler.options for index in recorded or range(len(positions))}
        traced = [index for index in options if options[index].trace]
        with_logprobs = [index for index in options if options[index].logprobs is not None]
        # Where each token's record stands in the tensors.
        self._traced = {index: place for place, index in enumerate(traced)}
        self._with_logprobs = {index: place for place, index in enumerate(with_logprobs)}
        if traced:
            self.tensors |= _trace_tensors(verdict, [positions[index] for index in traced])
        if with_logprobs:
            subset = [positions[index] for index in with_logprobs]
            self.tensors |= _logprob_tensors(verdict, subset, take_rows(tokens, with_logprobs))

    def token(self, index: int, alternative: int = 0) -> int:
        """One of the tokens at that position."""
        return int(self.values["token"][index][alternative])

    def chosen(self, index: int, texts: TokenTexts, alternative: int = 0) -> ChosenToken:
        """That token with its trace and its log-probabilities, where the options ask for them."""
        token, gates = self.token(index, alternative), self.values.get("gate")
        gate = None if gates is None else bool(gates[self._positions[index].row])
        trace = self._trace_step(index, token, gate, texts) if index in self._traced else None
        logprobs = self._token_logprobs(index, alternative, texts) if index in self._with_logprobs else None
        return ChosenToken(token, gate, trace, logprobs)

    def _trace_step(self, index: int, token: int, gate: bool | None, texts: TokenTexts) -> TraceStep:
        values, place = self.values, self._traced[index]
        weight, top = self.verdict.ruling.weight, self._positions[index].sampler.options.trace_top
        plain_token = values["plain token"][place]
        return TraceStep(
            token_id=token,
            text=texts.name(token),
            weight=float(values["weight"][place]) if isinstance(weight, Tensor) else weight,
            gate=gate,
            divergence=values["divergence"][place] if "divergence" in values else None,
            effect=min(values["moved"][place] / 2, 1.0),
            plain_token_id=plain_token,
            plain_text=texts.name(plain_token),
            confidence=values["confidence"][place],
            rank_correlation=_rank_correlation(values["ruled"][place][: values["allowed"][place]]),
            top=self._rankings(place, top, texts) if top else (),
        )

    def _rankings(self, place: int, top: int, texts: TokenTexts) -> tuple[Ranking, ...]:
        """The best tokens of each branch, and last those of the method."""
        names = [name for name, _ in _views(self.verdict)] + ["contrasted"]
        columns = (self.values[name][place] for name in ("ranked", "ranked shares", "ranked count"))
        rankings = []
        for name, tokens, shares, count in zip(names, *columns, strict=True):
            pairs = zip(tokens[: min(top, count)], shares, strict=False)
            rankings.append(
                Ranking(name, tuple(Candidate(token, texts.name(token), share) for token, share in pairs))
            )
        return tuple(rankings)

    def _token_logprobs(self, index: int, alternative: int, texts: TokenTexts) -> TokenLogprobs:
        place = self._with_logprobs[index]
        count = min(self._positions[index].sampler.options.logprobs or 0, self.values["candidates"][place])
        first = len(self.values["token"][index])
        rows = (self.values[name][place] for name in ("listed", "model", "contrasted"))
        columns = ([row[alternative], *row[first : first + count]] for row in rows)
        written, *top = (
            Logprob(token, texts.name(token), model, contrasted)
            for token, model, contrasted in zip(*columns, strict=True)
        )
        return TokenLogprobs(**vars(written), top=tuple(top))


def _trace_tensors(verdict: Verdict, positions: Sequence[Position]) -> dict[str, Tensor]:
    """What the traces are made from. Each tensor has a row for each position."""
    rows, ruling = [position.row for position in positions], verdict.ruling
    main, allowed, scores = (
        take_rows(whole, rows) for whole in (verdict.step.logprobs[0], verdict.step.allowed, verdict.scores)
    )
    plain_scores = main.masked_fill(~allowed, -math.inf)
    likeliest = plain_scores.topk(min(RANKED_TOKENS, main.shape[1])).indices
    tensors = {
        "plain token": draw(penalise(plain_scores, positions), positions),
        "moved": (scores.softmax(-1) - plain_scores.softmax(-1)).abs().sum(-1),
        "confidence": confidence(main),
        "allowed": allowed.sum(-1),
        "ruled": take_rows(ruling.scores, rows).gather(-1, likeliest),
    }
    if isinstance(ruling.weight, Tensor):
        tensors["weight"] = take_rows(ruling.weight.to(main.device), rows).reshape(len(rows))
    rival = ruling.rival if ruling.rival is not None else next(iter(verdict.step.logprobs[1:]), None)
    if rival is not None:
        tensors["divergence"] = jsd(main, take_rows(rival, rows))
    top = max(position.sampler.options.trace_top for position in positions)
    if top:
        views = [take_rows(logprobs, rows) for _, logprobs in _views(verdict)] + [scores.log_softmax(-1)]
        best = torch.stack(views, dim=1).topk(min(top, main.shape[1]))  # [rows, views, top]
        tensors["ranked"], tensors["ranked shares"] = best.indices, best.values.exp()
        tensors["ranked count"] = best.values.isfinite().sum(-1)
    return tensors


def _views(verdict: Verdict) -> list[tuple[str, Tensor]]:
    """Each branch's log-probabilities by its name, and the rule's rival if that is none of them."""
    names = [branch.name for branch in verdict.method.branches()]
    views = list(zip(names, verdict.step.logprobs, strict=True))
    rival = verdict.ruling.rival
    if rival is not None and all(rival is not logprobs for logprobs in verdict.step.logprobs):
        views.append(("rival", rival))
    return views


def _rank_correlation(ruled: Sequence[float]) -> float:
    """Spearman's rho between the main branch's ranks of its best tokens and the method's scores of them."""
    count = len(ruled)
    order = sorted(range(count), key=lambda rank: -ruled[rank])
    squares = sum((new - old) ** 2 for new, old in enumerate(order))
    return float(1 - 6 * squares / max(count**3 - count, 1))


def _logprob_tensors(verdict: Verdict, positions: Sequence[Position], tokens: Tensor) -> dict[str, Tensor]:
    """The log-probabilities of each position's tokens, and after them those of the method's best tokens."""
    rows = [position.row for position in positions]
    contrasted = take_rows(verdict.scores, rows).log_softmax(-1)
    top = max(position.sampler.options.logprobs or 0 for position in positions)
    best = contrasted.topk(min(top, contrasted.shape[1])).indices
    listed = torch.cat([tokens.clamp_min(0), best], dim=1)
    return {
        "listed": listed,
        "model": take_rows(verdict.step.logprobs[0], rows).gather(-1, listed),
        "contrasted": contrasted.gather(-1, listed),
        "candidates": take_rows(verdict.candidates, rows).sum(-1),
    }
