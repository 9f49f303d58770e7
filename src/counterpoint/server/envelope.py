"""The response that OpenAI's chat and text completions share: a list of choices, whole or in chunks."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from counterpoint.server.choices import ChoiceDelta
from counterpoint.server.errors import ApiError
from counterpoint.server.handler import B, Handler, Json
from counterpoint.server.logprobs import ContentToken


class ChoicesHandler(Handler[B]):
    """A request that is answered with `choices`."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    stream_end = "data: [DONE]\n\n"

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json:
        """The response to a request that is not streamed, from each choice's deltas joined."""
        choices = [self._choice(index, delta) for index, delta in enumerate(deltas)]
        if len(deltas) > 1:
            for index, delta in enumerate(deltas):
                choices[index]["counterpoint"] = self._report(index, delta)
        response = self._envelope(self.whole_object, choices, self._report(0, deltas[0]))
        return response | {"usage": self._usage()}

    def events(self, index: int, delta: ChoiceDelta) -> Iterator[Json]:
        """One chunk for each delta."""
        chunk = self._envelope(self.chunk_object, [self._choice(index, delta)], self._report(index, delta))
        yield chunk | {"usage": None} if self._streams_usage else chunk

    def last_events(self) -> Iterator[Json]:
        """The usage, if the request asked for it."""
        if self._streams_usage:
            chunk = self._envelope(self.chunk_object, [], self._report(0, ChoiceDelta()))
            yield chunk | {"usage": self._usage()}

    def error_event(self, error: ApiError) -> Json:
        """OpenAI's error object."""
        return error.body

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

    def _usage(self) -> Json:
        counts = self._token_counts()
        return {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.written,
            "total_tokens": counts.prompt + counts.written,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
            "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
        }
