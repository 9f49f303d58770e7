"""Reads a request's context, whether it is given apart or already stands in the messages or the prompt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from counterpoint.prompts.inline import SEPARATOR, Passage, find_passages, has_text, in_place, with_passages
from counterpoint.prompts.messages import text_messages
from counterpoint.request import Message, Request


class DocumentPart(NamedTuple):
    """The start of a document that a truncated prompt holds."""

    number: int
    """The document's place among the request's, from 1."""
    text: str
    """Empty if none of the document fitted."""
    full_length: int
    whole: bool
    """Whether nothing but space was cut from it."""


class RequestContext:
    """The documents of one request, which `Request.validate` has accepted.

    A context can be far larger than any window, so only `documents`, and `text` with no limit, copy it whole.
    """

    def __init__(self, request: Request) -> None:
        self.request = request

    @cached_property
    def turns(self) -> list[Message]:
        """The request's messages with text content. A verbatim prompt counts as one user message."""
        return text_messages(
            self.request.messages or [{"role": "user", "content": self.request.prompt or ""}]
        )

    @cached_property
    def passages(self) -> list[Passage]:
        """The context that stands in the messages or the prompt."""
        pairs, in_tools = self.request.context_between, self.request.context_in_tools
        return find_passages(self.turns, pairs or (), bool(in_tools)) if pairs or in_tools else []

    @property
    def documents(self) -> list[str]:
        """The text of each document, blank ones included."""
        return [text[start:end] for text, start, end in self._spans]

    @cached_property
    def length(self) -> int:
        """The number of characters in `text()`. It is 0 if every document is blank."""
        lengths = [end - start for _, start, end in self._not_blank.values()]
        return sum(lengths) + len(SEPARATOR) * max(len(lengths) - 1, 0)

    @property
    def has_context(self) -> bool:
        """Whether a context method has anything to contrast: a document, or a `contrast_prompt`."""
        return self.length > 0 or self.request.contrast_prompt is not None

    def text(self, limit: int | None = None) -> str:
        """Return the documents that are not blank as one text, or the first `limit` characters of it."""
        limit = self.length if limit is None else limit
        parts, left = [], limit
        for text, start, end in self._not_blank.values():
            if left <= -len(SEPARATOR):
                break
            parts.append(text[start : min(end, start + max(left, 0))])
            left -= end - start + len(SEPARATOR)
        return SEPARATOR.join(parts)[:limit]

    def parts_within(self, limit: int) -> list[DocumentPart]:
        """Say how much of each document that is not blank lies in `text(limit)`."""
        parts = []
        for number, (text, start, end) in self._not_blank.items():
            stop = min(end, start + max(limit, 0))
            parts.append(DocumentPart(number, text[start:stop], end - start, not has_text(text, stop, end)))
            limit -= end - start + len(SEPARATOR)
        return parts

    def turns_with(self, context: str) -> list[Message]:
        """Return `turns` with `context` where the passages stand."""
        return with_passages(self.turns, self.passages, context)

    def without(self) -> Request:
        """Return what the context-free branch is asked, as a request of its own."""
        request = self._with_turns(self.turns_with(""))
        prompt = request.prompt if request.contrast_prompt is None else request.contrast_prompt
        return replace(request, context=None, prompt=prompt, contrast_prompt=None)

    def with_documents(self, documents: Sequence[str]) -> Request:
        """Return the same request with one of these texts in the place of each of its documents."""
        if not self.passages:
            return replace(self.request, context=documents)
        return self._with_turns(in_place(self.turns, self.passages, documents))

    def _with_turns(self, turns: list[Message]) -> Request:
        """The request with these `turns`, in which no context is looked for again."""
        request = replace(self.request, context_between=None, context_in_tools=None)
        if request.messages is not None:
            return replace(request, messages=turns)
        return replace(request, prompt=turns[0]["content"]) if self.passages else request

    @cached_property
    def _not_blank(self) -> dict[int, tuple[str, int, int]]:
        """The `_spans` that hold text, by their number from 1."""
        return {number: span for number, span in enumerate(self._spans, 1) if has_text(*span)}

    @cached_property
    def _spans(self) -> list[tuple[str, int, int]]:
        """Each document as the string that holds it, and its start and end there."""
        if self.passages:
            return [(passage.content, passage.start, passage.end) for passage in self.passages]
        context = self.request.context
        documents = [context] if isinstance(context, str) else context or []
        return [(document, 0, len(document)) for document in documents]
