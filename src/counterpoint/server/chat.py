"""OpenAI's chat completions, `POST /v1/chat/completions`."""

from collections.abc import Sequence
from dataclasses import replace

from counterpoint.server.choices import ChoiceDelta
from counterpoint.server.conversation import ChatBody, ConversationHandler
from counterpoint.server.envelope import ChoicesHandler
from counterpoint.server.errors import refusal
from counterpoint.server.handler import Json
from counterpoint.server.logprobs import ContentToken, as_json
from counterpoint.server.service import ServedPrompt
from counterpoint.server.tools import Tool, ToolFunction


class ChatHandler(ConversationHandler[ChatBody], ChoicesHandler[ChatBody]):
    """One request for a chat completion."""

    body_type = ChatBody
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _translate(self, body: ChatBody) -> list[ServedPrompt]:
        self._begun: set[int] = set()
        self._has_functions = bool(body.functions)
        return self._translate_chat(_with_functions_as_tools(body) if body.functions else body)

    def _content(self, index: int, delta: ChoiceDelta) -> Json:
        message: Json = {} if index in self._begun else {"role": "assistant", "content": ""}
        self._begun.add(index)
        if delta.text:
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls and self._has_functions:
            message["function_call"] = delta.calls[0]["function"]
        elif delta.calls:
            message["tool_calls"] = delta.calls if self.streamed else list(map(_without_index, delta.calls))
        if self._has_functions and delta.finish_reason == "tool_calls":
            delta.finish_reason = "function_call"
        if self.streamed:
            return {"delta": message}
        if delta.calls:
            message["content"] = delta.text.rstrip() or None
            delta.logprobs = _without_end(delta.logprobs, delta.text[len(delta.text.rstrip()) :])
        return {"message": message | {"refusal": None}}

    def _logprobs(self, index: int, tokens: Sequence[ContentToken]) -> Json:
        return {"content": list(map(as_json, tokens)), "refusal": None}


def _with_functions_as_tools(body: ChatBody) -> ChatBody:
    if body.tools:
        raise refusal("functions", "is the older form of tools. Send one of them.")
    call = body.function_call
    tools = [Tool(function=function) for function in body.functions or []]
    choice = Tool(function=call) if isinstance(call, ToolFunction) else call or "auto"
    return body.model_copy(update={"tools": tools, "tool_choice": choice, "parallel_tool_calls": False})


def _without_index(call: Json) -> Json:
    return {name: value for name, value in call.items() if name != "index"}


def _without_end(tokens: Sequence[ContentToken], end: str) -> list[ContentToken]:
    """The tokens of a text from which this end was taken."""
    kept, excess = list(tokens), len(end.encode())
    while kept and excess > 0:
        last = kept.pop()
        spelling = last.token.spelling
        if len(spelling) > excess:
            kept.append(replace(last, token=replace(last.token, spelling=spelling[:-excess])))
        excess -= len(spelling)
    return kept
