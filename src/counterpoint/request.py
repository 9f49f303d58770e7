"""What a user asks for: text to write (`Request`), to score (`Query`) or to check (`CheckRequest`)."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from counterpoint.documents.document import Document, as_document
from counterpoint.documents.excerpts import context_items
from counterpoint.errors import InputError
from counterpoint.habits import OTHER_NAMES, advice_on
from counterpoint.options import CitedUnit, DecodingOptions, Options

if TYPE_CHECKING:
    from counterpoint.methods import Method

Message = Mapping[str, Any]
"""One turn of a conversation, as OpenAI's API and chat templates have it."""

Context = str | Document | os.PathLike[str] | Sequence[Any]
"""One document or a list of them. docs/documents.md has the forms that each may take."""

PLACEHOLDER = re.compile(r"\{(context|question|topic)\}")

PRIVATE = ""
"""The `cache_salt` of a request that shares nothing with any other."""


@dataclass(frozen=True)
class Template:
    """A prompt with `{context}` and the same without it. `{question}` and `{topic}` may stand in both."""

    with_context: str
    without_context: str
    summary: bool = False
    """Whether it asks for a summary, which sets AdaCAD's default floor."""
    for_chat: Template | None = None
    """The wording of the user's turn under a chat template, if that differs."""

    def __post_init__(self) -> None:
        if "{context}" not in self.with_context or "{context}" in self.without_context:
            raise InputError("A template needs {context} in its first prompt, and not in its second.")

    def uses(self, field: str) -> bool:
        """Whether either prompt has the placeholder of this field."""
        return f"{{{field}}}" in self.with_context + self.without_context

    def fill(self, values: Mapping[str, str]) -> str:
        """Return the prompt for these `values`, which is the second one if their context is empty.

        Braces inside the values stay text.
        """
        wording = self.with_context if values["context"] else self.without_context
        return PLACEHOLDER.sub(lambda match: values[match[1]], wording)


class _AdvisesOnHabits(type):
    """Answers a keyword of transformers' with its replacement, where Python would say only "unexpected"."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        """Make the object."""
        for name in sorted(keywords.keys() & OTHER_NAMES):
            raise InputError(f"Unknown option {name!r}. {advice_on(name, keywords[name])}")
        return super().__call__(*arguments, **keywords)


@dataclass(frozen=True)
class Request(metaclass=_AdvisesOnHabits):
    """One text to write, given as a `question`, as `messages` or as a verbatim `prompt`.

    A method or option set here wins over the one given to the call. A request is checked when it is
    run, so that a bad one fails alone in a batch.
    """

    question: str | None = None
    _: KW_ONLY
    context: Context | None = None
    """The documents to answer from."""
    template: str | Template | None = None
    """The wording around the question: a built-in template's name, or your own."""
    topic: str | None = None
    messages: Sequence[Message] | None = None
    prompt: str | None = None
    contrast_prompt: str | None = None
    """The verbatim prompt of the branch that has no context."""
    context_between: Sequence[tuple[str, str]] | None = None
    """Pairs of delimiters around context that already stands in the messages or the prompt."""
    context_in_tools: bool | None = None
    """Whether the results of tool calls, among the messages, are context."""
    find_context: bool | None = None
    """Whether to look for context where RAG applications put it, and in the results of tool calls.

    By default it is looked for in `messages`, unless the request says where its context is or how to word it.
    """
    chat: bool | None = None
    """Whether a question goes through the chat template. By default it does if the model has one."""
    method: str | Method | None = None
    cache_salt: str | None = None
    """Requests share cached prefixes only if their salts are equal. An empty salt shares with none."""

    # The decoding options. `DecodingOptions` has their meanings and defaults.
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    response_format: Mapping[str, Any] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    beams: int | None = None
    length_penalty: float | None = None
    first_line: bool | None = None
    ignore_eos: bool | None = None
    truncate: bool | None = None
    retrieve: int | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    trace: bool | None = None
    trace_top: int | None = None
    logprobs: int | None = None
    cite: bool | CitedUnit | None = None
    cite_threshold: float | None = None
    check: bool | None = None
    check_threshold: float | None = None
    probe: str | os.PathLike[str] | None = None
    verifier: str | os.PathLike[str] | None = None
    abstain: bool | float | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The decoding options that this request sets."""
        values = {name: getattr(self, name) for name in DecodingOptions.model_fields}
        return {name: value for name, value in values.items() if value is not None}

    def validate(self) -> None:
        """Raises `InputError` for fields of the wrong type, and for fields that do not belong together."""
        self._check_types()
        forms = [name for name in ("question", "messages", "prompt") if getattr(self, name) is not None]
        if len(forms) > 1:
            raise InputError(f"A request takes {forms[0]} or {forms[1]}, not both.")
        if self.prompt is None and self.contrast_prompt is not None:
            raise InputError("contrast_prompt needs a prompt, which is the branch with the context.")
        finds_context = self.context_between or self.context_in_tools or self.find_context
        if finds_context and (
            self.context or self.contrast_prompt is not None or forms in ([], ["question"])
        ):
            raise InputError(
                "context_between, context_in_tools and find_context find the context inside messages or a "
                "prompt, so they take no question, context or contrast_prompt."
            )
        if self.prompt is not None:
            self._check_verbatim()
        if self.messages is not None and self.chat is False:
            raise InputError("chat=False applies to a question, not to messages.")
        if finds_context and (self.template or self.topic):
            raise InputError("A template words a context that is given apart, not one inside the messages.")

    def _check_types(self) -> None:
        for name in ("question", "topic", "prompt", "contrast_prompt", "cache_salt"):
            value = getattr(self, name)
            if not isinstance(value, str | None):
                raise InputError(f"{name} must be a string, not {type(value).__name__}.")
        for item in context_items(self.context):
            if not isinstance(item, str | os.PathLike):
                as_document(item)
        if self.messages is not None and not (self.messages and is_list_of(self.messages, Mapping)):
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
        pairs = self.context_between or ()
        if not isinstance(pairs, list | tuple) or not all(map(_is_delimiter_pair, pairs)):
            raise InputError(
                'context_between must be a list of pairs, such as [("<context>", "</context>")].'
            )

    def _check_verbatim(self) -> None:
        items = context_items(self.context)
        has_document = any(not isinstance(item, str) or (item and not item.isspace()) for item in items)
        unused = {"context": has_document, "template": self.template, "topic": self.topic, "chat": self.chat}
        for name, value in unused.items():
            if value:
                raise InputError(
                    f"prompt is used verbatim, so it takes no {name}. Ask a question instead, or "
                    "write out both prompt and contrast_prompt."
                )


class TokenPrompt(str):
    """A verbatim prompt that is tokenised already."""

    tokens: Sequence[int] = ()


@dataclass(frozen=True)
class Query:
    """Continuations to score after a request's prompt."""

    request: Request
    continuations: Sequence[str]
    mask_floor: float | None = None


@dataclass(frozen=True)
class TokenQuery:
    """One continuation to score after a prompt, both as token ids. It has no context."""

    prompt: Sequence[int]
    continuation: Sequence[int]
    method: str | Method | None = None
    mask_floor: float | None = None


@dataclass(frozen=True)
class CheckRequest:
    """An answer to check, and the request that it answers, which has the documents and any question."""

    answer: str
    request: Request = Request()


@dataclass(frozen=True)
class LabelledAnswer(CheckRequest):
    """An answer to fit a probe on. It needs one of the two labels, of which the first teaches more."""

    _: KW_ONLY
    unsupported: Sequence[tuple[int, int]] | None = None
    """Where each unsupported part of the answer starts and ends. An empty list says that there is none."""
    supported: bool | None = None


class RequestFields(TypedDict, total=False):
    """A `Request`'s fields, apart from its decoding options, as keywords for type checkers."""

    question: str | None
    context: Context | None
    template: str | Template | None
    topic: str | None
    messages: Sequence[Message] | None
    prompt: str | None
    contrast_prompt: str | None
    context_between: Sequence[tuple[str, str]] | None
    context_in_tools: bool | None
    find_context: bool | None
    chat: bool | None
    method: str | Method | None
    cache_salt: str | None


class RequestArguments(RequestFields, Options, total=False):
    """The keywords that `LLM`'s calls take."""


def is_list_of(value: object, kind: type) -> bool:
    """Whether the value is a list or a tuple of that type's items. A string is not one."""
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return is_list and all(isinstance(item, kind) for item in value)  # type: ignore[attr-defined]


def _is_delimiter_pair(pair: object) -> bool:
    return isinstance(pair, list | tuple) and list(map(type, pair)) == [str, str] and pair[0] != ""
