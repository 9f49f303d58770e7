"""The steps of one request in any protocol, and what every response says of it."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from counterpoint.completion import Piece, TraceStep
from counterpoint.server.body import RequestBody
from counterpoint.server.choices import ChoiceDelta, ChoiceReader
from counterpoint.server.errors import ApiError
from counterpoint.server.service import ServedChoice, ServedPrompt, Service

Json = dict[str, Any]
B = TypeVar("B", bound=RequestBody)


class TokenCounts(NamedTuple):
    """A request's usage. `cached` is part of `prompt`, and `reasoning` of `written`."""

    prompt: int
    cached: int
    written: int
    reasoning: int


class Handler(ABC, Generic[B]):
    """One request in one protocol. The route calls `read`, then `begin`, then `events` or `whole`.

    It keeps no part of the body, so a large one is freed once its prompts are tokenised.
    """

    body_type: type[B]
    id_prefix: ClassVar[str]
    stream_end: ClassVar[str] = ""
    """What a stream sends after its last event."""

    def __init__(self, service: Service) -> None:
        self.id = f"{self.id_prefix}{uuid.uuid4().hex}"
        self._service = service
        self._created = int(time.time())
        self._notes: list[str] = []
        self._readers: list[ChoiceReader] = []

    def read(self, raw: bytes) -> list[ServedPrompt]:
        """Parses the body, and translates it into the prompts to run, each `n` times. Refuses a bad one."""
        body = self.body_type.read(raw, self._service.settings.limits)
        self.n, self.streamed = body.n, body.stream
        self._returns_token_ids = body.return_token_ids
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        return self._translate(body)

    def begin(self, choices: Sequence[ServedChoice]) -> None:
        """Makes a reader for each of the choices that the service has started."""
        self._readers = [self._reader(index, choice) for index, choice in enumerate(choices)]

    def delta(self, index: int, piece: Piece) -> ChoiceDelta:
        """What the next piece of a choice adds to the response."""
        return self._readers[index].read(piece)

    @abstractmethod
    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json:
        """The response to a request that is not streamed, from each choice's deltas joined."""

    @abstractmethod
    def events(self, index: int, delta: ChoiceDelta) -> Iterable[Json]:
        """The events of a streamed response that one delta gives."""

    def last_events(self) -> Iterable[Json]:
        """The events that follow the last choice's end."""
        return ()

    @abstractmethod
    def error_event(self, error: ApiError) -> Json:
        """The event that ends a stream which has failed."""

    def frame(self, event: Json) -> str:
        """An event as it is sent, under its `type` if it has one."""
        name = f"event: {event['type']}\n" if "type" in event else ""
        # ASCII, because some clients split lines at Unicode's other line separators too.
        return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n"

    @abstractmethod
    def _translate(self, body: B) -> list[ServedPrompt]: ...

    @abstractmethod
    def _reader(self, index: int, choice: ServedChoice) -> ChoiceReader: ...

    def _report(self, index: int, delta: ChoiceDelta) -> Json:
        """The response's `counterpoint` object."""
        reader = self._readers[index]
        choice = reader.choice
        report: Json = {
            "method": choice.spec,
            "context": choice.context_source,
            "notes": [*choice.notes, *self._notes, *delta.notes],
        }
        if choice.stream.usage.truncated_tokens:
            report["truncated_tokens"] = choice.stream.usage.truncated_tokens
        if reader.completion and reader.completion.gate_rate is not None:
            report["gate_rate"] = reader.completion.gate_rate
        if delta.finish_reason and reader.citations is not None:
            report["citations"] = [asdict(citation) for citation in reader.citations]
        if delta.finish_reason and reader.check:
            report["check"] = reader.check.to_dict()
        if delta.finish_reason and reader.completion and reader.completion.answerable is not None:
            report |= {"abstained": reader.completion.abstained, "answerable": reader.completion.answerable}
        if delta.awaits_review:
            report["reviewing"] = True
        if choice.options.trace:
            report["trace"] = [asdict(step) for step in delta.trace]
        if choice.options.trace_top and (partial := self._partial_tokens(delta.trace)):
            report["partial_tokens"] = partial
        return report

    def _partial_tokens(self, trace: Sequence[TraceStep]) -> dict[int, list[int]]:
        """The bytes of each token in the trace that holds part of a character, and so has no text."""
        named = {step.token_id for step in trace} | {step.plain_token_id for step in trace}
        named |= {item.token_id for step in trace for ranking in step.top for item in ranking.candidates}
        partial = [token for token in named if "\ufffd" in self._service.token_texts.name(token)]
        return {token: list(self._service.grammars.token_bytes(token) or b"") for token in partial}

    def _token_counts(self) -> TokenCounts:
        streams = [reader.choice.stream for reader in self._readers[:: self.n]]
        return TokenCounts(
            prompt=sum(stream.usage.prompt_tokens for stream in streams),
            cached=sum(stream.cached_tokens for stream in streams),
            written=sum(len(reader.completion.token_ids) for reader in self._readers if reader.completion),
            reasoning=sum(reader.reasoning_tokens for reader in self._readers),
        )
