"""What a user asks for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from counterpoint.errors import InputError
from counterpoint.options import CitedUnit, DecodingOptions
from counterpoint.prompts.inline import Passage, check_delimiters, find_passages, in_place, with_passages
from counterpoint.prompts.messages import Message, text_messages

if TYPE_CHECKING:
    from counterpoint.methods import Method
    from counterpoint.prompts.templates import Template

__all__ = ["Message", "Query", "Request", "TokenPrompt", "TokenQuery", "is_list_of"]

PRIVATE = ""
"""The `cache_salt` of a request that shares nothing with any other, and leaves nothing in the cache."""


class PrivateSalt(str):
    """The random salt that one private request's branches and samples have in common."""


@dataclass(frozen=True)
class Request:
    """One text to write, given as a `question`, as `messages` or as a verbatim `prompt`.

    A method or option set here wins over the one given to the call. A request is checked when it is
    run, so that a bad one fails alone in a batch.
    """

    question: str | None = None
    _: KW_ONLY
    context: str | Sequence[str] | None = None
    template: str | Template | None = None
    topic: str | None = None
    messages: Sequence[Message] | None = None
    prompt: str | None = None
    contrast_prompt: str | None = None
    context_between: Sequence[tuple[str, str]] | None = None
    """Pairs of delimiters around context that already stands in the messages or the prompt."""
    context_in_tools: bool | None = None
    """Whether the results of tool calls, among the messages, are context."""
    chat: bool | None = None
    """Whether a question goes through the chat template. By default it does if the model has one."""
    method: str | Method | None = None
    cache_salt: str | None = None
    """Requests share cached prefixes only if their salts are equal. An empty salt shares with none."""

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
    chat_template_kwargs: Mapping[str, Any] | None = None
    trace: bool | None = None
    trace_top: int | None = None
    logprobs: int | None = None
    cite: bool | CitedUnit | None = None
    cite_threshold: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The decoding options that this request sets."""
        values = {name: getattr(self, name) for name in DecodingOptions.model_fields}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def documents(self) -> list[str]:
        given = [self.context] if isinstance(self.context, str) else self.context or []
        return [passage.text for passage in self.passages] or list(given)

    @property
    def context_text(self) -> str:
        """The documents that are not blank, as one text."""
        return "\n\n".join(document for document in self.documents if document.strip())

    @cached_property
    def passages(self) -> list[Passage]:
        """The context that stands in the messages or the prompt."""
        if not (self.context_between or self.context_in_tools):
            return []
        turns = self.messages or [{"role": "user", "content": self.prompt or ""}]
        return find_passages(text_messages(turns), self.context_between or (), bool(self.context_in_tools))

    @property
    def has_context(self) -> bool:
        return bool(self.context_text) or self.contrast_prompt is not None

    def without_context(self) -> Request:
        """What the context-free branch is asked."""
        bare = replace(self, context=None, contrast_prompt=None, context_between=None, context_in_tools=None)
        if self.messages is not None:
            return replace(bare, messages=with_passages(text_messages(self.messages), self.passages, ""))
        if self.passages:
            return replace(bare, prompt=self.prompt_with(""))
        return bare if self.contrast_prompt is None else replace(bare, prompt=self.contrast_prompt)

    def with_documents(self, documents: Sequence[str]) -> Request:
        """The same request, with one of these texts in the place of each of its documents."""
        if not self.passages:
            return replace(self, context=documents)
        bare = replace(self, context_between=None, context_in_tools=None)
        if self.messages is not None:
            return replace(bare, messages=in_place(text_messages(self.messages), self.passages, documents))
        return replace(
            bare, prompt=in_place([{"content": self.prompt}], self.passages, documents)[0]["content"]
        )

    def prompt_with(self, context: str) -> str:
        """The verbatim prompt, with `context` between its delimiters."""
        return str(with_passages([{"content": self.prompt}], self.passages, context)[0]["content"])

    def check(self) -> None:
        """Refuses fields of the wrong type, and fields that do not belong together."""
        for name in ("question", "topic", "prompt", "contrast_prompt", "cache_salt"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InputError(f"{name} must be a string, not {type(value).__name__}.")
        if not isinstance(self.context, str | None) and not is_list_of(self.context, str):
            raise InputError("context must be a string or a list of strings.")
        if self.messages is not None and not (self.messages and is_list_of(self.messages, Mapping)):
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}].')

        forms = [name for name in ("question", "messages", "prompt") if getattr(self, name) is not None]
        if len(forms) > 1:
            raise InputError(f"A request takes {forms[0]} or {forms[1]}, not both.")
        if self.prompt is None and self.contrast_prompt is not None:
            raise InputError("contrast_prompt needs a prompt, which is the branch with the context.")
        if self.context_between or self.context_in_tools:
            check_delimiters(self.context_between or ())
            if self.context or self.contrast_prompt is not None or forms in ([], ["question"]):
                raise InputError(
                    "context_between and context_in_tools find the context inside messages or a prompt, so "
                    "they take no question, context or contrast_prompt."
                )
        if self.prompt is not None:
            unused = {
                "context": self.context_text and not self.passages,
                "template": self.template,
                "topic": self.topic,
            }
            for name, value in {**unused, "chat": self.chat}.items():
                if value:
                    raise InputError(
                        f"prompt is used verbatim, so it takes no {name}. Ask a question instead, or "
                        "write out both prompt and contrast_prompt."
                    )
        if self.messages is not None and (self.template or self.topic or self.chat is False):
            raise InputError("template, topic and chat=False apply to a question, not to messages.")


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


def is_list_of(value: object, kind: type) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return is_list and all(isinstance(item, kind) for item in value)  # type: ignore[attr-defined]
