"""Holds a text to a grammar, by naming the tokens that cannot come next. llguidance does the parsing."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from counterpoint.errors import InputError, first_line, needing_extra
from counterpoint.prompts.reasoning_formats import Phase, reasoning_format

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

ANY_TEXT = r"/(.|\n)*/"
# One fixed layout, because a model that may pad JSON with space can do so for ever.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@runtime_checkable
class BringsGrammarVocabulary(Protocol):
    """A tokenizer that llguidance cannot read from a tokenizer.json, such as a GGUF model's."""

    def grammar_vocabulary(self, eos: Sequence[int]) -> LLTokenizer:
        """llguidance's view of the tokenizer."""


class Grammar:
    """One text's place in a grammar. It winds back for drafts and beams."""

    def __init__(self, matcher: LLMatcher, eos: Sequence[int]) -> None:
        self._matcher = matcher
        self._eos = eos
        self._read: list[int] = []

    def fork(self) -> Grammar:
        """A copy for another text, made before any token is read."""
        return Grammar(self._matcher.deep_copy(), self._eos)

    def banned(self, written: Sequence[int]) -> Tensor:
        """The ids that cannot follow these tokens."""
        kept = min(len(written), len(self._read))
        while self._read[:kept] != written[:kept]:
            kept -= 1
        if kept < len(self._read):
            self._matcher.rollback(len(self._read) - kept)
            del self._read[kept:]
        for token in written[kept:]:
            if token in self._eos or not self._matcher.try_consume_tokens([token]):
                self._check()
                # Only a wrong draft comes here, and what follows it is thrown away.
                return torch.empty(0, dtype=torch.long)
            self._read.append(token)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8)
        self._check()
        return torch.from_numpy(np.flatnonzero(allowed == 0))

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refused(self._matcher.get_error())


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary_size: int, eos: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._reasoning = reasoning_format(tokenizer)
        self._size = vocabulary_size
        self._eos = eos

    @property
    def available(self) -> bool:
        """Whether this tokenizer can be held to a grammar."""
        return isinstance(self._tokenizer, PreTrainedTokenizerFast) and bool(self._eos)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """llguidance's view of the tokenizer, which takes a moment to build."""
        with needing_extra("server", "response_format"):
            from llguidance.hf import from_tokenizer
        if not self.available:
            raise InputError("response_format needs a model with a tokenizer.json and an EOS token.")
        tokenizer: Any = self._tokenizer
        try:
            if isinstance(tokenizer, BringsGrammarVocabulary):
                return tokenizer.grammar_vocabulary(self._eos)
            return from_tokenizer(tokenizer, max(self._size, len(tokenizer)), list(self._eos))
        except ValueError as error:
            raise InputError(f"response_format cannot read this tokenizer: {first_line(error)}") from None

    def compile(self, response_format: Mapping[str, Any], phase: Phase) -> Grammar:
        """The grammar binds the answer, and leaves any reasoning before it free.

        A Lark grammar with `with_answer_start` writes what the model's format puts before an answer itself,
        because a tool call has none.
        """
        vocabulary = self.vocabulary
        from llguidance import LLMatcher

        lark = format_as_lark(response_format)
        if self._reasoning and phase != "answering":
            # Tags may stand on lines of their own. A header follows the reasoning directly.
            space = "" if self._reasoning.answer_start else r"/\n{1,2}/?"
            opening = "" if phase == "thinking" else f"{space} {self.literal(self._reasoning.start)}"
            end = self.literal(self._reasoning.end)
            rest = f"rest: {ANY_TEXT} {end}" if end.startswith("<") else f"rest[suffix={end}]: {ANY_TEXT}"
            thought = f"({opening} rest {space}){'?' if opening else ''}"
            lead = "" if response_format.get("with_answer_start") else self.answer_start
            lark = f"start: {thought} {lead} answer\n{rest}\nanswer: %lark {{\n{lark}\n}}"
        matcher = LLMatcher(vocabulary, lark, log_level=0)
        if matcher.is_error():
            raise _refused(matcher.get_error())
        return Grammar(matcher, self._eos)

    @property
    def answer_start(self) -> str:
        """Lark for what the model writes before an answer. For most models that is nothing."""
        return self.literal(self._reasoning.answer_start) if self._reasoning else ""

    def token_bytes(self, token: int) -> bytes | None:
        """A token's exact bytes, or `None` where the tokenizer does not tell."""
        return self.vocabulary.decode_bytes([token]) if self._knows_bytes else None

    @cached_property
    def _knows_bytes(self) -> bool:
        try:
            return self.vocabulary is not None
        except InputError:
            return False

    def literal(self, text: str) -> str:
        """Lark for exactly this text, in which a control token is that token and not its spelling."""
        added = self._tokenizer.get_added_vocab().items()
        control = {
            name: index for name, index in added if name in text and self.vocabulary.is_special_token(index)
        }
        names = "|".join(map(re.escape, sorted(control, key=len, reverse=True))) or "(?!)"
        parts = filter(None, re.split(f"({names})", text))
        return " ".join(f"<[{control[part]}]>" if part in control else json.dumps(part) for part in parts)


def format_as_lark(response_format: Mapping[str, Any]) -> str:
    """The Lark grammar of a `response_format`."""
    match response_format:
        case {"type": "json_object"}:
            return f"start: {schema_as_lark({'type': 'object'})}"
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return f"start: {schema_as_lark(schema)}"
        case {"type": "lark", "grammar": str(grammar)}:
            return grammar
    raise InputError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}.'
    )


def schema_as_lark(schema: Mapping[str, Any]) -> str:
    """A Lark expression for the JSON texts that fit a schema."""
    return f"%json {json.dumps({**schema, 'x-guidance': JSON_LAYOUT})}"


def _refused(message: str) -> InputError:
    reason = message.strip().partition("\n")[0]
    return InputError(f"The schema in response_format or tools cannot be enforced: {reason:.300}")
