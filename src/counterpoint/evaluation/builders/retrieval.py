"""Attaches to each question the passages of a corpus that BM25 ranks highest."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import regex

from counterpoint.datasets.columns import FIELDS
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Reading, Source
from counterpoint.documents.files import is_document_file, read_documents
from counterpoint.documents.retrieval import Bm25Index
from counterpoint.errors import InputError
from counterpoint.evaluation.builders.rows import Built

ENCODING_FLAG = "--corpus-encoding"


def read_corpus(name: str, column: str | None, encoding: str, words: int) -> list[str]:
    """Return a corpus as distinct passages, each with its document's title on its first line.

    Args:
        name: A document, a folder of them, or a source of rows.
        column: The rows' column of text, if it is not `text` or `context`.
        encoding: The encoding of the corpus's files.
        words: The most words in a passage.
    """
    documents = _read_files(Path(name).expanduser(), encoding) or _read_rows(name, column, encoding)
    passages = [
        f"{title}\n{part}".strip() for title, text in documents for part in split_passages(text, words)
    ]
    if not passages:
        raise InputError(f"{name} has no passages. Give rows with a text column, or a folder of documents.")
    return list(dict.fromkeys(passages))


def split_passages(text: str, words: int) -> Iterator[str]:
    """Cut a text every `words` words. In a script without spaces, 40 characters count as a word."""
    starts = [match.start() for match in regex.finditer(r"\S{1,40}", text)][::words]
    return (text[start:end].strip() for start, end in zip(starts, [*starts[1:], len(text)], strict=False))


def retrieve(rows: Sequence[Row], passages: Sequence[str], count: int) -> Iterator[Built]:
    """Give each row the `count` best passages for its question as its context."""
    if not passages:
        raise InputError("The corpus has no passages.")
    index = Bm25Index(passages)
    for row in rows:
        best = [passages[place] for place in index.best(row.question or "", count)]
        if best:
            yield Built(row, {"context": best if count > 1 else best[0]})
        else:
            yield Built(row, left_out="no passage shares a word with its question")


def _read_files(path: Path, encoding: str) -> list[tuple[str, str]]:
    """Return the title and text of each document in a folder, or of one file, which has no title."""
    files = [file for file in (path.rglob("*") if path.is_dir() else [path]) if is_document_file(file)]
    # A data set's folder holds rows, and a README.
    if not files or (path.is_dir() and _is_dataset(path, files)):
        return []
    documents = read_documents(path, encoding, encoding_flag=ENCODING_FLAG)
    return [(Path(str(found.id)).stem if path.is_dir() else "", found.text) for found in documents]


def _is_dataset(folder: Path, document_files: Sequence[Path]) -> bool:
    has_rows = any(
        file.suffix.lower() in (".parquet", ".arrow", ".jsonl", ".csv") for file in folder.rglob("*")
    )
    return has_rows and all(file.name == "README.md" for file in document_files)


def _read_rows(name: str, column: str | None, encoding: str) -> list[tuple[str, str]]:
    reading = Reading({"text": column} if column else {}, encoding, encoding_flag=ENCODING_FLAG)
    unread = [field for field in FIELDS if field not in ("text", "context", "question")]
    documents = []
    for row in Source(name, reading.leaving_unread(unread)).checked():
        if row.error:
            raise InputError(row.error)
        texts = [row.text] if row.text else row.context
        documents += [(row.label("title") or "", text) for text in texts]
    return documents
