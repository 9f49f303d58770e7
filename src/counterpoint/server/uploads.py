"""Reads a file that a client has put into a request's body."""

from base64 import b64decode
from importlib.util import find_spec

from counterpoint.documents.files import MEDIA_TYPES, convert
from counterpoint.server.errors import ApiError, refusal


def read_upload(data: str, media_type: str, param: str) -> tuple[list[str], list[str]]:
    """Return the text of each page of a base64 file, and a note if any has none. Only a PDF has pages."""
    is_text = media_type in ("text/plain", "text/markdown")
    if not is_text and media_type not in MEDIA_TYPES.values():
        raise refusal(param, f"has the type {media_type!r:.80}. Send text, Markdown, PDF, Word or HTML.")
    if not is_text and find_spec("kreuzberg") is None:
        raise refusal(param, "is a file that this server cannot read. The operator adds the documents extra.")
    try:
        content = b64decode("".join(data.split()), validate=True)
        if is_text:
            return [content.decode("utf-8-sig")], []
    except ValueError:
        raise ApiError(400, f"{param} must be base64, and any text in it UTF-8.", param=param) from None
    pages = convert(param, content, media_type)
    blank = sum(not page for page in pages)
    return pages, [
        f"{blank} of the {len(pages)} pages of {param} have no text, and may be scans."
    ] if blank else []
