"""Tokenises prompts so that control tokens inside users' text stay text."""

import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from counterpoint.errors import InputError

# Put inside a control token, to be tokenised apart there. It passes unchanged through any chat template.
_BREAK = str(uuid.uuid4().int)


class TextEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = list(getattr(tokenizer, "added_tokens_decoder", {}).values())
        special = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        template = str(tokenizer.chat_template or "")
        markup = {token.content for token in added if token.content.strip() and token.content in template}
        self._special = _starts_of(special)
        self._control = _starts_of(special | markup)
        self._anchor = self._plain("\n")

    def shield(self, value: Any, *, keep_markup: bool = False) -> Any:
        """Marks the control tokens in a text, or in the texts of a message.

        `keep_markup` spares tags such as `</think>`, which templates look for in the model's earlier turns.
        """
        if isinstance(value, str):
            return (self._special if keep_markup else self._control).sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            return {key: self.shield(item, keep_markup=keep_markup) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield(item, keep_markup=keep_markup) for item in value]
        return value

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text holds {text[error.start]!a}, which is not a character. Decode its source as UTF-8."
            ) from None
        first, *rest = text.split(_BREAK)
        if not rest:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        tokens = self._plain(first)
        for part in rest:
            # After an anchor, because some tokenizers put a space before the start of a text.
            anchored = self._plain(f"\n{part}")
            count = len(self._anchor)
            tokens += anchored[count:] if anchored[:count] == self._anchor else self._plain(part)
        return self._wrap(tokens) if add_special_tokens else tokens

    def _plain(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _wrap(self, tokens: list[int]) -> list[int]:
        inner, outer = self._plain("a"), list(self._tokenizer.encode("a"))
        start = outer.index(inner[0])
        return [*outer[:start], *tokens, *outer[start + len(inner) :]]


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any of the tokens."""
    choices = "|".join(re.escape(token) for token in sorted(tokens) if len(token) > 1)
    return re.compile(f"(?={choices or '(?!)'}).", re.DOTALL)
