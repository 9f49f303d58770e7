"""Anthropic's content blocks: those that are documents, and the form in which each kind is cited."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from counterpoint.completion import CitedSpan
from counterpoint.server.body import DocumentObject, LenientModel, List
from counterpoint.server.errors import refusal
from counterpoint.server.uploads import Uploads

Location = Literal["char_location", "page_location", "content_block_location", "search_result_location"]


class TextBlock(LenientModel):
    """A block that can only be text."""

    type: Literal["text"] = "text"
    text: str


class Source(LenientModel):
    """What a `document` block holds."""

    type: str
    media_type: str = "application/pdf"
    data: str = ""
    content: str | List[TextBlock] = ""


class CitationSetting(LenientModel):
    """Whether a block is to be cited."""

    enabled: bool = False


class Block(LenientModel):
    """One block of a message. Its `type` says which of the other fields it has."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    is_error: bool = False
    content: "str | List[Block]" = ""
    source: str | Source = ""
    title: str | None = None
    context: str | None = None
    citations: CitationSetting | list[Any] | None = None
    """On an earlier answer's text, it is the list of what that cited."""


@dataclass(frozen=True)
class CitableBlock:
    """A `document` or a `search_result`, as the parts that its citations count."""

    location: Location
    parts: Sequence[str]
    title: str | None
    heading: str
    """What the model reads before the parts, which is never cited."""
    source: str | None
    is_cited: bool

    @property
    def document(self) -> DocumentObject:
        """The block as an item of `documents`."""
        text = "\n".join(self.parts)
        return DocumentObject(
            title=self.title, text=self.heading + text if text.strip() else "", id=self.source
        )

    def citation(self, span: CitedSpan, number: int) -> dict[str, Any] | None:
        """Anthropic's citation of a span, unless it lies in the heading. `number` is the block's index."""
        text = "\n".join(self.parts)
        skipped = len(self.heading) + (len(self.title) + 1 if self.title else 0)
        start, end = max(span.start - skipped, 0), span.end - skipped
        if end <= 0 or not self.is_cited:
            return None
        ends = list(accumulate(len(part) + 1 for part in self.parts))
        first, after = bisect_right(ends, start), bisect_right(ends, end - 1) + 1
        cited = {"type": self.location, "cited_text": text[start:end]}
        blocks = {
            "cited_text": "".join(self.parts[first:after]),
            "start_block_index": first,
            "end_block_index": after,
        }
        if self.location == "search_result_location":
            return (
                cited | blocks | {"search_result_index": number, "source": self.source, "title": self.title}
            )
        places: dict[str, dict[str, Any]] = {
            "char_location": {"start_char_index": start, "end_char_index": end},
            "page_location": {"start_page_number": first + 1, "end_page_number": after + 1},
            "content_block_location": blocks,
        }
        return cited | {"document_index": number, "document_title": self.title} | places[self.location]


def read_citable(block: Block, place: str, uploads: Uploads) -> CitableBlock:
    """Read a `document` or a `search_result`."""
    source = block.source
    location: Location
    if block.type == "search_result":
        location, parts = "search_result_location", _texts(block.content, place)
    elif isinstance(source, str) or source.type not in ("text", "content", "base64"):
        raise refusal(f"{place}.source", "must be text, content or base64. No URL or stored file is read.")
    elif source.type == "text":
        location, parts = "char_location", [source.data]
    elif source.type == "content":
        location, parts = "content_block_location", _texts(source.content, place)
    else:
        location, parts = "page_location", uploads.read(source.data, source.media_type, place)
    is_cited = isinstance(block.citations, CitationSetting) and block.citations.enabled
    heading = f"{block.context}\n" if block.context else ""
    name = source if isinstance(source, str) else None
    return CitableBlock(location, parts, block.title, heading, name, is_cited)


def _texts(content: str | Sequence[Block | TextBlock], place: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    if any(block.type != "text" for block in content):
        raise refusal(f"{place}.content", "can hold only text.")
    return [block.text for block in content]
