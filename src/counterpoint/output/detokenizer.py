"""Turns tokens into text as they come."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from counterpoint.prompts.reasoning_formats import THINK_TAGS, reasoning_format


class TokenTexts:
    """The text of one tokenizer's tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
        self.special = {index: self.decode([index]) for index in special}
        """How each special token is spelled."""
        self.reasoning = reasoning_format(tokenizer)
        """How the model marks its reasoning, if it has any."""
        marks = self.reasoning or THINK_TAGS
        self.silent = {index: text for index, text in self.special.items() if not marks.has_token(text)}
        """The special tokens that are left out of a text: all but those that mark reasoning."""
        self.lead = tuple(tokenizer.encode("a", add_special_tokens=False))
        """Decoded in front of a continuation, because some tokenizers drop the space that starts a text."""
        self._names: dict[int, str] = {}

    def decode(self, tokens: Sequence[int]) -> str:
        """The exact text of these tokens, special ones included."""
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def name(self, token: int) -> str:
        """The text that one token has in the middle of a sentence."""
        if token not in self._names:
            self._names[token] = self.decode([*self.lead, token]).removeprefix(self.decode(self.lead))
        return self._names[token]


class Detokenizer:
    """Decodes only the last few tokens, so that the work for each stays the same however long the text is.

    Its state is immutable, so `copy` forks it.
    """

    def __init__(self, texts: TokenTexts, continues_text: bool) -> None:
        """`continues_text` keeps a space at the start, as a text that follows a prompt needs."""
        self._texts = texts
        self._restart(texts.lead if continues_text else ())

    def add(self, token: int) -> str:
        """Returns the new text. Half a character waits for the token that completes it."""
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
