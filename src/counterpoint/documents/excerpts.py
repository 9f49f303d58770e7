"""Turns a request's documents into the strings that the model reads, and a citation back into its place."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from counterpoint.completion import CitedSpan
from counterpoint.documents.document import Document, as_document
from counterpoint.documents.files import read_documents


@dataclass(frozen=True)
class Provenance:
    """Where a text that the model reads came from. It holds none of that text."""

    document: int
    """The place, in the user's list, of the document or of the file or folder that held it."""
    id: str | int | None = None
    title: str | None = None
    metadata: Mapping[str, Any] | None = None
    start: int = 0
    """Where the text starts in its document."""
    heading_length: int = 0
    """How many characters stand before it that are not the document's text."""

    def locate(self, span: CitedSpan) -> CitedSpan:
        """Return a span of what the model read as a span of the user's document."""
        start, end = (self.start + max(edge - self.heading_length, 0) for edge in (span.start, span.end))
        text = (
            span.text[len(span.text) - (end - start) :] or span.text
        )  # a title alone has no place in the text
        names: dict[str, Any] = {"id": self.id, "title": self.title, "metadata": self.metadata}
        return replace(span, document=self.document, start=start, end=end, text=text, **names)


class Excerpt(str):
    """A document, or a passage of one, under its title. All but citations treat it as a string."""

    provenance: Provenance


def excerpt(text: str, provenance: Provenance) -> Excerpt:
    """Return the text with its provenance attached."""
    made = Excerpt(text)
    made.provenance = provenance
    return made


def provenance_of(text: str, place: int) -> Provenance:
    """Return where one of `document_texts` came from. `place` is its index among them."""
    return text.provenance if isinstance(text, Excerpt) else Provenance(place)


def context_items(context: object) -> Sequence[Any]:
    """Return a request's `context` as a list, whether it is one item, several or `None`."""
    if context is None:
        return []
    return context if isinstance(context, Sequence) and not isinstance(context, str | bytes) else [context]


def document_texts(context: object) -> Sequence[str]:
    """Return what the model reads of each document in a request's `context`. Files are read here.

    The result is a valid `context` too, which gives the same citations.
    """
    items = context_items(context)
    if all(isinstance(item, str) for item in items):
        return items
    texts = []
    for place, item in enumerate(items):
        if isinstance(item, os.PathLike):
            documents: Sequence[Document] = read_documents(Path(item))
        else:
            documents = [as_document(item)]
        for document in documents:
            heading = document.heading
            names = (document.id, document.title, document.metadata)
            texts.append(excerpt(heading + document.text, Provenance(place, *names, 0, len(heading))))
    return texts
