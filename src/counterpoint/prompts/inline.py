"""Finds the context that an application has already put into its messages, and takes it out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from counterpoint.errors import InputError
from counterpoint.prompts.messages import Message

Delimiters = tuple[str, str]

_LLAMAINDEX_RULE = "-" * 21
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
    turn: int
    start: int
    text: str
    delimiters: Delimiters | None
    """`None` for a tool's result."""


def read_delimiters(text: str) -> Delimiters:
    """From `OPEN...CLOSE`, in which `\\n` is a line break."""
    opener, dots, closer = text.replace("\\n", "\n").partition("...")
    if not (dots and opener.strip()):
        raise InputError(
            f"Write the context's delimiters around three dots, as '<docs>...</docs>', not {text!r}."
        )
    return opener, closer


def check_delimiters(pairs: object) -> None:
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and [type(part) for part in pair] == [str, str] and pair[0]
        for pair in pairs
    ):
        raise InputError('context_between must be a list of pairs, such as [("<context>", "</context>")].')


def find_passages(turns: Sequence[Message], pairs: Sequence[Delimiters], in_tools: bool) -> list[Passage]:
    """In each message, the first pair of delimiters that encloses any text decides."""
    passages: list[Passage] = []
    for index, turn in enumerate(turns):
        text = turn["content"]
        if turn["role"] == "tool":
            passages += [Passage(index, 0, text, None)] if in_tools and text.strip() else []
        elif turn["role"] != "assistant":
            found = (
                [
                    Passage(index, start, text[start:end], (opener, closer))
                    for start, end in _spans(text, opener, closer)
                ]
                for opener, closer in pairs
            )
            passages += next(filter(None, found), [])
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
        if text[start:end].strip():
            yield start, end
        start = following


def with_passages(turns: Sequence[Message], passages: Sequence[Passage], context: str) -> list[Message]:
    """Puts `context` where the passages stand. Their own text, or a start of it, keeps its places."""
    parts = [context if index == 0 else "" for index in range(len(passages))]
    if "\n\n".join(passage.text for passage in passages).startswith(context):
        parts, left = [], len(context)
        for passage in passages:
            parts.append(passage.text[: max(left, 0)])
            left -= len(passage.text) + 2
    return in_place(turns, passages, parts)


def in_place(turns: Sequence[Message], passages: Sequence[Passage], parts: Sequence[str]) -> list[Message]:
    """Puts one of the `parts` where each passage stands."""
    changed = list(turns)
    for passage, part in reversed(list(zip(passages, parts, strict=True))):
        turn = changed[passage.turn]
        before, after = turn["content"][: passage.start], turn["content"][passage.start + len(passage.text) :]
        changed[passage.turn] = {**turn, "content": before + part + after}
    return changed
