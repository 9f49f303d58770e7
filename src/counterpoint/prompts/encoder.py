"""Tokenises prompts: it adds the right special tokens, and keeps control tokens in users' text as text."""

import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from counterpoint.errors import InputError

# Put inside a control token, to be tokenised apart there. It passes unchanged through any chat template.
_BREAK = str(uuid.uuid4().int)


class TextEncoder:
    """Turns text into token ids for one tokenizer.

    With `has_encoder`, prompts go to an encoder, which expects the EOS that the tokenizer appends. A decoder
    would read that EOS as the end of the text, so its prompts never get one.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, has_encoder: bool = False) -> None:
        self._tokenizer = tokenizer
        added = list(getattr(tokenizer, "added_tokens_decoder", {}).values())
        special = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        template = str(tokenizer.chat_template or "")
        markup = {token.content for token in added if token.content.strip() and token.content in template}
        self._special = _starts_of(special)
        self._control = _starts_of(special | markup)
        self._anchor = self._plain("\n")

        # The special tokens that the tokenizer puts around any text.
        inner, outer = self._plain("a"), list(tokenizer.encode("a"))
        start = outer.index(inner[0]) if inner else len(outer)
        self._prefix = outer[:start]
        self._suffix = outer[start + len(inner) :] if has_encoder else []

    def shield(self, value: Any, *, keep_markup: bool = False) -> Any:
        """Return a text, or a message or list of texts, in which `encode` reads control tokens as text.

        `keep_markup` spares tags such as `</think>`, which templates look for in the model's earlier turns.
        """
        if isinstance(value, str):
            return (self._special if keep_markup else self._control).sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            # Keys too, because a tool's parameters and a call's arguments are named by the user.
            return {
                self.shield(key, keep_markup=keep_markup): self.shield(item, keep_markup=keep_markup)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.shield(item, keep_markup=keep_markup) for item in value]
        return value

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Return the token ids of `text`, which may hold shielded parts.

        `add_special_tokens` adds the tokenizer's BOS, and an encoder's EOS, unless the text has them already.
        """
        _check_characters(text)
        first, *rest = text.split(_BREAK)
        tokens = self._plain(first)
        for part in rest:
            # After an anchor, because some tokenizers put a space before the start of a text.
            anchored = self._plain(f"\n{part}")
            count = len(self._anchor)
            tokens += anchored[count:] if anchored[:count] == self._anchor else self._plain(part)
        if add_special_tokens and tokens[: len(self._prefix)] != self._prefix:
            tokens = self._prefix + tokens
        if add_special_tokens and tokens[-len(self._suffix) :] != self._suffix:
            tokens = tokens + self._suffix
        return tokens

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the token ids of a user's text, and where each token starts and ends in it."""
        _check_characters(text)
        text = self.without_control_tokens(text)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(encoded["input_ids"]), list(encoded["offset_mapping"])

    def without_control_tokens(self, text: str) -> str:
        """Return the text with a space for each control token's first character, so that no place moves."""
        return self._control.sub(" ", text)

    def _plain(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text holds {text[error.start]!a}, which is not a character. Decode its source as UTF-8."
        ) from None


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any of the tokens."""
    choices = "|".join(re.escape(token) for token in sorted(tokens) if len(token) > 1)
    return re.compile(f"(?={choices or '(?!)'}).", re.DOTALL)
