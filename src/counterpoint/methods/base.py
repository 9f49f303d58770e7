"""What a method is: options, the branches that it needs, and a rule over their log-probabilities."""

from __future__ import annotations

import functools
import os
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError
from torch import Tensor

from counterpoint.errors import invalid_value
from counterpoint.methods.maths import plausible
from counterpoint.methods.syntax import write_spec

T = TypeVar("T")
Scope = Literal["ffn", "qv", "all"]


def option(default: T, help: str, **limits: Any) -> T:
    """Declares a method's option. `limits` are pydantic's: `ge`, `gt`, `le`, `lt`, `min_length`."""
    return field(default=default, metadata={"help": help, "limits": limits})


@dataclass(frozen=True)
class AdapterFolder:
    """An adapter that `extract` wrote."""

    path: str
    verify: bool = True


@dataclass(frozen=True)
class ExtractedFrom:
    """An adapter towards `base`, extracted on first use."""

    base: str
    rank: int
    scope: Scope


@dataclass(frozen=True)
class ServedAdapterOff:
    """The served model is a PEFT adapter on a base, and this is the base."""


@dataclass(frozen=True)
class Branch:
    """One view of the text being written: a prompt and a set of weights. The default is the main view."""

    name: str = "main"
    context: bool | str = True
    """Whether the prompt has the request's context, or a passage to put in its place."""
    stand_in: str = ""
    """What a prompt with no context has in its place. A request's own `contrast_prompt` is left as it is."""
    window: int | None = None
    """Keep only this many of the prompt's last tokens."""
    model: str | None = None
    """Another model, with the same vocabulary."""
    own_template: bool = False
    """Build the prompt with that model's chat template, not the main model's."""
    adapter: AdapterFolder | ExtractedFrom | ServedAdapterOff | None = None
    borrows_cache: bool = False
    """Read the main branch's keys and values, and compute only the current token."""
    exits: tuple[int, ...] = ()
    """Hidden states (0 is the embedding) to put through the output head, for `Step.exits`."""


@dataclass(frozen=True)
class Setting:
    """What a method may know of a request and its model before any work starts."""

    layers: int
    tied_embeddings: bool = False
    serves_adapter: bool = False
    summary: bool = False
    scoring: bool = False
    sampling: bool = False


@dataclass(frozen=True)
class Opening:
    """What a method may know of a text before its first token."""

    prompts: Sequence[Sequence[int]]
    """One for each branch."""
    text_of: Callable[[int], str]
    """A token's text, with any space before it."""
    logprobs: Tensor | None = None
    """When scoring: the main branch's, at the prompt's last `prompt_history` positions."""


@dataclass(frozen=True)
class Step:
    """A rule's inputs. Each row is one next-token choice, and no row may affect another."""

    logprobs: tuple[Tensor, ...]
    """One finite float32 [rows, vocabulary] tensor for each branch."""
    allowed: Tensor
    """[rows, vocabulary]: false where a token is banned."""
    eos: tuple[int, ...] = ()
    """The EOS ids, unless they are ignored."""
    exits: tuple[Tensor, ...] = ()
    """Log-probabilities at each of the main branch's `exits`."""
    states: Sequence[Any] = ()
    """One for each row."""


@dataclass(frozen=True)
class Ruling:
    """A rule's outputs. Everything but `scores` and `states` is for the trace."""

    scores: Tensor
    """[rows, vocabulary], with no candidate mask."""
    weight: Tensor | float | None = None
    gate: Tensor | None = None
    rival: Tensor | None = None
    """The log-probabilities that the main branch was set against, if not the second branch's."""
    states: Sequence[Any] | None = None
    """Each row's next state. It is kept only if that row's token is."""


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A way to score the next token. Subclasses are frozen dataclasses whose fields are the options."""

    name: ClassVar[str]
    rival_drafts: ClassVar[bool] = False
    """Whether the second branch is a small model whose best token is worth trying as a draft."""

    def __post_init__(self) -> None:
        for name, validator in _validators(type(self)).items():
            given = getattr(self, name)
            given = os.fspath(given) if isinstance(given, os.PathLike) else given
            try:
                object.__setattr__(self, name, validator.validate_python(given))
            except ValidationError as error:
                raise invalid_value(f"{self.name}'s {name}", given, error) from None

    def __str__(self) -> str:
        changed = [item.name for item in fields(self) if getattr(self, item.name) != item.default]
        return write_spec(self.name, {name: getattr(self, name) for name in changed})

    def prepare(self, setting: Setting) -> Self:
        """Settles the defaults that depend on the setting, or refuses it."""
        return self

    def branches(self) -> tuple[Branch, ...]:
        """The views to compute, the main one first."""
        return (Branch(),)

    @abstractmethod
    def rule(self, step: Step) -> Ruling: ...

    def mask(self, step: Step, ruling: Ruling) -> Tensor:
        """[rows, vocabulary]: the candidates, which are among `step.allowed`."""
        return step.allowed

    def settled(self, ruling: Ruling, candidates: Tensor) -> Tensor:
        """[rows]: where the second branch can change neither the choice nor the state, and so need not run.

        The arguments come from a step in which the main branch stood in for the second.
        """
        return candidates.new_zeros(len(candidates))

    @property
    def can_settle(self) -> bool:
        return type(self).settled is not Method.settled

    @property
    def prompt_history(self) -> int:
        """How many of the prompt's last positions `initial_state` is shown when scoring."""
        return 0

    def initial_state(self, prompt_logprobs: Tensor | None) -> Any:
        """A sequence's first state, or `None` for a rule that keeps none. States are immutable."""
        return None

    def opening_state(self, opening: Opening) -> Any:
        """Takes the place of `initial_state` in a rule that reads the prompts."""
        return self.initial_state(opening.logprobs)


def plausibility_option(default: float) -> float:
    return option(default, "Keep tokens at least this likely, as a share of the likeliest.", ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class Contrast(Method):
    """A method that contrasts views, and so takes a plausibility constraint."""

    plausibility: float = plausibility_option(0.0)

    def mask(self, step: Step, ruling: Ruling) -> Tensor:
        return plausible(step.logprobs[0], self.plausibility, step.allowed)


@dataclass(frozen=True, kw_only=True)
class ContextContrast(Contrast):
    """A contrast between the prompt with its context and the same prompt without it."""

    def branches(self) -> tuple[Branch, ...]:
        return Branch(), Branch("context-free", context=False)


@dataclass(frozen=True, kw_only=True)
class Lookahead(Method):
    """A method that runs each candidate before it chooses, and so gives no scores over the vocabulary."""

    @abstractmethod
    def rank(self, probabilities: Tensor, candidates: Tensor, history: Tensor) -> Tensor:
        """Scores candidates from their probabilities [k] and last hidden states [k, hidden].

        `history` [positions, hidden] holds the last hidden states of the prompt and the output.
        """

    @property
    @abstractmethod
    def width(self) -> int:
        """How many candidates are run at each step."""


def needs_hidden_states(method: Method, branches: Sequence[Branch]) -> bool:
    return isinstance(method, Lookahead) or any(branch.exits for branch in branches)


def _within_float32(value: object) -> object:
    if isinstance(value, float) and abs(value) > torch.finfo(torch.float32).max:
        raise PydanticCustomError("float32", "a number that fits in float32")
    return value


@functools.cache
def _validators(kind: type[Method]) -> dict[str, TypeAdapter[Any]]:
    hints = typing.get_type_hints(kind, include_extras=True)
    config = ConfigDict(allow_inf_nan=False)
    limited: dict[str, Any] = {
        item.name: typing.Annotated[
            hints[item.name], Field(**item.metadata.get("limits", {})), AfterValidator(_within_float32)
        ]
        for item in fields(kind)
    }
    return {name: TypeAdapter(hint, config=config) for name, hint in limited.items()}


def prepare_method(method: Method, setting: Setting) -> Method:
    """The method as it will run, with its defaults settled for this model and request."""
    return method.prepare(setting)
