"""Applies a method to raw logits. Bans and infinities are dealt with here, so that no rule has to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from counterpoint.errors import GenerationError
from counterpoint.methods.base import Contrast, Method, Ruling, Step
from counterpoint.methods.maths import plausible
from counterpoint.transfers import Readout, upload

# Stands in for minus infinity: its exponential is exactly 0, and differences of it are not NaN.
LOWEST_LOGPROB = -1e4


@dataclass(frozen=True)
class Verdict:
    """The result of a method on some rows: what its rule was given, what it returned, and the mask."""

    method: Method
    step: Step
    ruling: Ruling

    @cached_property
    def candidates(self) -> Tensor:
        """A boolean [rows, vocabulary]: the tokens that may be chosen."""
        return run_mask(self.method, self.step, self.ruling)

    @cached_property
    def scores(self) -> Tensor:
        """The rule's [rows, vocabulary] scores, at minus infinity outside the candidates."""
        return torch.where(self.candidates, self.ruling.scores, -math.inf)

    def state(self, row: int) -> Any:
        """Return the method's state after this row's token."""
        states = self.step.states if self.ruling.states is None else self.ruling.states
        return states[row]


def apply_method(
    method: Method, logits: Sequence[Tensor], *, states: Sequence[Any] | None = None, **settings: Any
) -> Verdict:
    """Run a method on `logits` at once. The arguments are those of `open_step` and `judge`."""
    return judge(method, open_step(method, logits, **settings), states)


def open_step(
    method: Method,
    logits: Sequence[Tensor],
    *,
    vocabulary_size: int,
    banned: Sequence[Sequence[int] | Tensor] = (),
    eos: tuple[int, ...] = (),
    exits: Sequence[Tensor] = (),
    previous: Sequence[int] = (),
) -> Step:
    """Make a rule's inputs from `logits`, which has one [rows, head size] tensor for each branch.

    Ids from `vocabulary_size` up are banned in every row, and `banned` lists more ids for each row. `exits`
    are the logits of early layers. `eos` and `previous` go into the `Step` as they are. If the step has
    something `observed`, a caller may read that along with other readouts before it calls `judge`.
    """
    main = logits[0]
    width = max(branch.shape[-1] for branch in logits)

    def normalise(raw: Tensor) -> Tensor:
        logprobs = raw.to(main.device, torch.float32).log_softmax(-1).clamp_min_(LOWEST_LOGPROB)
        missing = width - raw.shape[-1]
        return pad(logprobs, (0, missing), value=LOWEST_LOGPROB) if missing else logprobs

    logprobs = tuple(map(normalise, logits))
    allowed = logprobs[0] > LOWEST_LOGPROB
    allowed[:, vocabulary_size:] = False
    places = [torch.as_tensor(tokens) + row * width for row, tokens in enumerate(banned) if len(tokens)]
    if places:
        allowed.view(-1).index_fill_(0, upload(torch.cat(places), main.device), False)
    step = Step(logprobs, allowed, eos, tuple(map(normalise, exits)), [None] * len(main), previous)
    observed = run_observe(method, step)
    return replace(step, observed=Readout(observed)) if observed else step


def judge(method: Method, step: Step, states: Sequence[Any] | None = None) -> Verdict:
    """Run the method's rule on a step from `open_step`, with the method's state for each row."""
    step = replace(step, states=states) if states else step
    return Verdict(method, step, run_rule(method, step))


def step_rows(step: Step, rows: slice) -> Step:
    """Return some of a step's rows, as a rule with a state needs them: one position after the other."""
    if rows == slice(0, len(step.allowed)):
        return step
    return replace(
        step,
        logprobs=tuple(branch[rows] for branch in step.logprobs),
        allowed=step.allowed[rows],
        exits=tuple(layer[rows] for layer in step.exits),
        states=step.states[rows],
        previous=step.previous[rows],
        observed=step.observed and step.observed.rows(rows),
    )


def run_observe(method: Method, step: Step) -> Mapping[str, Tensor]:
    """Return what the method's rule needs on the host, checked here because a whole batch shares the read."""
    if not _is_built_in_part(method.observe):
        method, step = _with_numeric_plausibility(method), _copied(step)
    elif not _is_built_in_part(method.rule):
        # A user's rule may change the step before it calls an inherited one, which then observes for itself.
        return {}
    observed = method.observe(step)
    if not isinstance(observed, Mapping) or not all(
        isinstance(tensor, Tensor) and tensor.shape[:1] == step.allowed.shape[:1]
        for tensor in observed.values()
    ):
        raise GenerationError(
            f"{method.name}'s observe must return tensors by name, with a row for each row."
        )
    return observed


def run_rule(method: Method, step: Step) -> Ruling:
    """Call the method's rule, and check its result. A user's rule gets copies that it may change in place."""
    if not _is_built_in(method):
        method, step = _with_numeric_plausibility(method), _copied(step)
    ruling = method.rule(step)
    if not isinstance(ruling, Ruling) or ruling.scores.shape != step.allowed.shape:
        raise GenerationError(f"{method.name}'s rule must return a Ruling with [rows, vocabulary] scores.")
    return ruling


def run_mask(method: Method, step: Step, ruling: Ruling) -> Tensor:
    """Return the method's candidates as a boolean [rows, vocabulary], with no banned token among them.

    `plausibility` holds even in a user's `Contrast` whose `mask` does not apply it.
    """
    if _is_built_in(method) or type(method).mask in (Method.mask, Contrast.mask):
        return method.mask(step, ruling) & step.allowed
    candidates = _with_numeric_plausibility(method).mask(_copied(step), ruling) & step.allowed
    if isinstance(method, Contrast) and method.plausibility:
        return plausible(step.logprobs[0], method.plausibility, candidates)
    return candidates


def _is_built_in(method: Method) -> bool:
    return type(method).__module__.startswith("counterpoint.")


def _is_built_in_part(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", None)).startswith("counterpoint.")


def _with_numeric_plausibility(method: Method) -> Method:
    """So that a user's code can compute with `self.plausibility`, which is `None` while unset."""
    if isinstance(method, Contrast) and method.plausibility is None:
        return method.with_plausibility(0.0)
    return method


def _copied(step: Step) -> Step:
    return replace(
        step,
        logprobs=tuple(branch.clone() for branch in step.logprobs),
        allowed=step.allowed.clone(),
        exits=tuple(layer.clone() for layer in step.exits),
    )


def no_finite_score(method: Method) -> GenerationError:
    """Return the error for a row in which no token can be chosen."""
    return GenerationError(
        f"{method.name} left no token with a finite score. Either every token is banned, or the model or "
        "the rule overflowed: try dtype float32 or bfloat16, or a smaller weight."
    )
