"""Log-probabilities as OpenAI defines them: one entry for each token of the content, and for no other.

The library reports every generated token. Reasoning, tool calls, control tokens and a stop string are no part
of the content, and a token can hold half a character, so this module matches tokens to text by their bytes.
"""

import codecs
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from counterpoint.completion import Logprob, TokenLogprobs
from counterpoint.prompts.reasoning_formats import THINK_TAGS, ReasoningFormat

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
LOWEST_LOGPROB = -9999.0
# The content has U+FFFD where the model wrote bytes that are not UTF-8, which decode here as surrogates.
_INVALID_BYTES = "[\udc80-\udcff\ufffd]+"


@dataclass(frozen=True)
class SpelledToken:
    """A token with its bytes, and its log-probability under the method and under the model alone."""

    token_id: int
    spelling: bytes
    logprob: float
    model_logprob: float

    @property
    def text(self) -> str:
        """The bytes as text, or in OpenAI's form `bytes:\\xec\\x84` if they are not whole characters."""
        try:
            return self.spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.spelling)


@dataclass(frozen=True)
class ContentToken:
    """One token of the content. A token that runs over its start or end keeps only the bytes inside it."""

    token: SpelledToken
    alternatives: list[SpelledToken]
    """The best tokens at this position, best first."""
    offset: int
    """The index, in the generated content, of the character in which the token starts."""


@dataclass
class _Pending:
    entry: TokenLogprobs
    unmatched: bytes
    kept: bytes = b""


class ContentLogprobs:
    """Follows one answer, and gives out each token once it is known how much of it is content."""

    def __init__(
        self, token_bytes: Callable[[int], bytes | None], reasoning: ReasoningFormat | None = None
    ) -> None:
        """`token_bytes` gives a token's bytes, or `None` where the tokenizer does not tell."""
        self._token_bytes = token_bytes
        self._reasoning = reasoning or THINK_TAGS
        self._pending: deque[_Pending] = deque()
        self._settled: list[ContentToken] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0
        self._skipped_bytes = 0

    def add(self, entries: Iterable[TokenLogprobs]) -> None:
        """Takes newly generated tokens."""
        self._pending.extend(_Pending(entry, self._spelling(entry)) for entry in entries)

    def skip(self) -> None:
        """Notes that the tokens so far end in something other than content, such as a tool call."""
        self._skipped_bytes = sum(len(token.unmatched) for token in self._pending)

    def match(self, content: str) -> None:
        """Takes the next part of the content. What the tokens spell before it was something else."""
        if not content:
            return
        pending = b"".join(token.unmatched for token in self._pending)
        spelled = pending.decode(errors="surrogateescape")
        pattern = re.compile(_INVALID_BYTES.join(map(re.escape, re.split("\ufffd+", content))))
        # The content can repeat what stood in reasoning or a call, so it is looked for after those first.
        skipped = len(pending[: self._skipped_bytes].decode(errors="surrogateescape"))
        skipped = max(skipped, self._reasoning.answer_offset(spelled))
        found = pattern.search(spelled, skipped) or pattern.search(spelled)
        # Not found means that the tokenizer's decoder edits the text, and then tokens are given whole.
        start, end = found.span() if found else (0, len(spelled))
        self._advance(len(spelled[:start].encode(errors="surrogateescape")), is_content=False)
        self._advance(len(spelled[start:end].encode(errors="surrogateescape")), is_content=True)

    def take(self, *, finished: bool) -> list[ContentToken]:
        """The content's tokens that have not been given out yet."""
        if finished:
            self._advance(sum(len(token.unmatched) for token in self._pending), is_content=False)
        settled, self._settled = self._settled, []
        return settled

    def _advance(self, byte_count: int, *, is_content: bool) -> None:
        self._skipped_bytes = max(self._skipped_bytes - byte_count, 0)
        while byte_count:
            token = self._pending[0]
            passed, token.unmatched = token.unmatched[:byte_count], token.unmatched[byte_count:]
            byte_count -= len(passed)
            if is_content:
                token.kept += passed
            if not token.unmatched:
                self._pending.popleft()
                if token.kept:
                    self._settle(token.entry, token.kept)

    def _settle(self, entry: TokenLogprobs, kept: bytes) -> None:
        unfinished_character = self._decoder.getstate()[0]
        offset = self._characters + len((unfinished_character + kept[:1]).decode(errors="replace")) - 1
        self._characters += len(self._decoder.decode(kept))
        alternatives = [_spelled(other, self._spelling(other)) for other in entry.top]
        self._settled.append(ContentToken(_spelled(entry, kept), alternatives, offset))

    def _spelling(self, entry: Logprob) -> bytes:
        spelling = self._token_bytes(entry.token_id)
        return entry.text.encode() if spelling is None else spelling


def _spelled(entry: Logprob, spelling: bytes) -> SpelledToken:
    logprob, model_logprob = max(entry.contrasted, LOWEST_LOGPROB), max(entry.model, LOWEST_LOGPROB)
    return SpelledToken(entry.token_id, spelling, logprob, model_logprob)


def as_json(entry: ContentToken) -> dict[str, Any]:
    """A token and its best rivals, as OpenAI's chat protocols give them."""

    def spelled(token: SpelledToken) -> dict[str, Any]:
        return {
            "token": token.text,
            "bytes": list(token.spelling),
            "logprob": token.logprob,
            "contrasted_logprob": token.logprob,
            "model_logprob": token.model_logprob,
        }

    return spelled(entry.token) | {"top_logprobs": list(map(spelled, entry.alternatives))}
