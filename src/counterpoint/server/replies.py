"""OpenAI's response objects, whole and in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from counterpoint.completion import Logprob
from counterpoint.server.answers import Answer, Delta
from counterpoint.server.schemas import Body

Json = dict[str, Any]
# OpenAI's stand-in for minus infinity, which JSON cannot hold.
LOWEST = -9999.0


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        body: Body,
        model: str,
        answers: Sequence[Answer],
        notes: Sequence[str],
        token_bytes: Callable[[int], bytes | None],
    ) -> None:
        self.answers = answers
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._body = body
        self._notes = notes
        self._token_bytes = token_bytes
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._counts_usage = bool(body.stream_options and body.stream_options.include_usage)

    @abstractmethod
    def _content(self, index: int, delta: Delta, *, whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, answer: Answer, delta: Delta) -> Json: ...

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(index, delta, whole=True) for index, delta in enumerate(deltas)]
        report = self._report(self.answers[0], deltas[0])
        if len(deltas) > 1:
            for choice, answer, delta in zip(choices, self.answers, deltas, strict=True):
                choice["counterpoint"] = self._report(answer, delta)
        return self._object(self.whole_object, choices, report) | {"usage": self._usage()}

    def chunk(self, index: int, delta: Delta) -> Json:
        choices = [self._choice(index, delta, whole=False)]
        self._begun.add(index)
        chunk = self._object(self.chunk_object, choices, self._report(self.answers[index], delta))
        return chunk | ({"usage": None} if self._counts_usage else {})

    def last_chunks(self) -> list[Json]:
        chunk = self._object(self.chunk_object, [], self._report(self.answers[0], Delta()))
        return [chunk | {"usage": self._usage()}] if self._counts_usage else []

    def _object(self, kind: str, choices: list[Json], report: Json) -> Json:
        return {**self._head, "object": kind, "choices": choices, "counterpoint": report}

    def _choice(self, index: int, delta: Delta, *, whole: bool) -> Json:
        answer = self.answers[index]
        return {
            "index": index,
            **self._content(index, delta, whole=whole),
            "logprobs": None if answer.item.request.logprobs is None else self._logprobs(answer, delta),
            "finish_reason": delta.finish_reason,
            **({"token_ids": delta.token_ids} if self._body.return_token_ids else {}),
        }

    def _report(self, answer: Answer, delta: Delta) -> Json:
        report: Json = {
            "method": answer.method,
            "context": answer.item.context_source,
            "notes": [*answer.item.notes, *self._notes, *delta.notes],
        }
        if answer.usage.truncated_tokens:
            report["truncated_tokens"] = answer.usage.truncated_tokens
        if answer.completion and answer.completion.gate_rate is not None:
            report["gate_rate"] = answer.completion.gate_rate
        if delta.finish_reason and answer.citations is not None:
            report["citations"] = [asdict(citation) for citation in answer.citations]
        if self._body.trace:
            report["trace"] = [asdict(step) for step in delta.trace]
        return report

    def _usage(self) -> Json:
        prompt = sum(answer.usage.prompt_tokens for answer in self.answers[:: self._body.n])
        written = sum(own.completion.usage.completion_tokens for own in self.answers if own.completion)
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, delta: Delta, *, whole: bool) -> Json:
        message: Json = {} if index in self._begun else {"role": "assistant", "content": ""}
        if delta.text:
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if not whole:
            return {"delta": message | ({"tool_calls": delta.calls} if delta.calls else {})}
        if delta.calls:
            calls = [{name: own for name, own in call.items() if name != "index"} for call in delta.calls]
            message |= {"content": delta.text.rstrip() or None, "tool_calls": calls}
        return {"message": message | {"refusal": None}}

    def _logprobs(self, answer: Answer, delta: Delta) -> Json:
        content = [
            self._entry(own) | {"top_logprobs": list(map(self._entry, own.top))} for own in delta.logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, entry: Logprob) -> Json:
        raw = self._token_bytes(entry.token_id)
        return {
            "token": entry.text,
            "bytes": None if raw is None else list(raw),
            "logprob": max(entry.contrasted, LOWEST),
            "contrasted_logprob": max(entry.contrasted, LOWEST),
            "model_logprob": max(entry.model, LOWEST),
        }


class TextReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, delta: Delta, *, whole: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, answer: Answer, delta: Delta) -> Json:
        offsets = []
        for entry in delta.logprobs:
            offsets.append(answer.offset)
            answer.offset += len(entry.text)
        contrasted = [max(entry.contrasted, LOWEST) for entry in delta.logprobs]
        return {
            "tokens": [entry.text for entry in delta.logprobs],
            "text_offset": offsets,
            "token_logprobs": contrasted,
            "contrasted_logprobs": contrasted,
            "model_logprobs": [max(entry.model, LOWEST) for entry in delta.logprobs],
            "top_logprobs": [
                {own.text: max(own.contrasted, LOWEST) for own in (*entry.top, entry)}
                for entry in delta.logprobs
            ],
        }
