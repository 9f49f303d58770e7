"""Attaches to each question the passages of a corpus that BM25 ranks highest."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import bm25s
import regex

from counterpoint.datasets.records import open_text
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Reading, Source
from counterpoint.errors import InputError
from counterpoint.evaluation.builders.rows import Built
from counterpoint.evaluation.measures.answers import normalise
from counterpoint.evaluation.measures.tools import units

TEXT_SUFFIXES = (".txt", ".md")


def read_corpus(name: str, reading: Reading, words: int) -> list[str]:
    """Passages of at most `words` words, from rows with a `text` or `context`, or from text files."""
    path = Path(name).expanduser()
    files = sorted(
        own for own in (path.rglob("*") if path.is_dir() else [path]) if own.suffix.lower() in TEXT_SUFFIXES
    )
    documents = []
    for file in (file for file in files if file.is_file()):
        with open_text(file, reading.encoding) as opened:
            documents.append((file.stem if path.is_dir() else "", opened.read()))
    for row in () if documents else Source(name, reading).checked():
        if row.error:
            raise InputError(row.error)
        documents += [(row.label("title") or "", text) for text in ([row.text] if row.text else row.context)]
    passages = [
        f"{title}\n{part}".strip() for title, text in documents for part in split_passages(text, words)
    ]
    if not passages:
        raise InputError(
            f"{name} has no passages. Give rows with a text column, or a folder of .txt or .md files."
        )
    return list(dict.fromkeys(passages))


def split_passages(text: str, words: int) -> Iterator[str]:
    starts = [match.start() for match in regex.finditer(r"\S{1,40}", text)][::words]
    return (text[start:end].strip() for start, end in zip(starts, [*starts[1:], len(text)], strict=False))


def retrieve(rows: Sequence[Row], passages: Sequence[str], count: int) -> Iterator[Built]:
    def terms(text: str) -> list[str]:
        return units(normalise(regex.sub(r"\p{P}", " ", text)))

    if not passages:
        raise InputError("The corpus has no passages.")
    index = bm25s.BM25()
    index.index([terms(passage) for passage in passages], show_progress=False)
    for row in rows:
        query = terms(row.question or "")
        scores = index.get_scores(query) if query else None
        best = (
            []
            if scores is None
            else [at for at in (-scores).argsort(kind="stable")[:count] if scores[at] > 0]
        )
        if best:
            yield Built(row, {"context": [passages[at] for at in best] if count > 1 else passages[best[0]]})
        else:
            yield Built(row, left_out="no passage shares a word with its question")
