"""Splits text into sentences, in any script."""

import regex

_ABBREVIATION = r"\b(?:\p{Lu}|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Sen|Rev|No|vs|e\.g|i\.e|z\.B|bzw|ca)"
_CLOSERS = r"""["'\p{Pf}\p{Pe}]*"""
_END = regex.compile(
    rf"(?:(?<!{_ABBREVIATION})\.|[!?\u2026\u061f\u0964]){_CLOSERS}(?=\s+[^\s\p{{Ll}}])"
    rf"|[\u3002\uff01\uff1f]+{_CLOSERS}|\n"
)
_LIST_NUMBER = regex.compile(r"\s*(\d{1,2})\. +\S")


def sentence_spans(text: str, *, numbers: bool = False) -> list[tuple[int, int]]:
    """Return where each sentence of `text` starts and ends, without the space around it.

    A sentence needs a letter. With `numbers` a digit is enough, so that a year counts, though a list's
    numbering does not.
    """
    ends = [*(match.end() for match in _END.finditer(text)), len(text)]
    spans, listed = [], 0
    for start, end in zip([0, *ends], ends, strict=False):
        part = text[start:end]
        figures = numbers and any(map(str.isdigit, part))
        item = _LIST_NUMBER.match(text, start) if figures else None
        if item and int(item[1]) in (1, listed + 1):
            figures, listed = False, int(item[1])
        if figures or any(map(str.isalpha, part)) or (part.strip() and len(ends) == 1):
            spans.append((end - len(part.lstrip()), start + len(part.rstrip())))
    return spans


def sentences(text: str) -> list[str]:
    """Return the sentences of `text`."""
    return [text[start:end] for start, end in sentence_spans(text)]
