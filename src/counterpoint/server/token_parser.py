"""Feeds tokens to transformers' response parser, which reads text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from counterpoint.output.detokenizer import Detokenizer, TokenTexts

Event = dict[str, Any]
# Unicode reserves this code point for a program's own use.
_BREAK = "\ufdd0"


class ControlTokens:
    """The tokens of one tokenizer that are markup, and a pattern that finds their spellings."""

    def __init__(self, spellings: Mapping[int, str]) -> None:
        self.spellings = spellings
        words = {spelling for spelling in spellings.values() if len(spelling) > 1}
        self.pattern = re.compile("|".join(map(re.escape, sorted(words))) or "(?!)")
        self.longest = max(map(len, words), default=1)


class TokenParser:
    """Parses one answer. A control token is markup, and its spelling in ordinary tokens is text.

    So a model that quotes `<tool_call>` from a document does not call a tool.
    """

    def __init__(self, parser: ResponseParser, texts: TokenTexts, controls: ControlTokens) -> None:
        self._parser, self._texts, self._controls = parser, texts, controls
        self._detokenizer = Detokenizer(texts, continues_text=False)
        self._recent_text = ""
        self._silent_spellings: set[str] = set()

    def feed(self, token: int) -> list[Event]:
        """Returns the parser's events for the next token. Raises `ValueError` for a malformed call."""
        text = self._detokenizer.add(token)
        if token in self._texts.silent:
            text, self._recent_text = self._texts.silent[token], ""
            self._silent_spellings.add(text)
        elif token in self._controls.spellings:
            self._recent_text = ""
        else:
            text = self._with_spellings_broken(text)
        return self._cleaned(self._parser.feed(text))

    def finish(self) -> list[Event]:
        """Returns the events for what was held back, once no more will come."""
        return self._cleaned(self._parser.finalize()[1])

    def _with_spellings_broken(self, text: str) -> str:
        """Puts a break before each character that completes the spelling of a control token."""
        known = len(self._recent_text)
        joined = self._recent_text + text
        self._recent_text = joined[-self._controls.longest :]
        ends = [match.end() - 1 - known for match in self._controls.pattern.finditer(joined)]
        for index in reversed(ends):
            if index >= 0:
                text = text[:index] + _BREAK + text[index:]
        return text

    def _cleaned(self, events: Sequence[Event]) -> list[Event]:
        for event in events:
            if "text" in event:
                # The parser passes on a special token that is none of its delimiters.
                for spelling in self._silent_spellings:
                    event["text"] = event["text"].replace(spelling, "")
        return [_without_breaks(event) for event in events]


def _without_breaks(value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_breaks(key): _without_breaks(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_breaks(item) for item in value]
    return value.replace(_BREAK, "") if isinstance(value, str) else value
