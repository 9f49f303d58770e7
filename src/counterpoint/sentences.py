"""Splits text into sentences, in any script.

sentencex finds the sentences of running text. This module adds what depends on layout: which line breaks only
wrap a paragraph, and which end a heading or a list's item.
"""

import functools
from collections.abc import Iterator
from itertools import pairwise

import regex
from py3langid.langid import MODEL_FILE, LanguageIdentifier
from sentencex import get_sentence_boundaries

Edges = tuple[int, int]
"""Where some text starts and ends."""

# The languages whose abbreviations are told apart. Text in any other gets the rules of the closest.
LANGUAGES = ("en", "de", "es", "fr", "it", "pt", "nl", "pl", "da", "fi", "ru", "el", "ar", "hi", "zh", "ja")
LANGUAGE_SAMPLE_CHARACTERS = 2000
# Editors and mail programs wrap lines at a width in this range.
WRAP_WIDTHS = range(30, 133)
# sentencex keeps a quotation whole. One that is longer than this is split after all, as JSON must be.
LONG_QUOTATION = 300

_PARAGRAPH = regex.compile(r"\S[^\n]*(?:\n[^\S\n]*\S[^\n]*)*")
_LINE = regex.compile(r"\S(?:[^\n]*\S)?")
_LIST_MARKER = regex.compile(r"(?:[-*+\u2022]|#{1,6}|(?P<number>\d{1,2})[.)]) +(?=\S)")
# sentencex takes these for abbreviations. Before a capital they far more often end a sentence.
_WORD_OR_ABBREVIATION = regex.compile(r"\b(?:[Mm]ay|no|me|ill|art|miss|fed)(?=\. +\p{Lu})")
_QUOTE_OR_BRACKET = regex.compile(r"""["\p{Pi}\p{Pf}\p{Ps}\p{Pe}]|(?<!\w)'|'(?!\w)""")


def sentence_spans(text: str, *, numbers: bool = False) -> list[Edges]:
    """Return where each sentence of `text` starts and ends, without the space or list marker before it.

    A sentence needs a letter. With `numbers` a digit is enough, so that a year counts, though a list's
    numbering does not.
    """
    # Half of a surrogate pair is refused where text is tokenised, with a better message than these give.
    text = regex.sub(r"\p{Cs}", "?", text)
    language = _identifier().classify(text[:LANGUAGE_SAMPLE_CHARACTERS])[0]
    spans = []
    for block_start, block_end in _blocks(text):
        block = regex.sub(r"\s", " ", text[block_start:block_end])
        block = _WORD_OR_ABBREVIATION.sub(lambda word: "x" * len(word[0]), block)
        for start, end in pairwise([0, *_sentence_ends(block, language)]):
            part = block[start:end]
            if part.strip():
                spans.append(
                    (block_start + end - len(part.lstrip()), block_start + start + len(part.rstrip()))
                )
    if len(spans) == 1:
        return spans
    wanted = regex.compile(r"[\p{L}\p{N}]" if numbers else r"\p{L}")
    return [(start, end) for start, end in spans if wanted.search(text, start, end)]


def sentences(text: str) -> list[str]:
    """Return the sentences of `text`."""
    return [text[start:end] for start, end in sentence_spans(text)]


@functools.cache
def _identifier() -> LanguageIdentifier:
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(LANGUAGES)
    return identifier


def _sentence_ends(block: str, language: str) -> Iterator[int]:
    for found in get_sentence_boundaries(language, block):
        start, end = found["start_index"], found["end_index"]
        if end - start > LONG_QUOTATION:
            unquoted = _QUOTE_OR_BRACKET.sub(" ", block[start:end])
            yield from (start + inner["end_index"] for inner in get_sentence_boundaries(language, unquoted))
        yield end


def _blocks(text: str) -> list[Edges]:
    """The runs of text that no sentence crosses: paragraphs, headings, lines of a table, items of a list."""
    blocks: list[Edges] = []
    listed = 0
    for paragraph in _PARAGRAPH.finditer(text):
        lines = list(_LINE.finditer(text, *paragraph.span()))
        width = max((len(line[0]) for line in lines), default=0)
        for before, line in zip([None, *lines], lines, strict=False):
            marker = _LIST_MARKER.match(text, *line.span())
            if marker and marker["number"]:
                # A number that does not count on from the last is part of the text, as in a date.
                counts_on = int(marker["number"]) in (1, listed + 1)
                listed, marker = (int(marker["number"]), marker) if counts_on else (listed, None)
            if before and not marker and _is_wrapped(before[0], line[0], width):
                blocks[-1] = blocks[-1][0], line.end()
            else:
                blocks.append((marker.end() if marker else line.start(), line.end()))
    return blocks


def _is_wrapped(line: str, following: str, width: int) -> bool:
    """Whether a line breaks only because the next word had no room. `width` is its paragraph's longest."""
    if line.startswith(("#", "|")) or width < WRAP_WIDTHS.start:
        return False
    next_word = following.split(maxsplit=1)[0]
    is_full = width in WRAP_WIDTHS and len(line) + len(next_word) >= 0.9 * width
    is_label = next_word.endswith(":") or "=" in next_word
    return (is_full or following[0].islower()) and not is_label
