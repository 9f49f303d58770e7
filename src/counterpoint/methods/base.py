"""The classes that define a decoding method.

A method has options (its fields), branches (the prompts and weights that the engine runs for it) and a rule,
which turns the branches' next-token log-probabilities into scores.
"""

from __future__ import annotations

import copy
import functools
import os
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError
from torch import Tensor

from counterpoint.errors import invalid_value
from counterpoint.methods.maths import plausible
from counterpoint.methods.syntax import write_spec
from counterpoint.transfers import Readout

T = TypeVar("T")
# Which matrices an extracted adapter covers: feed-forward, query and value, or every linear layer.
Scope = Literal["ffn", "qv", "all"]

# Sampling with no mask can draw a token that every branch finds absurd.
SAMPLING_PLAUSIBILITY = 0.1


def option(default: T, help: str, **limits: Any) -> T:
    """Declare a field of a method as an option.

    `help` is what `counterpoint methods` prints. `limits` are pydantic's: `ge`, `gt`, `le`, `lt` and
    `min_length`.
    """
    return field(default=default, metadata={"help": help, "limits": limits})


@dataclass(frozen=True)
class AdapterFolder:
    """The adapter that `extract` wrote to `path`. With `verify`, it must have been made for this model."""

    path: str
    verify: bool = True


@dataclass(frozen=True)
class ExtractedFrom:
    """An adapter that moves the model towards `base`. It is extracted on first use, and cached."""

    base: str
    rank: int
    scope: Scope


@dataclass(frozen=True)
class ServedAdapterOff:
    """The base under a model that is itself a PEFT adapter: the same weights, with that adapter off."""


@dataclass(frozen=True)
class Branch:
    """A prompt and a set of weights that read the text being written.

    Every branch receives the same generated tokens. `Branch()` is the request's prompt on the main model.
    """

    name: str = "main"
    """What traces and error messages call it."""
    context: bool | str = True
    """Whether the prompt has the request's context, or a passage to put in its place."""
    stand_in: str = ""
    """The text that stands where a dropped context stood. A request's `contrast_prompt` is left as it is."""
    window: int | None = None
    """Keep only this many of the prompt's last tokens."""
    model: str | None = None
    """Another model, with the same vocabulary."""
    own_template: bool = False
    """Build the prompt with that model's chat template, not the main model's."""
    adapter: AdapterFolder | ExtractedFrom | ServedAdapterOff | None = None
    """An adapter to run the main model with."""
    borrows_cache: bool = False
    """Read the main branch's keys and values, and compute only the current token."""
    exits: tuple[int, ...] = ()
    """Hidden states (0 is the embedding) to put through the output head, for `Step.exits`."""
    chat_stand_in: str | None = None
    """If set, this stands in place of `stand_in` in a prompt that a chat template writes."""


@dataclass(frozen=True)
class Setting:
    """The facts about a request and its model that `Method.prepare` is given."""

    layers: int
    """How many layers the model has."""
    tied_embeddings: bool = False
    """Whether the output head shares the embedding's weights."""
    serves_adapter: bool = False
    """Whether the model is a PEFT adapter on a base."""
    summary: bool = False
    """Whether the request's template asks for a summary."""
    scoring: bool = False
    """Whether given text is scored, and none generated."""
    sampling: bool = False
    """Whether tokens are sampled, at a temperature above 0."""


@dataclass(frozen=True)
class Asked:
    """What a request asks of the model, which its prompt's tokens do not tell apart from the rest."""

    question: str = ""
    """The question, or the last user message without its documents, or else the prompt without context."""
    chat: bool = False
    """Whether a chat template wrote the prompts."""
    summary: bool = False
    """Whether the request's template asks for a summary."""


@dataclass(frozen=True)
class Opening:
    """The facts about a sequence, before its first token, that `Method.opening_state` is given."""

    prompts: Sequence[Sequence[int]]
    """The prompt's token ids, for each branch."""
    text_of: Callable[[int], str]
    """Gives a token's text, with any space before it."""
    logprobs: Tensor | None = None
    """When scoring: the main branch's log-probabilities at the prompt's last `prompt_history` positions."""
    asked: Asked = Asked()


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
    """The method's state for each row."""
    previous: Sequence[int] = ()
    """The token before each row's, in the main branch. Before the first, it is the prompt's last."""
    observed: Readout | None = None
    """What `Method.observe` returned: its `tensors`, and their `values` as lists on the host."""


@dataclass(frozen=True)
class Ruling:
    """A rule's outputs. `weight`, `gate` and `rival` only go into the trace."""

    scores: Tensor
    """[rows, vocabulary], with no candidate mask."""
    weight: Tensor | float | None = None
    """How strongly the contrast acted: one number, or one for each row."""
    gate: Tensor | None = None
    """[rows]: where a gated method consulted its second branch."""
    rival: Tensor | None = None
    """The log-probabilities that the main branch was set against, if not the second branch's."""
    states: Sequence[Any] | None = None
    """Each row's next state. It is kept only if that row's token is."""


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A way to score the next token.

    A subclass is a frozen dataclass whose fields are its options. It sets `name` and defines `rule`.
    `str(method)` is its spec, such as `cad:alpha=0.5`.
    """

    name: ClassVar[str]
    rival_drafts: ClassVar[bool] = False
    """Whether the second branch is a small model that can draft tokens for speculative decoding."""

    def __post_init__(self) -> None:
        for name, validator in _validators(type(self)).items():
            given = getattr(self, name)
            if isinstance(given, os.PathLike):
                given = os.fspath(given)
            try:
                object.__setattr__(self, name, validator.validate_python(given))
            except ValidationError as error:
                raise invalid_value(f"{self.name}'s {name}", given, error) from None

    def __str__(self) -> str:
        changed = [item.name for item in fields(self) if getattr(self, item.name) != item.default]
        return write_spec(self.name, {name: getattr(self, name) for name in changed})

    def prepare(self, setting: Setting) -> Self:
        """Return this method with the defaults that depend on `setting` filled in, or raise `InputError`."""
        return self

    def branches(self) -> tuple[Branch, ...]:
        """Return the branches that the engine must run, the main one first."""
        return (Branch(),)

    def observe(self, step: Step) -> Mapping[str, Tensor]:
        """Return the tensors that the rule needs on the host, each with a row for each of the step's.

        The engine reads them for the whole batch at once. The step has no `states` yet.
        """
        return {}

    @abstractmethod
    def rule(self, step: Step) -> Ruling:
        """Score every token of the vocabulary, for each row of `step`."""

    def mask(self, step: Step, ruling: Ruling) -> Tensor:
        """Return the tokens that may be chosen, as a boolean [rows, vocabulary] within `step.allowed`."""
        return step.allowed

    def settled(self, ruling: Ruling, candidates: Tensor) -> Tensor:
        """Return a boolean [rows]: where the second branch can change neither the choice nor the state.

        The engine skips that branch's forward pass there. `ruling` and `candidates` come from a step in
        which the main branch stood in for the second.
        """
        return candidates.new_zeros(len(candidates))

    @property
    def can_settle(self) -> bool:
        """Whether the class defines `settled`, so that its second branch may sometimes be skipped."""
        return type(self).settled is not Method.settled

    @property
    def prompt_history(self) -> int:
        """How many of the prompt's last positions `initial_state` is shown when scoring."""
        return 0

    def initial_state(self, prompt_logprobs: Tensor | None) -> Any:
        """Return a sequence's first state, which must be immutable, or `None` if the rule keeps none.

        `prompt_logprobs` is `Opening.logprobs`.
        """
        return None

    def opening_state(self, opening: Opening) -> Any:
        """Return a sequence's first state. Define this in place of `initial_state` to read the prompts."""
        return self.initial_state(opening.logprobs)


def plausibility_option(default: T) -> T:
    """Declare the `plausibility` option with this default."""
    help = "Keep tokens at least this likely, as a share of the likeliest."
    if default is None:
        help += f" {SAMPLING_PLAUSIBILITY} when sampling, else 0."
    return option(default, help, ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class Contrast(Method):
    """A method that sets branches against each other, among the tokens that the main one finds plausible."""

    plausibility: float | None = plausibility_option(None)

    def mask(self, step: Step, ruling: Ruling) -> Tensor:
        """Keep the tokens that the main branch finds at least `plausibility` times as likely as its best."""
        return plausible(step.logprobs[0], self.plausibility or 0, step.allowed)

    def with_plausibility(self, ratio: float | None) -> Self:
        """Return a copy with this `plausibility`, without running a subclass's `__post_init__` again."""
        changed = copy.copy(self)
        object.__setattr__(changed, "plausibility", ratio)
        return changed


@dataclass(frozen=True, kw_only=True)
class ContextContrast(Contrast):
    """A contrast between the prompt with its context and the same prompt without it."""

    def branches(self) -> tuple[Branch, ...]:
        """Return the branch with the context, then the one without."""
        return Branch(), Branch("context-free", context=False)


@dataclass(frozen=True, kw_only=True)
class Lookahead(Method):
    """A method that runs each candidate before it chooses, and so gives no scores over the vocabulary."""

    @abstractmethod
    def rank(self, probabilities: Tensor, candidates: Tensor, history: Tensor) -> Tensor:
        """Return [texts, k] scores for each text's k candidates, whose `probabilities` have that shape too.

        `candidates` [texts, k, hidden] are their last hidden states, and `history` [texts, positions, hidden]
        those of the prompt and the output. A shorter text's history repeats its last position.
        """

    @property
    @abstractmethod
    def width(self) -> int:
        """How many candidates are run at each step."""


def prepare_method(method: Method, setting: Setting) -> Method:
    """Return the method that runs for a request, with every default that depends on `setting` filled in.

    The mask for sampling is set here and not in `Contrast.prepare`, which a subclass may replace.
    """
    method = method.prepare(setting)
    if not isinstance(method, Contrast) or type(method).plausibility is not None:
        return method
    if setting.sampling and method.plausibility is None:
        return method.with_plausibility(SAMPLING_PLAUSIBILITY)
    if not setting.sampling and method.plausibility == 0:
        # It is the default here, so the two spellings give one spec and share a batch.
        return method.with_plausibility(None)
    return method


def needs_hidden_states(method: Method, branches: Sequence[Branch]) -> bool:
    """Whether the model must return hidden states, and not only logits, for this method's `branches`."""
    return isinstance(method, Lookahead) or any(branch.exits for branch in branches)


def _within_float32(value: object) -> object:
    if isinstance(value, float) and abs(value) > torch.finfo(torch.float32).max:
        raise PydanticCustomError("float32", "a number that fits in float32")
    return value


@functools.cache
def _validators(kind: type[Method]) -> dict[str, TypeAdapter[Any]]:
    """One validator for each option, made from its annotation and its limits."""
    hints = typing.get_type_hints(kind, include_extras=True)
    validators = {}
    for item in fields(kind):
        limits = Field(**item.metadata.get("limits", {}))
        limited: Any = typing.Annotated[hints[item.name], limits, AfterValidator(_within_float32)]
        validators[item.name] = TypeAdapter(limited, config=ConfigDict(allow_inf_nan=False))
    return validators
