"""Opens a user's text file. This is the one place where a file's bytes become text."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import webencodings

from counterpoint.errors import InputError

CHUNK_BYTES = 2**16


@contextmanager
def open_text(path: Path, encoding: str = "utf-8", flag: str | None = "--encoding") -> Iterator[TextIO]:
    """Open a file as a stream of text, in which line ends of every kind are `\\n`. It cannot seek.

    Args:
        path: The file.
        encoding: The name of a Python codec. A byte-order mark overrides it, and is dropped.
        flag: The flag that sets `encoding`, for messages, or `None` if there is none.

    Raises:
        InputError: The file cannot be opened, or is not text in that encoding.
    """
    try:
        "".encode(encoding)  # unlike `lookup`, this refuses codecs that are not for text
        codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
    except (LookupError, UnicodeError):
        raise InputError(f"Unknown {flag} {encoding!r}. Use a name such as utf-16 or cp1252.") from None
    try:
        file = path.expanduser().open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    def pieces() -> Iterator[str]:
        chunks = iter(lambda: file.read(CHUNK_BYTES), b"")
        try:
            decoded, _ = webencodings.iter_decode(chunks, codec, errors="strict")
            first = next(decoded, "")
            if "\0" in first.partition("\n")[0]:
                raise UnicodeError  # binary data can be valid UTF-8
            yield first
            yield from decoded
        except UnicodeError:
            remedy = f", or name its encoding with {flag}, such as cp1252 or utf-16" if flag else ""
            raise InputError(
                f"{path} is not {encoding} text. Save it as plain text in UTF-8{remedy}."
            ) from None

    with file, io.TextIOWrapper(io.BufferedReader(_Utf8Stream(pieces())), "utf-8") as text:
        yield text


class _Utf8Stream(io.RawIOBase):
    """Presents pieces of text as a binary file, so that the standard library can split them into lines."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._piece = io.BytesIO()

    def readable(self) -> bool:
        """Say that the stream can be read."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` with the next bytes, and return how many they are: 0 at the end."""
        if count := self._piece.readinto(buffer):
            return count
        self._piece = io.BytesIO(next(self._pieces, "").encode())
        return self._piece.readinto(buffer)
