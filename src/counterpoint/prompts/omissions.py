"""The prompts that citations need: the request's own, with each part of its context left out in turn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from counterpoint.completion import CitedSpan
from counterpoint.errors import InputError
from counterpoint.options import CitedUnit
from counterpoint.prompts.fitting import BranchPrompter, prompt_text, prompt_tokens
from counterpoint.request import Request
from counterpoint.sentences import sentence_spans

# Each costs up to one reading of the prompt.
MAX_SOURCES = 256


@dataclass(frozen=True)
class Omissions:
    spans: list[CitedSpan]
    """Their dependence is still to be measured."""
    prompts: list[list[int]]
    """One without each span."""
    bare: list[int]
    """With no context at all."""


def check_citable(request: Request) -> None:
    if not request.context_text:
        raise InputError("cite names the documents that an answer depends on, and this request has none.")


def omissions(
    request: Request,
    reader: BranchPrompter,
    template_arguments: Mapping[str, Any],
    unit: CitedUnit,
    read: int,
) -> Omissions:
    """The model reads the first `read` characters of the context."""
    documents = list(_within(request.documents, read))
    spans = [
        CitedSpan(index, start, end, document[start:end], 0.0)
        for index, document in enumerate(documents)
        if document.strip()
        for start, end in (
            sentence_spans(document, numbers=True) if unit == "sentence" else [(0, len(document))]
        )
    ]
    if len(spans) > MAX_SOURCES:
        remedy = "Cite by document, or send less." if unit == "sentence" else "Send fewer."
        raise InputError(f"cite takes up to {MAX_SOURCES} {unit}s, and there are {len(spans)}. {remedy}")

    def prompt(texts: Sequence[str]) -> list[int]:
        changed = request.with_documents(texts)
        # With no context at all a template changes its instruction too, which would count as dependence.
        context = changed.context_text or ("" if request.passages else " ")
        return prompt_tokens(changed, reader, prompt_text(changed, reader, context, template_arguments))

    def without(span: CitedSpan) -> list[str]:
        text = documents[span.document]
        before, after = text[: span.start], text[span.end :].lstrip()
        rest = before + after if after else before.rstrip()
        return [*documents[: span.document], rest, *documents[span.document + 1 :]]

    return Omissions(spans, [prompt(without(span)) for span in spans], prompt([""] * len(documents)))


def _within(documents: Sequence[str], length: int) -> Iterator[str]:
    """Cuts the documents where `Request.context_text` would be cut at `length`."""
    for document in documents:
        yield document[: max(length, 0)]
        length -= len(document) + 2 if document.strip() else 0
