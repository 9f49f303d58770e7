"""The prompts that citations need: the request's own, with each part of its context left out in turn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from counterpoint.completion import CitedSpan
from counterpoint.errors import InputError
from counterpoint.options import CitedUnit
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.fitting import BranchPrompter
from counterpoint.request import Request
from counterpoint.sentences import sentence_spans

# Each source costs up to one reading of the prompt.
MAX_SOURCES = 256


@dataclass(frozen=True)
class Omissions:
    """The sources that an answer may cite, and the main branch's prompt without each of them."""

    spans: list[CitedSpan]
    """The sources, whose `dependence` is yet to be measured."""
    prompts: list[list[int]]
    """For each source, the token ids of the prompt without it."""
    bare: list[int]
    """The token ids of the prompt with no context at all."""


def check_citable(request: Request) -> None:
    """Refuse to cite for a request with no documents. An empty list, as a retriever may give, passes."""
    if request.context is None and not RequestContext(request).length:
        raise InputError("cite names the documents that an answer depends on, and this request has none.")


def omissions(
    request: Request,
    prompter: BranchPrompter,
    template_arguments: Mapping[str, Any],
    unit: CitedUnit,
    read: int,
) -> Omissions:
    """Split the context into sources, by document or by sentence, and build the prompt without each.

    `prompter` is the main branch's. Only the first `read` characters of the context were read, and count.
    """
    source = RequestContext(request)
    parts = source.parts_within(read)
    # Passages keep their places in the messages even when none of their text was read.
    documents = {part.number - 1: part.text for part in parts if part.text or source.passages}
    spans = []
    for index, text in documents.items():
        if text.strip():
            edges = sentence_spans(text, numbers=True) if unit == "sentence" else [(0, len(text))]
            spans += [CitedSpan(index, start, end, text[start:end], None) for start, end in edges]
    if len(spans) > MAX_SOURCES:
        remedy = "Cite by document, or send less." if unit == "sentence" else "Send fewer."
        raise InputError(f"cite takes up to {MAX_SOURCES} {unit}s, and there are {len(spans)}. {remedy}")

    def prompt(texts: Sequence[str]) -> list[int]:
        changed = RequestContext(source.with_documents(texts))
        # With no context at all a template changes its instruction too, which would count as dependence.
        context = changed.text() or ("" if source.passages else " ")
        return prompter.tokens(changed.request, prompter.text(changed, context, template_arguments))

    def without(span: CitedSpan) -> list[str]:
        text = documents[span.document]
        before, after = text[: span.start], text[span.end :].lstrip()
        rest = before + after if after else before.rstrip()
        return list((documents | {span.document: rest}).values())

    return Omissions(spans, [prompt(without(span)) for span in spans], prompt([""] * len(documents)))
