"""What OpenAI's two routes have in common: the steps of one request, and the envelope of its response."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Generic, TypeVar

from counterpoint.completion import Piece
from counterpoint.server.body import RequestBody
from counterpoint.server.choices import ChoiceDelta, ChoiceReader
from counterpoint.server.logprobs import ContentToken
from counterpoint.server.service import ServedChoice, ServedPrompt, Service

Json = dict[str, Any]
B = TypeVar("B", bound=RequestBody)


class Handler(ABC, Generic[B]):
    """One request in one protocol. The route calls `read`, then `begin`, then `chunk` or `whole`.

    It keeps no part of the body, so a large one is freed once its prompts are tokenised.
    """

    body_type: type[B]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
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

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json:
        """The response to a request that is not streamed, from each choice's deltas joined."""
        choices = [self._choice(index, delta) for index, delta in enumerate(deltas)]
        if len(deltas) > 1:
            for index, delta in enumerate(deltas):
                choices[index]["counterpoint"] = self._report(index, delta)
        response = self._envelope(self.whole_object, choices, self._report(0, deltas[0]))
        return response | {"usage": self._usage()}

    def chunk(self, index: int, delta: ChoiceDelta) -> Json:
        """One event of a streamed response."""
        chunk = self._envelope(self.chunk_object, [self._choice(index, delta)], self._report(index, delta))
        return chunk | {"usage": None} if self._streams_usage else chunk

    def last_chunks(self) -> list[Json]:
        """The events that follow the last choice's end: the usage, if the request asked for it."""
        if not self._streams_usage:
            return []
        chunk = self._envelope(self.chunk_object, [], self._report(0, ChoiceDelta()))
        return [chunk | {"usage": self._usage()}]

    @abstractmethod
    def _translate(self, body: B) -> list[ServedPrompt]: ...

    @abstractmethod
    def _reader(self, index: int, choice: ServedChoice) -> ChoiceReader: ...

    @abstractmethod
    def _content(self, index: int, delta: ChoiceDelta) -> Json:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def _logprobs(self, index: int, tokens: Sequence[ContentToken]) -> Json: ...

    def _envelope(self, kind: str, choices: list[Json], report: Json) -> Json:
        head = {"id": self.id, "created": self._created, "model": self._service.catalog.names[0]}
        return head | {"object": kind, "choices": choices, "counterpoint": report}

    def _choice(self, index: int, delta: ChoiceDelta) -> Json:
        choice = {"index": index, **self._content(index, delta), "finish_reason": delta.finish_reason}
        asked_for_logprobs = self._readers[index].choice.options.logprobs is not None
        choice["logprobs"] = self._logprobs(index, delta.logprobs) if asked_for_logprobs else None
        if self._returns_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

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
        if choice.options.trace:
            report["trace"] = [asdict(step) for step in delta.trace]
        return report

    def _usage(self) -> Json:
        prompt = sum(reader.choice.stream.usage.prompt_tokens for reader in self._readers[:: self.n])
        written = sum(len(reader.completion.token_ids) for reader in self._readers if reader.completion)
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
