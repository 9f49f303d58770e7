"""Reads the files that a client has put into a request's body."""

from base64 import b64decode
from importlib.util import find_spec

from counterpoint.documents.files import MEDIA_TYPES, convert
from counterpoint.server.errors import ApiError, check_limit, refusal
from counterpoint.server.settings import Limits


class Uploads:
    """One request's files. They are compressed, so their text is held to the limit on a body."""

    def __init__(self, limits: Limits, notes: list[str]) -> None:
        """A sentence is added to `notes` for each file that has a page with no text."""
        self._limits, self._notes = limits, notes
        self._files = self._characters = 0

    def read(self, data: str, media_type: str, param: str) -> list[str]:
        """Return the text of each page of a base64 file. Only a PDF has several."""
        self._files += 1
        check_limit("documents", self._files, self._limits.max_documents, "--max-documents")
        pages = _pages(data, media_type, param)
        self._characters += sum(map(len, pages))
        check_limit("the files' text", self._characters, self._limits.max_body_bytes, "--max-body-bytes")
        if blank := sum(not page for page in pages):
            self._notes.append(
                f"{blank} of the {len(pages)} pages of {param} have no text, and may be scans."
            )
        return pages


def _pages(data: str, media_type: str, param: str) -> list[str]:
    is_text = media_type in ("text/plain", "text/markdown")
    if not is_text and media_type not in MEDIA_TYPES.values():
        raise refusal(param, f"has the type {media_type!r:.80}. Send text, Markdown, PDF, Word or HTML.")
    if not is_text and find_spec("kreuzberg") is None:
        raise refusal(param, "is a file that this server cannot read. The operator adds the documents extra.")
    try:
        content = b64decode("".join(data.split()), validate=True)
        if is_text:
            return [content.decode("utf-8-sig")]
    except ValueError:
        raise ApiError(400, f"{param} must be base64, and any text in it UTF-8.", param=param) from None
    return convert(param, content, media_type)
