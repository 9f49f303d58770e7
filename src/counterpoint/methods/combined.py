"""Two methods in one, written `adacad + lgcd:base=MODEL`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from counterpoint.errors import InputError
from counterpoint.methods.apply import LOWEST_LOGPROB, run_mask, run_observe, run_rule
from counterpoint.methods.base import (
    Branch,
    ContextContrast,
    Method,
    Opening,
    Ruling,
    Setting,
    Step,
    prepare_method,
)
from counterpoint.methods.lgcd import LGCD
from counterpoint.methods.maths import confidence


@dataclass(frozen=True, kw_only=True)
class _Rulings(Ruling):
    """Keeps what each part's mask needs."""

    context: Ruling
    corrected: Tensor
    recall: Ruling


@dataclass(frozen=True)
class Combined(Method):
    """A context method, and then LGCD with that method's distribution in place of the fine-tune's."""

    context: ContextContrast
    recall: LGCD

    def __post_init__(self) -> None:
        if not (isinstance(self.context, ContextContrast) and isinstance(self.recall, LGCD)):
            names = " and ".join(getattr(part, "name", repr(part)) for part in (self.context, self.recall))
            raise InputError(
                f"{names} cannot be combined. Join a context method to lgcd: 'adacad + lgcd:base=MODEL'."
            )
        object.__setattr__(self, "name", f"{self.context.name} + {self.recall.name}")

    def __str__(self) -> str:
        return f"{self.context} + {self.recall}"

    def prepare(self, setting: Setting) -> Self:
        """Prepare both parts."""
        context: Any = prepare_method(self.context, setting)
        return replace(self, context=context, recall=self.recall.prepare(setting))

    def branches(self) -> tuple[Branch, ...]:
        """Return the context method's branches, then LGCD's base."""
        return *self.context.branches(), *self.recall.branches()[1:]

    @property
    def prompt_history(self) -> int:
        """The longer of the two parts' histories."""
        return max(self.context.prompt_history, self.recall.prompt_history)

    def opening_state(self, opening: Opening) -> tuple[Any, Any] | None:
        """Return the pair of the parts' first states, or `None` if neither keeps one."""

        def state_of(part: Method, prompts: Sequence[Sequence[int]]) -> Any:
            history, logprobs = part.prompt_history, opening.logprobs
            shown = logprobs[-history:] if logprobs is not None and history else None
            return part.opening_state(replace(opening, prompts=prompts, logprobs=shown))

        prompts, count = opening.prompts, len(self.context.branches())
        first = state_of(self.context, prompts[:count])
        second = state_of(self.recall, [prompts[0], *prompts[count:]])
        return None if first is None and second is None else (first, second)

    def observe(self, step: Step) -> Mapping[str, Tensor]:
        """Return what the context method needs on the host. LGCD needs nothing."""
        return run_observe(self.context, self._context_step(step))

    def rule(self, step: Step) -> Ruling:
        """Apply the context method, then LGCD to the distribution that it gives."""
        context_step = self._context_step(step)
        context = run_rule(self.context, context_step)
        corrected = context.scores.log_softmax(-1).clamp_min(LOWEST_LOGPROB)
        recall_step = self._recall_step(step, corrected, step.allowed)
        # A token that the context method rules out must not shut the gate. Bans come after the gate.
        kept = run_mask(self.context, replace(context_step, allowed=torch.ones_like(step.allowed)), context)
        sureness = confidence(context.scores.masked_fill(~kept, -math.inf).log_softmax(-1))
        recall = self.recall.gated(recall_step, sureness)
        states = None
        if step.states[0] is not None:
            firsts, seconds = context.states or context_step.states, recall.states or recall_step.states
            states = list(zip(firsts, seconds, strict=True))
        return _Rulings(
            scores=recall.scores,
            weight=context.weight,
            gate=recall.gate,
            rival=context.rival,
            states=states,
            context=context,
            corrected=corrected,
            recall=recall,
        )

    def mask(self, step: Step, ruling: Ruling) -> Tensor:
        """Apply LGCD's mask among the tokens that the context method keeps."""
        assert isinstance(ruling, _Rulings)
        kept = run_mask(self.context, self._context_step(step), ruling.context)
        return self.recall.mask(self._recall_step(step, ruling.corrected, kept), ruling.recall)

    def _context_step(self, step: Step) -> Step:
        logprobs = step.logprobs[: len(self.context.branches())]
        return replace(step, logprobs=logprobs, states=_part_states(step, 0))

    def _recall_step(self, step: Step, corrected: Tensor, allowed: Tensor) -> Step:
        base = step.logprobs[len(self.context.branches()) :] or step.logprobs[:1]  # base=self has no branch
        return replace(step, logprobs=(corrected, *base), allowed=allowed, states=_part_states(step, 1))


def _part_states(step: Step, part: int) -> Sequence[Any]:
    return [state and state[part] for state in step.states]


def parts_of(method: Method) -> tuple[Method, ...]:
    """Return the two parts of a combined method, or any other method by itself."""
    return (method.context, method.recall) if isinstance(method, Combined) else (method,)
