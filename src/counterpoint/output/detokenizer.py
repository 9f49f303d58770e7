"""Turns tokens into text as they come. Each class holds back what a later token could change.

Their state is immutable values, so `copy.copy` forks one.
"""

from collections.abc import Sequence
from typing import Literal

from transformers import PreTrainedTokenizerBase

THINK_START, THINK_END = "<think>", "</think>"


class TokenTexts:
    """One tokenizer's decoding."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
        self.silent = {index for index in special if self.decode([index]) not in (THINK_START, THINK_END)}
        # Decoded in front of a continuation, because some tokenizers drop the space that starts a text.
        self.lead = tuple(tokenizer.encode("a", add_special_tokens=False))
        self._names: dict[int, str] = {}

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def name(self, token: int) -> str:
        if token not in self._names:
            self._names[token] = self.decode([*self.lead, token]).removeprefix(self.decode(self.lead))
        return self._names[token]


class Detokenizer:
    """Decodes a short window, so that work stays flat. Half a character is never given out."""

    def __init__(self, texts: TokenTexts, continues_text: bool) -> None:
        self._texts = texts
        self._restart(texts.lead if continues_text else ())

    def add(self, token: int) -> str:
        if token in self._texts.silent:
            return ""
        self._window += (token,)
        text = self._texts.decode(self._window)
        whole = text.rstrip("\ufffd")
        new = whole[self._given :]
        if new and whole == text:
            self._restart(self._window[self._settled :])
        else:
            self._given += len(new)
        return new

    def _restart(self, window: tuple[int, ...]) -> None:
        self._window = window
        self._settled = len(window)
        self._given = len(self._texts.decode(window))


class StopFinder:
    def __init__(self, stops: Sequence[str], first_line: bool = False) -> None:
        self._stops = stops
        self._first_line = first_line
        self._begun = False
        self._held = ""
        self.found = False

    def add(self, text: str, *, active: bool = True) -> str:
        """The text that is certain to come before any stop string."""
        text = self._held + text
        hits = [text.index(stop) for stop in self._stops if active and stop in text]
        if self._first_line:
            start = 0 if self._begun else len(text) - len(text.lstrip())
            self._begun |= bool(text.strip())
            hits += [text.index("\n", start)] if active and "\n" in text[start:] else []
        if hits:
            self.found, self._held = True, ""
            return text[: min(hits)]
        safe = min((_start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


Phase = Literal["undecided", "thinking", "answering"]


class ReasoningSplitter:
    """Parts a leading `<think>...</think>` from the answer, and trims the space around the tags."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._held = ""
        self._trim = phase == "thinking"

    def add(self, text: str) -> tuple[str, str]:
        """Returns new reasoning and new answer."""
        text, self._held = self._held + text, ""
        if self._phase == "undecided":
            if text.lstrip().startswith(THINK_START):
                self._phase, self._trim, text = "thinking", True, text.lstrip().removeprefix(THINK_START)
            elif THINK_START.startswith(text.lstrip()):
                self._held = text
                return "", ""
            else:
                self._phase = "answering"
        if self._trim:
            text = text.lstrip()
            self._trim = not text
        if self._phase == "answering":
            return "", text
        reasoning, ended, answer = text.partition(THINK_END)
        if ended:
            self._phase, self._trim = "answering", True
            return reasoning.rstrip(), self.add(answer)[1]
        reasoning = text[: _start_of_overlap(text, THINK_END)].rstrip()
        self._held = text[len(reasoning) :]
        return reasoning, ""

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held.rstrip(), "") if self._phase == "thinking" else ("", held)


def _start_of_overlap(text: str, marker: str) -> int:
    """Where the longest end of `text` that could grow into `marker` starts."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
