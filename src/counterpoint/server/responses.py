"""OpenAI's Responses API, `POST /v1/responses`. Each request brings its whole conversation."""

import uuid
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from counterpoint.documents.files import PDF
from counterpoint.server.body import Count, DocumentObject, LenientModel, List, StrictModel, TopTokens
from counterpoint.server.choices import ChoiceDelta
from counterpoint.server.conversation import MAX_MESSAGES, MAX_TOOLS, ConversationBody, ConversationHandler
from counterpoint.server.errors import ApiError, refusal
from counterpoint.server.handler import Json
from counterpoint.server.logprobs import as_json
from counterpoint.server.service import ServedPrompt
from counterpoint.server.thinking import Effort
from counterpoint.server.translate import finite
from counterpoint.server.uploads import Uploads

STORED_FIELDS = ("previous_response_id", "conversation", "prompt", "background")
STATELESS = "needs something stored, and this server stores nothing. Send the whole conversation as input."


class Part(LenientModel):
    """One part of an item's content: text, or a file to answer from."""

    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    filename: str | None = None
    file_data: str | None = None


class Item(LenientModel):
    """One item of `input`: a message, earlier reasoning, a call, or a call's output."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | List[Part] = ""
    call_id: str | None = None
    name: str = ""
    arguments: str = "{}"
    output: str | List[Part] = ""


class Reasoning(LenientModel):
    """How much to reason. The reasoning comes back whole, so a summary of it is not made."""

    effort: Effort | None = None


class TextSettings(StrictModel):
    """The answer's format, which is a `response_format` with the schema's fields at its top."""

    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ResponsesBody(ConversationBody):
    """A request for a response."""

    n: Literal[1] = 1
    input: str | Annotated[List[Item], Field(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[List[dict[str, Any]], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextSettings = TextSettings()
    include: List[str] = Field(default_factory=list)
    top_logprobs: TopTokens | None = None
    truncation: Literal["auto", "disabled"] | None = None
    max_tool_calls: Any = None
    """It limits only built-in tools, and there are none."""
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None


class ResponsesHandler(ConversationHandler[ResponsesBody]):
    """One request for a response. A whole one is built by the same events that a stream sends."""

    body_type = ResponsesBody
    id_prefix = "resp_"

    def _translate(self, body: ResponsesBody) -> list[ServedPrompt]:
        for name in STORED_FIELDS:
            if getattr(body, name):
                raise refusal(name, STATELESS)
        if not body.input:
            raise ApiError(400, "input must be a string, or a list with a message.", param="input")
        self._uploads = Uploads(self._service.settings.limits, self._notes)
        self._files: list[DocumentObject] = []
        items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        opening = [{"role": "developer", "content": body.instructions}] if body.instructions else []
        chat = body.as_chat(
            messages=[*opening, *self._messages(items)],
            max_completion_tokens=body.max_output_tokens,
            tools=[_function_tool(tool, "tools") for tool in body.tools],
            tool_choice=_tool_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning.effort,
            response_format=_response_format(body.text.format),
            verbosity=body.text.verbosity,
            logprobs=bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
            top_logprobs=body.top_logprobs,
            truncate=body.truncation == "auto" or None,
        )
        if self._files:
            chat = chat.model_copy(
                update={"documents": [*(chat.given_documents or []), *self._files], "context": None}
            )
        echoed = {"tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens"}
        self._echo: Json = finite(body.model_dump(include=echoed | {"instructions", "metadata"}))
        self._output: list[Json] = []
        self._total, self._numbers, self._is_begun = ChoiceDelta(), count(), False
        return self._translate_chat(chat)

    def _messages(self, items: Sequence[Item]) -> list[Json]:
        """An assistant's reasoning, text and calls are separate items, and one message."""
        messages: list[Json] = []
        for index, item in enumerate(items):
            place = f"input.{index}"
            if item.type == "function_call_output":
                content = self._text(item.output, f"{place}.output")
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
                continue
            if item.type == "item_reference":
                raise refusal(f"{place}, an item_reference,", STATELESS)
            if item.type not in ("reasoning", "function_call") and (item.type != "message" or not item.role):
                raise refusal(
                    place, f"has the type {item.type!r:.40}. Send messages with a role, or function calls."
                )
            text = self._text(item.content, f"{place}.content")
            if item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": text})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            if item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
            elif text:
                field = "reasoning_content" if item.type == "reasoning" else "content"
                messages[-1][field] = "\n".join(filter(None, [messages[-1].get(field), text]))
        return messages

    def _text(self, content: str | Sequence[Part], place: str) -> str:
        """The text of some content. Its files are put aside as documents."""
        if isinstance(content, str):
            return content
        texts = []
        for index, part in enumerate(content):
            text = part.refusal if part.text is None else part.text
            if text is not None:
                texts.append(text)
            elif part.file_data and part.file_data.startswith("data:"):
                head, _, data = part.file_data.removeprefix("data:").partition(",")
                for number, page in enumerate(
                    self._uploads.read(data, head.partition(";")[0], f"{place}.{index}"), 1
                ):
                    where = {"page": number} if head.startswith(PDF) else None
                    self._files.append(
                        DocumentObject(text=page, title=part.filename, id=part.filename, metadata=where)
                    )
            else:
                reason = f"has the type {part.type!r:.40}. Send text, or a file as a data: URL in file_data."
                raise refusal(f"{place}.{index}", reason)
        return "\n".join(texts)

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json:
        """The response that a stream's last event would hold."""
        *_, last = self.events(0, deltas[0])
        return dict(last["response"])

    def events(self, index: int, delta: ChoiceDelta) -> Iterator[Json]:
        """The events of the items that this delta opens, adds to and ends."""
        if not self._is_begun:
            self._is_begun = True
            for kind in ("created", "in_progress"):
                yield self._event(kind, response=self._response("in_progress") | {"output": []})
        self._total.extend(delta)
        if delta.reasoning:
            yield from self._add_text("reasoning", delta.reasoning, [])
        is_empty = delta.finish_reason and not (self._total.text or self._total.calls)
        if delta.text or is_empty:
            yield from self._add_text("message", delta.text, list(map(as_json, delta.logprobs)))
        for call in delta.calls:
            yield from self._add_call(call)
        if delta.finish_reason:
            status = "incomplete" if delta.finish_reason == "length" else "completed"
            yield from self._close_item(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            ending = {"usage": self._usage(), "incomplete_details": details}
            yield self._event(status, response=self._response(status) | ending)

    def error_event(self, error: ApiError) -> Json:
        """An `error` event. OpenAI's client raises only if it also holds the error object."""
        return self._event("", **error.body["error"] | error.body) | {"type": "error"}

    def _add_text(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        part_type = "output_text" if kind == "message" else "reasoning_text"
        if not self._output or self._output[-1]["type"] != kind:
            yield from self._open_item(kind, {"role": "assistant"} if kind == "message" else {"summary": []})
            part: Json = {"type": part_type, "text": ""}
            part |= {"annotations": [], "logprobs": []} if kind == "message" else {}
            yield self._item_event("content_part.added", content_index=0, part=part)
            self._output[-1]["content"] = [deepcopy(part)]
        part = self._output[-1]["content"][0]
        part["text"] += text
        part.get("logprobs", []).extend(logprobs)
        yield self._item_event(f"{part_type}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _add_call(self, call: Json) -> Iterator[Json]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield from self._open_item("function_call", {"call_id": call["id"], "name": name, "arguments": ""})
        self._output[-1]["arguments"] = arguments
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)

    def _open_item(self, kind: str, fields: Json) -> Iterator[Json]:
        yield from self._close_item("completed")
        item = {"id": f"item_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields}
        self._output.append(item if kind == "function_call" else item | {"content": []})
        yield self._event(
            "output_item.added", output_index=len(self._output) - 1, item=dict(self._output[-1])
        )

    def _close_item(self, status: str) -> Iterator[Json]:
        for item in self._output[-1:]:
            item["status"] = status
            for part in item.get("content", []):
                logprobs = part.get("logprobs", [])
                yield self._item_event(
                    f"{part['type']}.done", content_index=0, text=part["text"], logprobs=logprobs
                )
                yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        return self._echo | {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self._service.catalog.names[0],
            "status": status,
            "error": None,
            "store": False,
            "output": self._output,
            "counterpoint": self._report_with_tokens(self._total),
        }

    def _usage(self) -> Json:
        counts = self._token_counts()
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.written,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.written,
        }


def _function_tool(tool: object, param: str) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise refusal(param, "can hold only tools of the type function. This server has no built-in tools.")
    return {"function": tool}


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools" or not isinstance(choice.get("tools"), list):
        return _function_tool(choice, "tool_choice")
    tools = [_function_tool(tool, "tool_choice") for tool in choice["tools"]]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _response_format(given: Json | None) -> Json | None:
    if given is None or given.get("type") != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": {name: given[name] for name in given.keys() - {"type"}}}
