"""Fits a probe on labelled answers, and measures it on answers that it was not fitted on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from counterpoint.checking.probe import Probe, probe_layers
from counterpoint.checking.review import ReadAnswer
from counterpoint.checking.statistics import auroc, logistic_regression, ridge_regression
from counterpoint.checking.support import ReadSentence
from counterpoint.errors import InputError
from counterpoint.models.info import ModelInfo
from counterpoint.prompts.context import RequestContext
from counterpoint.request import LabelledAnswer

FOLDS = 5
LEAST_OF_EACH_LABEL = 10
RIDGE_PENALTY = 3.0
# Made-up faults are commoner and plainer than real ones, so a probe from them has only this much say.
MADE_UP_WEIGHT = 0.1


@dataclass(frozen=True)
class ProbeReport:
    """What a probe was fitted on, and the AUROC of three ways to tell those sentences apart."""

    sentences: int
    unsupported: int
    word_overlap: float
    """By the count of words that the documents lack."""
    without_probe: float
    with_probe: float
    """Each sentence is judged by a probe that saw no answer to the same documents."""


@dataclass(frozen=True)
class LabelledClaim:
    """A sentence to learn from. Those with the same `group` have the same documents."""

    claim: ReadSentence
    supported: bool
    group: int


def check_labels(item: object) -> LabelledAnswer:
    """Returns the item, or raises `InputError` unless it is an answer with a label that can be used."""
    if not isinstance(item, LabelledAnswer):
        raise InputError(f"A probe is fitted on LabelledAnswers, not on {item!r:.80}.")
    if item.unsupported is None and item.supported is None:
        raise InputError(f"The answer {item.answer!r:.60} has no label. Give it unsupported or supported.")
    for start, end in item.unsupported or ():
        if not 0 <= start < end <= len(item.answer):
            raise InputError(f"The answer {item.answer!r:.60} has no part from {start} to {end}.")
    return item


def gather_examples(
    answers: Sequence[LabelledAnswer], readings: Iterable[ReadAnswer | Exception]
) -> list[LabelledClaim]:
    """Gives each claim of the answers its label. Raises the error of an answer that could not be read."""
    groups: dict[int, int] = {}
    examples = []
    for item, reading in zip(answers, readings, strict=True):
        if isinstance(reading, Exception):
            reading.add_note(f"The answer was {item.answer!r:.60}.")
            raise reading
        group = groups.setdefault(hash(RequestContext(item.request).text()), len(groups))
        if item.unsupported is None and not item.supported:
            # The label does not say which sentence is at fault, so only the likeliest is learnt from.
            weakest = sorted(reading.claims, key=lambda claim: claim.support(claim.log_odds))[:1]
            examples += [LabelledClaim(claim, False, group) for claim in weakest]
            continue
        for claim in reading.claims:
            is_marked = any(start < claim.end and end > claim.start for start, end in item.unsupported or ())
            examples.append(LabelledClaim(claim, not is_marked, group))
    return examples


def fit_probe(
    examples: Sequence[LabelledClaim], info: ModelInfo, fingerprint: str, *, made_up: bool = False
) -> tuple[Probe, ProbeReport]:
    """Fits a probe for the model that read the examples. `made_up` is as in `LLM.fit_probe`."""
    _check_enough(examples)
    claims = [example.claim for example in examples]
    labels = torch.tensor([float(example.supported) for example in examples])
    folds = torch.tensor([example.group % FOLDS for example in examples])
    hidden = torch.stack([claim.hidden for claim in claims if claim.hidden is not None])
    by_signals = torch.tensor([claim.log_odds for claim in claims])

    # A probe fits its own rows far too well, so it is weighted and calibrated on rows that it did not see.
    held_out = torch.zeros(len(examples))
    for fold in range(FOLDS):
        weights, bias = ridge_regression(hidden[folds != fold], labels[folds != fold], RIDGE_PENALTY)
        held_out[folds == fold] = hidden[folds == fold] @ weights + bias
    slopes, offset = logistic_regression(torch.stack([by_signals, held_out], dim=1), labels, penalty=1)
    signals_weight, probe_weight = slopes.tolist()
    if made_up:
        signals_weight, probe_weight = 1.0, MADE_UP_WEIGHT * max(probe_weight, 0)
        offset = -probe_weight * float(held_out.mean())

    weights, bias = ridge_regression(hidden, labels, RIDGE_PENALTY)
    probe = Probe(
        model=info.name,
        fingerprint=fingerprint,
        layers=probe_layers(info),
        weights=tuple(float(f"{weight:.6g}") for weight in (probe_weight * weights).tolist()),
        signals_weight=signals_weight,
        bias=probe_weight * bias + offset,
    )

    def area(log_odds: torch.Tensor) -> float:
        supports = [claim.support(value) for claim, value in zip(claims, log_odds.tolist(), strict=True)]
        return auroc(supports, labels)

    report = ProbeReport(
        sentences=len(examples),
        unsupported=len(examples) - int(labels.sum()),
        word_overlap=auroc([-len(claim.overlap.missing) for claim in claims if claim.overlap], labels),
        without_probe=area(by_signals),
        with_probe=area(signals_weight * by_signals + probe_weight * held_out + offset),
    )
    return probe, report


def _check_enough(examples: Sequence[LabelledClaim]) -> None:
    supported = sum(example.supported for example in examples)
    unsupported, groups = len(examples) - supported, len({example.group % FOLDS for example in examples})
    if min(supported, unsupported) < LEAST_OF_EACH_LABEL or groups < FOLDS:
        raise InputError(
            f"A probe needs at least {LEAST_OF_EACH_LABEL} supported and {LEAST_OF_EACH_LABEL} unsupported "
            f"sentences, about {FOLDS} or more different documents. These answers have {supported} supported "
            f"and {unsupported} unsupported. Give more rows."
        )
