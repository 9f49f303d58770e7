"""The `Document`: a text to answer from, with the names that come back in its citations."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from counterpoint.errors import InputError


@dataclass(frozen=True)
class Document:
    """A text to answer from. The model reads its `title` and its `text`, and citations return the rest."""

    text: str
    title: str | None = None
    id: str | int | None = None
    metadata: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        for name, kind, wanted in (
            ("text", str, "a string"),
            ("title", str | None, "a string"),
            ("id", str | int | None, "a string or a whole number"),
            ("metadata", Mapping | None, "a mapping"),
        ):
            value = getattr(self, name)
            if not isinstance(value, kind):
                raise InputError(f"A document's {name} must be {wanted}, not {type(value).__name__}.")

    @property
    def heading(self) -> str:
        """The line that the model reads before the text. A title that is the text's first line adds none."""
        if not self.title or not self.text.strip() or self.text.startswith(f"{self.title}\n"):
            return ""
        return f"{self.title}\n"


@dataclass(frozen=True)
class TitledText(Document):
    """A document whose title only names it in citations. The model reads its text alone."""

    @property
    def heading(self) -> str:
        """Nothing."""
        return ""


def as_document(item: Any) -> Document:
    """Return a string, a mapping, or a LangChain or LlamaIndex document or node, as a `Document`."""
    if isinstance(item, Document):
        return item
    if isinstance(item, str):
        return Document(item)
    if isinstance(item, Mapping):
        return _from_mapping(item)
    if hasattr(item, "page_content"):  # LangChain
        return _from_framework(item.page_content, getattr(item, "id", None), getattr(item, "metadata", None))
    if hasattr(item, "get_content") and hasattr(item, "node_id"):  # LlamaIndex
        return _from_framework(item.get_content(), item.node_id, item.metadata)
    raise InputError(
        "context must be a string or a list of strings, Documents, mappings with text, LangChain or "
        f"LlamaIndex documents, or pathlib paths, and it holds {item!r:.60}."
    )


def _from_mapping(item: Mapping[str, Any]) -> Document:
    """Keys that a `Document` has no field for join its metadata, so that none is lost."""
    if "text" not in item:
        raise InputError(f"A document needs the key text, and this one has: {list(item)!r:.200}.")
    known = {name: item[name] for name in ("text", "title", "id", "metadata") if name in item}
    document = Document(**known)
    others = {name: value for name, value in item.items() if name not in known}
    return replace(document, metadata={**others, **(document.metadata or {})}) if others else document


def _from_framework(text: str, id: str | None, metadata: Mapping[str, Any] | None) -> Document:
    """Both frameworks keep a title, if there is one, in the metadata."""
    title = (metadata or {}).get("title")
    return Document(text, title if isinstance(title, str) and title else None, id, metadata or None)
