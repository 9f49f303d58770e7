"""The messages of a conversation, in OpenAI's form, and their translation for chat templates."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from counterpoint.request import Message
from counterpoint.server.body import LenientModel, List, check_json_size
from counterpoint.server.errors import ApiError, refusal
from counterpoint.server.settings import Limits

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
    """One turn. The last two fields are declared only so that they are refused, and not ignored."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | List[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    """What other servers call the reasoning, as they do `thinking`. Either is read if it is a string."""
    thinking: Any = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    audio: Any = None
    images: Any = None


def read_messages(messages: Sequence[ChatMessage], limits: Limits) -> list[Message]:
    """The turns as chat templates expect them."""
    check_json_size(",".join(_written_arguments(messages)).encode(), limits)
    turns = [_read_message(message, f"messages.{index}") for index, message in enumerate(messages)]
    if all(message.role != "developer" for message in messages):
        return turns
    # Templates know no developer, and many take only one system message, at the start.
    instructions = [turn["content"] for turn in turns if turn["role"] in ("system", "developer")]
    others = [turn for turn in turns if turn["role"] not in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join(instructions)}, *others]


def _calls(message: ChatMessage) -> list[ToolCall]:
    older = [ToolCall(function=message.function_call)] if message.function_call else []
    return message.tool_calls or older


def _written_arguments(messages: Sequence[ChatMessage]) -> list[str]:
    """The arguments of earlier calls that are JSON inside a string."""
    functions = [call.function for message in messages for call in _calls(message)]
    return [function.arguments for function in functions if isinstance(function.arguments, str)]


def _read_message(message: ChatMessage, place: str) -> Message:
    for name in ("audio", "images"):
        if getattr(message, name):
            raise refusal(f"{place}.{name}", "is not supported. Send text.")
    turn = message.model_dump(
        exclude_none=True, exclude={"content", "refusal", "tool_calls", "function_call"}
    )
    # Some clients send an object or a list as the reasoning, which a template would fail on or print.
    turn = {name: value for name, value in turn.items() if isinstance(value, str)}
    # Llama's templates, among others, take a message with an empty list of calls for a call.
    if calls := [call.model_dump(exclude_none=True) for call in _calls(message)]:
        for call in calls:
            call["function"]["arguments"] = _as_object(call["function"]["arguments"])
        turn["tool_calls"] = calls
    role = "tool" if message.role == "function" else message.role
    return turn | {"role": role, "content": _message_text(message, place)}


def _as_object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Templates expect an object. A client sends back whatever a model wrote, even if that was cut off."""
    try:
        parsed = _JSON.validate_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValidationError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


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
