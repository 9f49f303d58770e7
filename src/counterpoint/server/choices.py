"""Reads the pieces of one choice into what the client is told: text, reasoning, tool calls and logprobs."""

import json
import uuid
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from counterpoint.completion import Check, CheckedSentence, Citation, Completion, Piece, TraceStep
from counterpoint.output.reasoning import UNWANTED_REASONING
from counterpoint.output.stops import SpecialTokenStops, StopFinder
from counterpoint.prompts.reasoning_formats import REASONING_FIELDS, THINK_TAGS
from counterpoint.server.errors import ApiError
from counterpoint.server.logprobs import ContentLogprobs, ContentToken
from counterpoint.server.service import ServedChoice, Service
from counterpoint.server.token_parser import TokenParser
from counterpoint.server.tools import ToolOffer

S = TypeVar("S", Citation, CheckedSentence)


@dataclass
class ChoiceDelta:
    """What one piece adds to a choice. Joined by `extend`, the deltas are the whole choice."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[ContentToken] = field(default_factory=list)
    trace: list[TraceStep] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    awaits_review: bool = False
    finish_reason: str | None = None

    def extend(self, later: "ChoiceDelta") -> None:
        """Adds the next delta to this one."""
        self.text += later.text
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.trace += later.trace
        self.notes += later.notes
        self.finish_reason = later.finish_reason


class ChoiceReader:
    """Reads a choice whose text and reasoning are the library's. `echo` is text to put in front."""

    def __init__(self, choice: ServedChoice, service: Service, echo: str = "") -> None:
        self.choice = choice
        self.completion: Completion | None = None
        self.citations: list[Citation] | None = None
        self.check: Check | None = None
        self.reasoning_tokens = 0
        self._texts = service.token_texts
        self._echo, self._echo_length = echo, len(echo)
        self._content = ""
        self._logprobs = None
        if choice.options.logprobs is not None or choice.options.trace_top:
            service.grammars.token_bytes(0)  # builds the table now, away from the event loop
        if choice.options.logprobs is not None:
            self._logprobs = ContentLogprobs(service.grammars.token_bytes, self._texts.reasoning)

    def read(self, piece: Piece) -> ChoiceDelta:
        """What the next piece adds. After the last one, `completion`, `citations` and `check` are set."""
        completion = self.completion = piece.completion
        delta = ChoiceDelta(text=self._echo, token_ids=list(piece.token_ids), trace=list(piece.trace))
        self._echo, delta.awaits_review = "", piece.awaits_review
        if completion:
            delta.finish_reason = completion.finish_reason
        if completion and completion.reasoning:
            self.reasoning_tokens = self._count_reasoning(completion.token_ids)
            delta.notes += [note for note in completion.notes if note == UNWANTED_REASONING]
        if completion and completion.abstained:
            delta.text += completion.text  # no token wrote it, so there is nothing to parse
        else:
            self._read_text(piece, delta)
        if self._logprobs:
            delta.logprobs = self._logprobs.take(finished=completion is not None)
        if self.choice.options.cite or self.choice.options.check:
            self._content += delta.text
        if completion and completion.citations is not None:
            self.citations = list(self._placed(completion.citations))
            if len(self.citations) < len(completion.citations):
                delta.notes.append("Sentences that hold a tool call or reasoning have no citation.")
        if completion and completion.check:
            sentences = list(self._placed(completion.check.sentences))
            self.check = replace(completion.check, sentences=sentences)
            if len(sentences) < len(completion.check.sentences):
                delta.notes.append("The check counts a tool call or reasoning, but lists only the content.")
        return delta

    def _read_text(self, piece: Piece, delta: ChoiceDelta) -> None:
        if self._logprobs:
            self._logprobs.add(entry for entry in piece.logprobs if entry.token_id not in self._texts.silent)
        delta.reasoning = piece.reasoning
        self._add_content(piece.text, delta)

    def _count_reasoning(self, tokens: Sequence[int]) -> int:
        """The tokens up to the end of the reasoning, or all if it never ends."""
        counts, end = range(len(tokens)), (self._texts.reasoning or THINK_TAGS).end
        return bisect_left(counts, True, key=lambda count: end in self._texts.decode(tokens[:count]))

    def _add_content(self, text: str, delta: ChoiceDelta) -> None:
        delta.text += text
        if self._logprobs:
            self._logprobs.match(text)

    def _placed(self, sentences: Sequence[S]) -> Iterator[S]:
        """An echo, and a parser that takes text out, move the sentences from where the library found them."""
        end = self._echo_length
        for sentence in sentences:
            start = self._content.find(sentence.text, end)
            if start >= 0:
                end = start + len(sentence.text)
                yield replace(sentence, start=start, end=end)


class ParsingReader(ChoiceReader):
    """Reads a choice through transformers' response parser, which finds tool calls and reasoning.

    The parser is fed tokens, because it needs the control tokens that the pieces' text leaves out.
    """

    def __init__(self, choice: ServedChoice, service: Service, offer: ToolOffer) -> None:
        super().__init__(choice, service)
        options = choice.options
        self._offer = offer
        self._format = service.tool_format
        self._parser: TokenParser | None = self._format.parser(choice.stream.prompt_token_ids, offer)
        self._special_stops = SpecialTokenStops(options.stop, self._texts.silent)
        self._stops = StopFinder(self._special_stops.stops, options.first_line)
        self._stop_tokens = {*options.stop_token_ids, *(() if options.ignore_eos else service.llm.info.eos)}
        self._token_count = self._call_count = 0
        self._begun_fields: set[str] = set()
        self._unreported: list[int] = []
        """The tokens since the last that the client was told of."""

    def _read_text(self, piece: Piece, delta: ChoiceDelta) -> None:
        if self._parser:
            self._parse(self._parser, piece, delta)
        else:
            super()._read_text(piece, delta)
        if delta.finish_reason == "stop" and self._call_count:
            delta.finish_reason = "tool_calls"
        if delta.finish_reason == "stop" and self._offer.must_call:
            message = "The model did not finish the required call. Drop stop, or try another seed."
            raise ApiError(400, message, param="tool_choice", code="tool_use_failed")

    def _parse(self, parser: TokenParser, piece: Piece, delta: ChoiceDelta) -> None:
        tokens = deque(token for token in piece.token_ids if token not in self._stop_tokens)
        entries = deque(piece.logprobs)
        try:
            while tokens:
                if self._logprobs:
                    self._logprobs.add([entries.popleft()])
                self._feed(parser, tokens.popleft(), delta)
            if piece.completion:
                self._read_events(parser.finish(), delta)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser = None
            if self._logprobs:
                self._logprobs.add(entries)
            self._add_content(self._held_text() + self._texts.decode([*self._unreported, *tokens]), delta)
            delta.notes.append("The model wrote a tool call that cannot be read, so it is given as text.")
        if piece.completion:
            self._add_content(self._held_text(), delta)

    def _feed(self, parser: TokenParser, token: int, delta: ChoiceDelta) -> None:
        self._token_count += 1
        if token in self._special_stops.placeholders:
            self._add_unless_stopped(self._special_stops.placeholders[token], delta)
            if self._stops.found:
                return
        self._unreported.append(token)
        self._read_events(parser.feed(token), delta)
        if token in self._texts.special and self._logprobs:
            self._logprobs.skip()

    def _read_events(self, events: Sequence[dict[str, Any]], delta: ChoiceDelta) -> None:
        for event in events:
            name = event["field"]
            if event["type"] == "region_close" and name == "tool_calls":
                if self._format.is_cut_off(self._texts.decode(self._unreported)):
                    raise ValueError("the call does not end")
                calls = [self._checked(function) for function in self._format.functions(event["value"])]
                for function in calls:
                    self._add_call(function, delta)
                self._unreported = []
            elif event["type"] == "region_chunk" and name in ("content", *REASONING_FIELDS):
                self._add_text(name, event["text"], delta)
                self._unreported = []
            if event["type"] == "region_close" and name != "content" and self._logprobs:
                self._logprobs.skip()

    def _add_text(self, field_name: str, text: str, delta: ChoiceDelta) -> None:
        if field_name not in self._begun_fields:
            text = text.lstrip()
        if text:
            self._begun_fields.add(field_name)
        if field_name != "content":
            delta.reasoning += text
            self.reasoning_tokens = max(self.reasoning_tokens, self._token_count)
        else:
            self._add_unless_stopped(text, delta)

    def _add_unless_stopped(self, text: str, delta: ChoiceDelta) -> None:
        if not self._stops.found:
            may_stop = self._token_count > self.choice.options.min_tokens
            self._add_content(self._special_stops.hide(self._stops.add(text, active=may_stop)), delta)

    def _held_text(self) -> str:
        return self._special_stops.hide(self._stops.flush())

    def _checked(self, function: dict[str, Any]) -> dict[str, str]:
        """A call with its arguments as JSON text. Raises if it is not one that the client could run."""
        name = function["name"]
        # Arguments under any other key would be lost, and the tool run without them.
        given = (function["arguments"] if len(function) > 1 else None) or {}
        arguments = json.loads(given) if isinstance(given, str) else given
        if not isinstance(arguments, dict) or all(tool.function.name != name for tool in self._offer.tools):
            raise ValueError("not a call of an offered tool")
        # Raises for NaN and for half of a surrogate pair, which Python reads and a response cannot hold.
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
        return {"name": name, "arguments": text}

    def _add_call(self, function: dict[str, str], delta: ChoiceDelta) -> None:
        name = function["name"]
        if self._call_count and not self._offer.parallel:
            delta.notes.append(f"A further call of {name} was left out, as parallel_tool_calls is false.")
            return
        # Nine letters and digits, which is the only form that Mistral's templates take back.
        call = {"index": self._call_count, "id": uuid.uuid4().hex[:9], "type": "function"}
        delta.calls.append(call | {"function": function})
        self._call_count += 1
