"""Attaches to each question the passages of a corpus that BM25 ranks highest."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import bm25s
import regex

from counterpoint.datasets.columns import FIELDS
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Reading, Source
from counterpoint.errors import InputError, warn
from counterpoint.evaluation.builders.rows import Built
from counterpoint.evaluation.measures.squad import squad_normalise
from counterpoint.evaluation.measures.tools import units
from counterpoint.text_files import open_text

TEXT_SUFFIXES = (".txt", ".md")
# Besides dotfiles: the lock files of Office, and what macOS adds to a zip archive.
HIDDEN_PREFIXES = (".", "~$", "__MACOSX")
ENCODING_FLAG = "--corpus-encoding"


def read_corpus(name: str, column: str | None, encoding: str, words: int) -> list[str]:
    """Return a corpus as distinct passages, each with its document's title on its first line.

    Args:
        name: A text file, a folder of them, or a source of rows.
        column: The rows' column of text, if it is not `text` or `context`.
        encoding: The encoding of the corpus's files.
        words: The most words in a passage.
    """
    documents = _read_text_files(Path(name).expanduser(), encoding) or _read_rows(name, column, encoding)
    passages = [
        f"{title}\n{part}".strip() for title, text in documents for part in split_passages(text, words)
    ]
    if not passages:
        raise InputError(
            f"{name} has no passages. Give rows with a text column, or a folder of .txt or .md files."
        )
    return list(dict.fromkeys(passages))


def split_passages(text: str, words: int) -> Iterator[str]:
    """Cut a text every `words` words. In a script without spaces, 40 characters count as a word."""
    starts = [match.start() for match in regex.finditer(r"\S{1,40}", text)][::words]
    return (text[start:end].strip() for start, end in zip(starts, [*starts[1:], len(text)], strict=False))


def retrieve(rows: Sequence[Row], passages: Sequence[str], count: int) -> Iterator[Built]:
    """Give each row the `count` best passages for its question as its context."""
    if not passages:
        raise InputError("The corpus has no passages.")
    index = bm25s.BM25()
    index.index([_terms(passage) for passage in passages], show_progress=False)
    for row in rows:
        best = []
        if query := _terms(row.question or ""):
            scores = index.get_scores(query)
            ranking = (-scores).argsort(kind="stable")[:count]
            best = [passages[position] for position in ranking if scores[position] > 0]
        if best:
            yield Built(row, {"context": best if count > 1 else best[0]})
        else:
            yield Built(row, left_out="no passage shares a word with its question")


def _terms(text: str) -> list[str]:
    return units(squad_normalise(regex.sub(r"\p{P}", " ", text)))


def _read_text_files(path: Path, encoding: str) -> list[tuple[str, str]]:
    """Return the title and text of each text file in a folder, or of one text file, which has no title."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if not _is_hidden(file.relative_to(path)))
    documents, skipped = [], []
    for file in filter(Path.is_file, files):
        if file.suffix.lower() in TEXT_SUFFIXES:
            with open_text(file, encoding, ENCODING_FLAG) as text:
                documents.append((file.stem if path.is_dir() else "", text.read()))
        else:
            skipped.append(file)
    if documents and skipped:
        warn(
            f"{len(skipped)} files are left out of the corpus, as not .txt or .md. The first is {skipped[0]}."
        )
    return documents


def _is_hidden(relative: Path) -> bool:
    return any(part.startswith(HIDDEN_PREFIXES) for part in relative.parts)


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
