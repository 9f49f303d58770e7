"""Reads a request's context, whether it is given apart or already stands in the messages or the prompt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from counterpoint.documents.excerpts import Provenance, document_texts, provenance_of
from counterpoint.prompts.inline import SEPARATOR, Passage, find_passages, has_text, in_place, with_passages
from counterpoint.prompts.layouts import STOCK_LAYOUTS, delimited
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
        request = self.request
        layouts = [*map(delimited, request.context_between or ())]
        if self._looks_everywhere:
            layouts += STOCK_LAYOUTS
        in_tools = self._looks_everywhere if request.context_in_tools is None else request.context_in_tools
        return find_passages(self.turns, layouts, in_tools) if layouts or in_tools else []

    @property
    def question(self) -> str:
        """What is asked: the question, or else the last user message without its passages."""
        if self.request.messages is None and not self.passages:
            return self.request.question or ""
        asked = [turn["content"] for turn in self.turns_with("") if turn["role"] == "user"]
        return "".join(asked[-1:])

    @property
    def provenances(self) -> list[Provenance]:
        """Where each of the `documents` came from."""
        if self.passages:
            return [Provenance(place, found.id, found.title) for place, found in enumerate(self.passages)]
        return [provenance_of(text, place) for place, (text, _, _) in enumerate(self._spans)]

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
        return replace(request, prompt=prompt, contrast_prompt=None)

    def with_documents(self, documents: Sequence[str]) -> Request:
        """Return the same request with one of these texts in the place of each of its documents."""
        if not self.passages:
            return replace(self.request, context=documents, find_context=False)
        return self._with_turns(in_place(self.turns, self.passages, documents))

    def _with_turns(self, turns: list[Message]) -> Request:
        """The request with these `turns`, in which no context is looked for again."""
        unset: dict[str, Any] = dict.fromkeys(
            ("context", "context_between", "context_in_tools", "find_context")
        )
        request = replace(self.request, **unset)
        if request.messages is not None:
            request = replace(request, messages=turns)
            # It stays unset where that changes nothing, because stored predictions are keyed on the fields.
            return replace(request, find_context=False) if RequestContext(request).passages else request
        return replace(request, prompt=turns[0]["content"]) if self.passages else request

    @cached_property
    def _looks_everywhere(self) -> bool:
        request = self.request
        if request.find_context is not None:
            return request.find_context
        marks = (request.context_between, request.context_in_tools, request.template)
        has_documents = any(text and not text.isspace() for text in self._given)
        return request.messages is not None and not has_documents and all(mark is None for mark in marks)

    @cached_property
    def _given(self) -> Sequence[str]:
        return document_texts(self.request.context)

    @cached_property
    def _not_blank(self) -> dict[int, tuple[str, int, int]]:
        """The `_spans` that hold text, by their number from 1."""
        return {number: span for number, span in enumerate(self._spans, 1) if has_text(*span)}

    @cached_property
    def _spans(self) -> list[tuple[str, int, int]]:
        """Each document as the string that holds it, and its start and end there."""
        if self.passages:
            return [(passage.content, passage.start, passage.end) for passage in self.passages]
        return [(document, 0, len(document)) for document in self._given]
