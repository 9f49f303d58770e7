"""Picks the passages of some documents that best fit a question, by BM25."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import bm25s
import regex

from counterpoint.documents.excerpts import Excerpt, excerpt, provenance_of
from counterpoint.sentences import Edges
from counterpoint.words import FUNCTION_WORDS, UNSPACED

# About 160 words of English.
PASSAGE_CHARACTERS = 1000
# More letters than checking's stems have, because a large collection holds many words that begin alike.
TERM_LETTERS = 6

_TERM = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]|[\w--[_{UNSPACED}\p{{Hangul}}]]+", regex.V1)
# Where a passage may end, best first. Each is looked for backwards.
_BREAKS = [
    regex.compile(pattern, regex.REVERSE)
    for pattern in (r"\n\s*\n", r"\p{Sentence_Terminal}\s|[\u3002\uff01\uff1f]", r"\n", r"\s")
]


class Bm25Index:
    """Ranks texts by the words that they share with a question."""

    def __init__(self, texts: Iterable[str]) -> None:
        # Terms are numbered, so that a long text takes one small integer for each word.
        self._numbers = {"": 0}
        numbered = [
            [self._numbers.setdefault(term, len(self._numbers)) for term in _terms(text)] or [0]
            for text in texts
        ]
        self._index = bm25s.BM25()
        self._index.index((numbered, self._numbers), show_progress=False)

    def best(self, question: str, count: int) -> list[int]:
        """Return the places of up to `count` texts that share a word with the question, best first."""
        known = [term for term in _terms(question) if term in self._numbers]
        if not known:
            return []
        scores = self._index.get_scores(known)
        return [int(place) for place in (-scores).argsort(kind="stable")[:count] if scores[place] > 0]


def pick_passages(texts: Sequence[str], question: str, count: int) -> tuple[list[Excerpt], bool]:
    """Return the `count` passages that best fit the question, in the documents' order, and whether any does.

    `texts` are those of `document_texts`. If too few share a word with it, the first ones fill the count.
    """
    passages = [passage for place, text in enumerate(texts) for passage in _passages(text, place)]
    if len(passages) <= count:
        return passages, True
    best = Bm25Index(passages).best(question, count)
    chosen = list(dict.fromkeys([*best, *range(count)]))[:count]
    return [passages[place] for place in sorted(chosen)], bool(best)


def _passages(text: str, place: int) -> Iterator[Excerpt]:
    """Each passage of a document, under the document's title."""
    provenance = provenance_of(text, place)
    heading, body = text[: provenance.heading_length], text[provenance.heading_length :]
    for start, end in _passage_edges(body):
        yield excerpt(heading + body[start:end], replace(provenance, start=provenance.start + start))


def _passage_edges(text: str) -> Iterator[Edges]:
    start = 0
    while start < len(text):
        end = start + PASSAGE_CHARACTERS
        if end < len(text):
            breaks = (pattern.search(text, end - PASSAGE_CHARACTERS // 2, end) for pattern in _BREAKS)
            end = next((found.end() for found in breaks if found), end)
        part = text[start:end]
        if part.strip():
            yield start + len(part) - len(part.lstrip()), start + len(part.rstrip())
        start = end


def _terms(text: str) -> list[str]:
    words = _TERM.findall(unicodedata.normalize("NFKC", text).casefold())
    return [
        word.removesuffix("s")[:TERM_LETTERS] if word.isalpha() else word
        for word in words
        if word not in FUNCTION_WORDS
    ]
