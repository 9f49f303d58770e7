"""Reads files and folders as documents: text and Markdown, and with an extra PDF, Word and HTML."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from counterpoint.documents.document import Document, TitledText
from counterpoint.errors import InputError, first_line, needing_extra, warn
from counterpoint.text_files import open_text

MAX_TEXT_BYTES = 64 * 2**20
MAX_CONVERTED_BYTES = 512 * 2**20
MAX_FILES = 20_000
PDF, HTML = "application/pdf", "text/html"
WORD = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
MEDIA_TYPES = {".pdf": PDF, ".docx": WORD, ".doc": "application/msword", ".html": HTML, ".htm": HTML}
# A file that is named by itself is read as text unless its suffix is unread. In a folder, only these are.
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
UNREAD_SUFFIXES = (
    ".xlsx", ".xls", ".pptx", ".ppt", ".odt", ".ods", ".odp", ".rtf", ".epub", ".pages", ".zip", ".gz",
    ".png", ".jpg", ".jpeg", ".gif", ".tif", ".tiff", ".webp", ".heic",
)  # fmt: skip
# Besides dotfiles: the lock files of Office, and what macOS and Windows add to a folder.
HIDDEN_PREFIXES = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
NAMES_IN_A_WARNING = 20


def read_documents(
    path: str | os.PathLike[str], encoding: str = "utf-8", *, encoding_flag: str | None = None
) -> list[Document]:
    """Return a file, or every file under a folder, as documents. Each page of a PDF is one.

    A document's `id` is its file's path. Its `metadata` has that as `source`, and a PDF's `page`, from 1.
    A file that cannot be read raises `InputError`. In a folder, it is named in a warning and left out.

    Args:
        path: The file or folder.
        encoding: That of the text and HTML files.
        encoding_flag: The flag that sets `encoding`, for messages.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        return _read_file(path, encoding, encoding_flag)
    documents: list[Document] = []
    unknown, problems = [], []
    files = list(islice(_visible_files(path), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InputError(f"{path} holds over {MAX_FILES:,} files. Name a smaller folder.")
    for file in files:
        if not file.is_file() or not is_document_file(file):
            unknown.append(str(file))
            continue
        if file.suffix.lower() in MEDIA_TYPES:
            _import_converter(str(file))  # a missing extra is no fault of one file
        try:
            documents += _read_file(file, encoding, encoding_flag)
        except InputError as error:
            problems.append(f"Left out: {error}")
    if unknown:
        problems.append(f"Left out, as not text, Markdown, PDF, Word or HTML: {_listed(unknown)}.")
    if not any(document.text for document in documents):
        raise InputError(" ".join([f"{path} holds no text to read.", *problems[:NAMES_IN_A_WARNING]]))
    for problem in problems:
        warn(problem)
    return documents


def is_document_file(path: Path) -> bool:
    """Whether a file's suffix is one of those that are read in a folder."""
    return path.suffix.lower() in (*TEXT_SUFFIXES, *MEDIA_TYPES)


def read_text(path: Path, encoding: str, flag: str | None = "--encoding") -> str:
    """Read a text file, without the trailing and non-breaking spaces that editors add unseen.

    `encoding` and `flag` are those of `open_text`.
    """
    with open_text(path, encoding, flag) as file:
        text = file.read(MAX_TEXT_BYTES + 1)
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB. Give a part of it.")
    return _tidied(text)


def _tidied(text: str) -> str:
    lines = text.replace("\xa0", " ").splitlines()
    return "\n".join(line.rstrip() for line in lines).strip()


def _visible_files(folder: Path) -> Iterator[Path]:
    """A link to a folder is given as it is, to be named, because it could lead anywhere or in a circle."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(HIDDEN_PREFIXES):
            continue
        yield from _visible_files(entry) if entry.is_dir() and not entry.is_symlink() else [entry]


def _read_file(path: Path, encoding: str, flag: str | None) -> list[Document]:
    def document(text: str, **place: int) -> Document:
        # The model is not shown the name, so a file gives the same answer as its text does.
        return TitledText(text, path.name, str(path), {"source": str(path), **place})

    media_type = MEDIA_TYPES.get(path.suffix.lower())
    if path.suffix.lower() in UNREAD_SUFFIXES:
        raise InputError(f"{path} is of a kind that is not read. Save it as text, PDF, Word or HTML.")
    if media_type is None:
        return [document(read_text(path, encoding, flag))]
    content = read_text(path, encoding, flag).encode() if media_type == HTML else _read_bytes(path)
    pages = convert(str(path), content, media_type)
    if media_type != PDF:
        return [document(pages[0])]
    blank = [str(number) for number, text in enumerate(pages, 1) if not text]
    if blank:
        warn(f"These pages of {path} have no text, and may be scans: {_listed(blank)}.")
    return [document(text, page=number) for number, text in enumerate(pages, 1) if text]


def _read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_CONVERTED_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_CONVERTED_BYTES // 2**20} MiB. Split it.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _import_converter(name: str) -> None:
    with needing_extra("documents", f"Reading {name}"):
        import html_text  # noqa: F401
        import kreuzberg  # noqa: F401


def convert(name: str, content: bytes, media_type: str) -> list[str]:
    """Return the text of each page of a PDF, or all that of a Word or HTML file. `name` is for errors."""
    _import_converter(name)
    texts = [_html_text(name, content)] if media_type == HTML else _extracted(name, content, media_type)
    pages = list(map(_tidied, texts))
    if not any(pages):
        raise InputError(f"{name} has no text. If it is a scan, run it through OCR first.")
    return pages


def _html_text(name: str, content: bytes) -> str:
    """Kreuzberg repeats and loses text in a page whose tags are left open, as HTML allows."""
    import html_text
    import lxml.html

    try:
        parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True)
        tree = lxml.html.document_fromstring(content, parser) if content.strip() else ""
        if any("depth" in error.message for error in parser.error_log):
            raise RecursionError
        return str(html_text.extract_text(tree))
    except (RecursionError, lxml.etree.ParserError):
        raise InputError(
            f"{name} has no page in it, or nests its tags too deeply. Save it as text."
        ) from None


def _extracted(name: str, content: bytes, media_type: str) -> list[str]:
    import kreuzberg

    settings = kreuzberg.ExtractionConfig(  # type: ignore[call-arg]  # its stubs lack disable_ocr
        use_cache=False,  # it would keep a copy of the user's text on disk
        disable_ocr=True,
        enable_quality_processing=False,
        pages=kreuzberg.PageConfig(extract_pages=media_type == PDF),
    )
    try:
        result = kreuzberg.extract_bytes_sync(content, media_type, settings)
    except Exception as error:  # its parsers raise errors of many kinds
        raise InputError(f"{name} cannot be read. It may be damaged or locked: {first_line(error)}") from None
    return [page["content"] for page in result.pages or []] if media_type == PDF else [result.content]


def _listed(names: Sequence[str]) -> str:
    more = len(names) - NAMES_IN_A_WARNING
    return ", ".join(names[:NAMES_IN_A_WARNING]) + (f" and {more} more" if more > 0 else "")
