"""Reads one choice's pieces into what the client is told: text, reasoning and tool calls."""

import json
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from counterpoint.completion import Citation, Completion, Piece, TokenLogprobs, TraceStep
from counterpoint.output.handle import Writing
from counterpoint.output.stops import StopFinder
from counterpoint.server.errors import ApiError
from counterpoint.server.tools import REASONING_FIELDS
from counterpoint.server.translate import Item, Order


@dataclass
class Delta:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    trace: list[TraceStep] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        for name in vars(self).keys() - {"finish_reason"}:
            own = getattr(self, name)
            own += getattr(later, name)
            setattr(self, name, own)
        self.finish_reason = later.finish_reason


class Answer:
    def __init__(self, item: Item, job: Writing) -> None:
        self.item = item
        self.method = str(job.brief.method)
        self.usage = job.brief.usage
        self.completion: Completion | None = None
        self.offset = len(item.prompt)
        """Where the next token starts, counted from the start of the prompt that the client sent."""
        self.citations: list[Citation] | None = None
        self._told = ""
        self._echo = item.prompt if item.echoes else ""
        self._stop_tokens = job.sampler.stop_tokens

    def read(self, piece: Piece) -> Delta:
        delta = self._read(piece)
        if self.item.request.cite:
            self._told += delta.text
        if piece.completion and piece.completion.citations is not None:
            self.citations = list(self._placed(piece.completion.citations))
            if len(self.citations) < len(piece.completion.citations):
                delta.notes.append("Sentences that hold a tool call or reasoning have no citation.")
        return delta

    def _placed(self, citations: Sequence[Citation]) -> Iterator[Citation]:
        """An echo, and a parser that takes text out, move the sentences from where the library found them."""
        end = len(self.item.prompt) if self.item.echoes else 0
        for citation in citations:
            if (start := self._told.find(citation.text, end)) >= 0:
                end = start + len(citation.text)
                yield replace(citation, start=start, end=end)

    def _read(self, piece: Piece) -> Delta:
        self.completion = piece.completion
        delta = Delta(
            text=self._echo + piece.text,
            reasoning=piece.reasoning,
            token_ids=list(piece.token_ids),
            logprobs=[entry for entry in piece.logprobs if entry.token_id not in self._stop_tokens],
            trace=list(piece.trace),
            finish_reason=piece.completion.finish_reason if piece.completion else None,
        )
        self._echo = ""
        return delta


class ParsedAnswer(Answer):
    """Takes its text from transformers' parser, which needs the control tokens that pieces leave out."""

    def __init__(self, item: Item, job: Writing, parser: ResponseParser, order: Order, several: bool) -> None:
        super().__init__(item, job)
        self._parser: ResponseParser | None = parser
        self._must_call = order.must_call
        self._names = {tool["function"]["name"] for tool in order.tools}
        self._several = several
        self._stops = StopFinder(job.brief.options.stop, job.brief.options.first_line)
        self._min_tokens = job.brief.options.min_tokens
        self._tokens = self._calls = 0
        self._begun: set[str] = set()
        self._texts = job.brief.texts
        self._unread: list[int] = []
        """The tokens since the last that the client was told of."""

    def _read(self, piece: Piece) -> Delta:
        delta = super()._read(piece)
        if self._parser:
            self._parse(self._parser, piece, delta)
        if delta.finish_reason == "stop" and self._calls:
            delta.finish_reason = "tool_calls"
        if delta.finish_reason == "stop" and self._must_call:
            message = "The model did not finish the required call. Drop stop, or try another seed."
            raise ApiError(400, message, param="tool_choice", code="tool_use_failed")
        return delta

    def _parse(self, parser: ResponseParser, piece: Piece, delta: Delta) -> None:
        delta.text = delta.reasoning = ""
        tokens = deque(token for token in piece.token_ids if token not in self._stop_tokens)
        try:
            while tokens:
                self._unread.append(token := tokens.popleft())
                self._tokens += 1
                # The parser spells out a control token that is none of its delimiters.
                silent = self._texts.decode([token]) if token in self._texts.silent else ""
                self._note(parser.feed([token]), delta, silent)
            if piece.completion:
                self._note(parser.finalize()[1], delta)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser = None
            delta.text += self._stops.flush() + self._texts.decode([*self._unread, *tokens])
            delta.notes.append("The model wrote a tool call that cannot be read, so it is given as text.")
        if piece.completion:
            delta.text += self._stops.flush()

    def _note(self, events: Sequence[dict[str, Any]], delta: Delta, silent: str = "") -> None:
        for event in events:
            name = event["field"]
            if event["type"] == "region_close" and name == "tool_calls":
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    self._call(call["function"], delta)
                self._unread = []
            elif event["type"] == "region_chunk" and name in ("content", *REASONING_FIELDS):
                text = event["text"].removesuffix(silent)
                text = text if name in self._begun else text.lstrip()
                self._begun |= {name} if text else set()
                self._unread = []
                if name != "content":
                    delta.reasoning += text
                elif not self._stops.found:
                    delta.text += self._stops.add(text, active=self._tokens > self._min_tokens)

    def _call(self, function: dict[str, Any], delta: Delta) -> None:
        name = function["name"]
        # Arguments under any other key would be lost, and the tool run without them.
        given = (function["arguments"] if len(function) > 1 else None) or {}
        arguments = json.loads(given) if isinstance(given, str) else given
        if name not in self._names or not isinstance(arguments, dict):
            raise ValueError("not a call of an offered tool")
        # Raises for NaN and for half of a surrogate pair, which Python reads and a response cannot hold.
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
        if self._calls and not self._several:
            delta.notes.append(f"A further call of {name} was left out, as parallel_tool_calls is false.")
            return
        # Nine letters and digits, which is the only form that Mistral's templates take back.
        call = {"id": uuid.uuid4().hex[:9], "type": "function"}
        delta.calls.append({"index": self._calls, **call, "function": {"name": name, "arguments": text}})
        self._calls += 1
