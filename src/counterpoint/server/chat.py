"""OpenAI's chat completions, `POST /v1/chat/completions`: the body, its translation and the response."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError
from transformers import PreTrainedTokenizerBase

from counterpoint.request import Message, Request
from counterpoint.sampling.grammar import format_as_lark
from counterpoint.server.body import (
    Count,
    LenientModel,
    List,
    RequestBody,
    StrictModel,
    TopTokens,
    check_json_size,
)
from counterpoint.server.choices import ChoiceDelta, ChoiceReader, ParsingReader
from counterpoint.server.errors import ApiError, check_limit, refusal
from counterpoint.server.handler import Handler, Json
from counterpoint.server.logprobs import ContentToken, SpelledToken
from counterpoint.server.service import ServedChoice, ServedPrompt
from counterpoint.server.tools import Tool, ToolOffer
from counterpoint.server.translate import check_schema_size, decoding_options, read_documents

# These steer the rendering itself. `chat_template` would run a client's own program.
RENDERING_ARGUMENTS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {
    "continue_final_message"
}
# Unlike the standard library's parser, it refuses nesting that would overflow the stack later.
_JSON: TypeAdapter[Any] = TypeAdapter(Any)


class ContentPart(LenientModel):
    """One part of a message's content. Only text is read."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class CalledFunction(LenientModel):
    """The function and the arguments of an earlier tool call."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(LenientModel):
    """A call that the model made in an earlier turn."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(LenientModel):
    """One turn. The last three fields are declared only so that they are refused, and not ignored."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    images: Any = None
    function_call: Any = None


class ToolSubset(StrictModel):
    """Which of the request's tools may be called, and whether one must be."""

    mode: Literal["auto", "required"]
    tools: List[Tool]


class AllowedTools(StrictModel):
    """The form of `tool_choice` that narrows the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class ChatBody(RequestBody):
    """A conversation, and the tools that the model may call."""

    messages: Annotated[List[ChatMessage], Field(min_length=1, max_length=10_000)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopTokens | None = None
    tools: Annotated[List[Tool], Field(max_length=1024)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: List[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None


class ChatHandler(Handler[ChatBody]):
    """One request to answer a conversation."""

    body_type = ChatBody
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _translate(self, body: ChatBody) -> list[ServedPrompt]:
        service, limits = self._service, self._service.settings.limits
        service.check_choice_count(body.n, 1)
        method = service.catalog.choose(body.model, body.method)
        options = decoding_options(body, method.method, service.settings)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs set to true.", param="top_logprobs")
        options["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
        if body.max_completion_tokens:
            length = options["max_tokens"] = body.max_completion_tokens
            check_limit("max_completion_tokens", length, limits.max_output_tokens, "--max-output-tokens")
        documents, self._notes = read_documents(body.documents or [], service.settings)
        if body.contrast_prompt is not None:
            raise refusal("contrast_prompt", "goes with a prompt. Use /v1/completions, or send documents.")
        if not service.llm.tokenizer.chat_template:
            raise refusal("messages", "need a chat template, and this model has none. Use /v1/completions.")

        self._offer = self._tool_offer(body)
        options["chat_template_kwargs"] = self._template_arguments(body)
        if self._offer.tools:
            tools = options["chat_template_kwargs"]["tools"] = self._offer.as_json()
            check_schema_size("tools", tools)
            options["response_format"] = self._format_with_calls(options.get("response_format"))

        check_json_size(",".join(_written_arguments(body.messages)).encode(), limits)
        messages = [read_message(message, f"messages.{index}") for index, message in enumerate(body.messages)]
        request = Request(messages=messages, context=documents, **options)
        self._begun: set[int] = set()
        return [service.prompt(request, method, "documents" if documents else None, body.cache_salt)]

    def _tool_offer(self, body: ChatBody) -> ToolOffer:
        """The tools that the model is shown, after `tool_choice` and what the model can do."""
        tools, choice = body.tools or [], body.tool_choice
        names = {tool.function.name for tool in tools}
        if isinstance(choice, AllowedTools):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            if not allowed <= names:
                raise ApiError(400, "tool_choice allows a tool that is not among tools.", param="tool_choice")
            tools = [tool for tool in tools if tool.function.name in allowed]
            choice = choice.allowed_tools.mode
        can_call, must_call = self._service.tool_format.can_call, choice not in ("none", "auto")
        required_name = choice.function.name if isinstance(choice, Tool) else None
        if must_call and not can_call:
            raise refusal(
                "tool_choice", "requires a call, and this model cannot call tools. Use another model."
            )
        if must_call and not (required_name in names if required_name else tools):
            raise ApiError(400, "tool_choice requires a tool that is not among tools.", param="tool_choice")
        if choice == "none" or not tools:
            return ToolOffer()
        if not can_call:
            self._notes.append("This model cannot call tools, so the tools were left out.")
            return ToolOffer()
        return ToolOffer(tools, must_call, required_name, body.parallel_tool_calls)

    def _format_with_calls(self, answer_format: Json | None) -> Json | None:
        """A grammar for the calls, where a call is required, a tool is strict or the answer has a format."""
        answer_grammar = None
        if answer_format and answer_format["type"] != "text" and not self._offer.must_call:
            answer_grammar = format_as_lark(answer_format)
        if not (self._offer.must_call or self._offer.strict or answer_grammar):
            return answer_format
        return {"type": "lark", "grammar": self._service.tool_format.grammar(self._offer, answer_grammar)}

    def _template_arguments(self, body: ChatBody) -> dict[str, Any]:
        service, given = self._service, body.chat_template_kwargs or {}
        reserved = sorted(given.keys() & RENDERING_ARGUMENTS)
        if reserved:
            raise refusal(f"chat_template_kwargs.{reserved[0]}", "cannot be set by a request. Drop it.")
        arguments = {**service.settings.options.get("chat_template_kwargs", {}), **given}
        template, effort = str(service.llm.tokenizer.chat_template), body.reasoning_effort
        if effort is None:
            return arguments
        if "reasoning_effort" in template and effort != "none":
            return arguments | {"reasoning_effort": effort}
        if effort == "none" and ("enable_thinking" in template or not service.tool_format.can_reason):
            return arguments | {"enable_thinking": False}
        raise refusal("reasoning_effort", f"of {effort} has no meaning to this model's template. Drop it.")

    def _reader(self, index: int, choice: ServedChoice) -> ChoiceReader:
        if self._offer.tools or self._service.tool_format.parses_reasoning:
            return ParsingReader(choice, self._service, self._offer)
        return ChoiceReader(choice, self._service)

    def _content(self, index: int, delta: ChoiceDelta) -> Json:
        message: Json = {} if index in self._begun else {"role": "assistant", "content": ""}
        self._begun.add(index)
        if delta.text:
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if self.streamed:
            return {"delta": message | {"tool_calls": delta.calls} if delta.calls else message}
        if delta.calls:
            message["content"] = delta.text.rstrip() or None
            message["tool_calls"] = [_without_index(call) for call in delta.calls]
            delta.logprobs = _without_end(delta.logprobs, delta.text[len(delta.text.rstrip()) :])
        return {"message": message | {"refusal": None}}

    def _logprobs(self, index: int, tokens: Sequence[ContentToken]) -> Json:
        content = []
        for entry in tokens:
            top = [_token_logprob(token) for token in entry.alternatives]
            content.append(_token_logprob(entry.token) | {"top_logprobs": top})
        return {"content": content, "refusal": None}


def _written_arguments(messages: Sequence[ChatMessage]) -> list[str]:
    """The arguments of earlier calls that are JSON inside a string."""
    calls = [call for message in messages for call in message.tool_calls or []]
    return [call.function.arguments for call in calls if isinstance(call.function.arguments, str)]


def read_message(message: ChatMessage, place: str) -> Message:
    """The turn as chat templates expect it."""
    for name in ("audio", "images", "function_call"):
        if getattr(message, name):
            raise refusal(f"{place}.{name}", "is not supported. Send text, and calls as tool_calls.")
    turn = message.model_dump(exclude_none=True, exclude={"content", "refusal"})
    # Llama's templates, among others, take a message with an empty list of calls for a call.
    turn = {name: value for name, value in turn.items() if value != []}
    for call in turn.get("tool_calls", []):
        # OpenAI's arguments are JSON text, and chat templates expect the object.
        function = call["function"]
        if isinstance(function["arguments"], str):
            try:
                function["arguments"] = _JSON.validate_json(function["arguments"] or "{}")
            except ValidationError:
                raise ApiError(
                    400, f"{place} has a call whose arguments are not JSON.", param=place
                ) from None
    role = "system" if message.role == "developer" else message.role
    return turn | {"role": role, "content": _message_text(message, place)}


def _message_text(message: ChatMessage, place: str) -> str:
    content = message.refusal if message.content is None else message.content
    if content is None and message.role != "assistant":
        raise ApiError(400, f"{place} needs content.", param=f"{place}.content")
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        text = part.refusal if part.text is None else part.text
        if text is None:
            reason = f"has a part of type {part.type!r:.40} with no text. Only text is read."
            raise refusal(f"{place}.content", reason)
        texts.append(text)
    return "\n".join(texts)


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


def _token_logprob(token: SpelledToken) -> Json:
    return {
        "token": token.text,
        "bytes": list(token.spelling),
        "logprob": token.logprob,
        "contrasted_logprob": token.logprob,
        "model_logprob": token.model_logprob,
    }
