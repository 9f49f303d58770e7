"""Finds the context that an application has already put into its messages, and takes it out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import regex

from counterpoint.prompts.layouts import Layout
from counterpoint.request import Message

# Stands between the documents of a context.
SEPARATOR = "\n\n"
# A block with more parts than this stays one passage, so that it can still be cited.
MAX_PARTS = 256
# How many closers in a row are looked at, to find the one that ends a passage.
MAX_CLOSERS = 64
# A message seems to carry documents if it speaks of them and has this many characters, or four times as many.
LONG_MESSAGE = 400

_NOT_SPACE = regex.compile(r"\S")
_ENDS_A_WORD = regex.compile(r"[\p{L},] \Z|[\p{Han}\p{Hiragana}\p{Katakana}]\Z|[`'\"(\p{Pi}]\Z")
_GOES_ON = regex.compile(r" \p{Ll}|[`'\".,;:!?)\p{Pf}\p{Han}\p{Hiragana}\p{Katakana}\u3002]| ?(?:\n|\Z)")
_NAMES_A_TAG = regex.compile(
    r"[`'\"\p{Pf}](?:\s|[.,)])|[.,)]\s| ?(?:\.{3}|\u2026|标签|タグ)"
    r"|\s(?i:tags?|xml|blocks?|sections?|and|or|to|below|above)\b"
)
_SPEAKS_OF_DOCUMENTS = regex.compile(r"(?i)\b(?:context|documents?|passages?|sources?|excerpts?|articles?)\b")


@dataclass(frozen=True)
class Passage:
    """Context that stands at `content[start:end]`, where `content` is the text of message number `turn`."""

    turn: int
    content: str
    start: int
    end: int
    source: str
    """The name of its layout, or `tools` for a tool's result."""
    id: str | None = None
    title: str | None = None


def has_text(text: str, start: int, end: int) -> bool:
    """Whether `text[start:end]` holds anything but space. It makes no copy."""
    return _NOT_SPACE.search(text, start, end) is not None


def find_passages(turns: Sequence[Message], layouts: Sequence[Layout], in_tools: bool) -> list[Passage]:
    """Return the passages that stand in one of the `layouts`, and with `in_tools` the results of tool calls.

    In each message, only the first layout that finds any text is used. Assistant messages are not searched.
    """
    passages, openers = [], [regex.compile(layout.opener) for layout in layouts]
    for index, turn in enumerate(turns):
        content = turn["content"]
        if turn["role"] == "tool":
            if in_tools and has_text(content, 0, len(content)):
                passages.append(Passage(index, content, 0, len(content), "tools"))
        elif turn["role"] != "assistant":
            for layout, opener in zip(layouts, openers, strict=True):
                # Most messages hold no opener, and a conversation may have thousands of them.
                if (layout.system_only and turn["role"] != "system") or not opener.search(content):
                    continue
                if found := list(_passages_in(index, content, layout)):
                    passages += found
                    break
    return passages


def seems_to_carry_documents(texts: Sequence[str]) -> bool:
    """Whether any of these messages, in which no context was found, probably holds some."""
    return any(
        len(text) >= 4 * LONG_MESSAGE
        or (_SPEAKS_OF_DOCUMENTS.search(text) and (len(text) >= LONG_MESSAGE or "</context>" in text))
        for text in texts
    )


def _passages_in(turn: int, text: str, layout: Layout) -> Iterator[Passage]:
    for opener, end in _blocks(text, layout):
        names = opener.groupdict()
        for start, stop in _parts(text, opener.end(), end, layout.separator):
            if has_text(text, start, stop):
                yield Passage(turn, text, start, stop, layout.name, names.get("id"), names.get("title"))


def _blocks(text: str, layout: Layout) -> Iterator[tuple[regex.Match, int]]:
    """Each block's opener, and where the block ends.

    It runs to the last closer before the next opener, so a document may hold the closer itself.
    """
    start = 0
    if layout.after:
        lead_in = regex.search(f"(?r){layout.after}", text)
        if lead_in is None:
            return
        start = lead_in.end()
    closer = regex.compile(layout.closer)
    opener = _next_opener(text, start, layout)
    while opener and (first := closer.search(text, opener.end())):
        following = None if layout.opener == layout.closer else _next_opener(text, first.end(), layout)
        limit = following.start() if following else len(text)
        later = islice(closer.finditer(text, first.end(), limit), 0 if layout.ends_at_once else MAX_CLOSERS)
        closers = [first, *(found for found in later if found[0])]
        if layout.is_tag:
            closers = [found for found in closers if not _stands_in_a_sentence(found)] or [first]
        yield opener, closers[-1].start()
        opener = following


def _next_opener(text: str, start: int, layout: Layout) -> regex.Match | None:
    """A tag that is only named opens nothing. One that may be named gives way to one that surely is not."""
    doubtful = None
    for found in islice(regex.compile(layout.opener).finditer(text, start), MAX_CLOSERS):
        if not layout.is_tag or not _stands_in_a_sentence(found):
            is_apart = doubtful and regex.compile(layout.closer).search(text, doubtful.end(), found.start())
            return doubtful if is_apart else found
        if not _NAMES_A_TAG.match(text, found.end()):
            doubtful = doubtful or found
    return doubtful


def _stands_in_a_sentence(tag: regex.Match) -> bool:
    """Whether a tag has words before it, and words or punctuation after, as when it is only spoken of."""
    text, (start, end) = tag.string, tag.span()
    is_opener = not tag[0].startswith(("</", "[/"))
    if is_opener and text[end : end + 1] == "\n":
        return False
    return bool(_ENDS_A_WORD.search(text, max(start - 2, 0), start) and _GOES_ON.match(text, end))


def _parts(text: str, start: int, end: int, separator: str | None) -> list[tuple[int, int]]:
    if separator is None:
        return [(start, end)]
    gaps = list(islice(regex.finditer(separator, text[start:end]), MAX_PARTS))
    if len(gaps) == MAX_PARTS:
        return [(start, end)]
    starts = [start, *(start + gap.end() for gap in gaps)]
    return list(zip(starts, [*(start + gap.start() for gap in gaps), end], strict=True))


def with_passages(turns: Sequence[Message], passages: Sequence[Passage], context: str) -> list[Message]:
    """Return the messages with `context` where the passages stand.

    If `context` is the passages' joined text, or a start of it, each keeps its place. Any other text goes
    where the first passage stands.
    """
    parts, left = [], len(context)
    for passage in passages:
        parts.append(passage.content[passage.start : min(passage.end, passage.start + max(left, 0))])
        left -= passage.end - passage.start + len(SEPARATOR)
    if not SEPARATOR.join(parts).startswith(context):
        parts = [context if index == 0 else "" for index in range(len(passages))]
    return in_place(turns, passages, parts)


def in_place(turns: Sequence[Message], passages: Sequence[Passage], parts: Sequence[str]) -> list[Message]:
    """Return the messages with one of the `parts` in the place of each passage."""
    changed = list(turns)
    for index, pairs in groupby(zip(passages, parts, strict=True), key=lambda pair: pair[0].turn):
        content, pieces, position = turns[index]["content"], [], 0
        for passage, part in pairs:
            pieces += [content[position : passage.start], part]
            position = passage.end
        changed[index] = {**turns[index], "content": "".join([*pieces, content[position:]])}
    return changed
