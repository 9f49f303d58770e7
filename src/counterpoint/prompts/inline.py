"""Finds the context that an application has already put into its messages, and takes it out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from counterpoint.errors import InputError
from counterpoint.request import Message

Delimiters = tuple[str, str]

# Stands between the documents of a context.
SEPARATOR = "\n\n"
_NOT_SPACE = re.compile(r"\S")

_LLAMAINDEX_RULE = "-" * 21
# What popular applications put around context, and the application's name.
# An empty second delimiter means the end of the message.
STOCK_DELIMITERS: dict[Delimiters, str] = {
    ("<context>", "</context>"): "context-tags",
    (f"\n{_LLAMAINDEX_RULE}\n", f"\n{_LLAMAINDEX_RULE}\n"): "llamaindex",
    (f"\n{'-' * 20}\n", f"\n{'-' * 20}\n"): "llamaindex",
    (f"more context below.\n{'-' * 12}\n", f"\n{'-' * 12}\n"): "llamaindex",
    ("documents for the context:\n\n  ", "\n\n  Instruction: Based on the above documents"): "llamaindex",
    (f"make up an answer.\n{'-' * 16}\n", ""): "langchain",
    ("don't try to make up an answer.\n\n", "\n\nQuestion:"): "langchain",
}


@dataclass(frozen=True)
class Passage:
    """Context that stands at `content[start:end]`, where `content` is the text of message number `turn`."""

    turn: int
    content: str
    start: int
    end: int
    delimiters: Delimiters | None
    """What encloses it, or `None` for a tool's result."""


def read_delimiters(text: str) -> Delimiters:
    """Read a pair of delimiters from `OPEN...CLOSE`, in which `\\n` is a line break."""
    opener, dots, closer = text.replace("\\n", "\n").partition("...")
    if not (dots and opener.strip()):
        raise InputError(
            f"Write the context's delimiters around three dots, as '<docs>...</docs>', not {text!r}."
        )
    return opener, closer


def has_text(text: str, start: int, end: int) -> bool:
    """Whether `text[start:end]` holds anything but space. It makes no copy."""
    return _NOT_SPACE.search(text, start, end) is not None


def find_passages(turns: Sequence[Message], pairs: Sequence[Delimiters], in_tools: bool) -> list[Passage]:
    """Return the passages between the `pairs` of delimiters, and with `in_tools` the results of tool calls.

    In each message, only the first pair that encloses any text is used. Assistant messages are not searched.
    """
    passages = []
    for index, turn in enumerate(turns):
        content = turn["content"]
        if turn["role"] == "tool":
            if in_tools and has_text(content, 0, len(content)):
                passages.append(Passage(index, content, 0, len(content), None))
        elif turn["role"] != "assistant":
            for opener, closer in pairs:
                spans = list(_spans(content, opener, closer))
                passages += [Passage(index, content, start, end, (opener, closer)) for start, end in spans]
                if spans:
                    break
    return passages


def _spans(text: str, opener: str, closer: str) -> Iterator[tuple[int, int]]:
    """A span runs to the last closer before the next opener, so a document may hold the closer itself."""
    start = text.find(opener)
    while start >= 0:
        start += len(opener)
        first = text.find(closer, start) if closer else len(text)
        if first < 0:
            return
        following = -1 if closer.strip() == opener.strip() else text.find(opener, first + len(closer))
        end = text.rfind(closer, start, following if following >= 0 else len(text))
        if has_text(text, start, end):
            yield start, end
        start = following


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
