"""Conversations, in the form that OpenAI's API and chat templates share."""

from collections.abc import Mapping, Sequence

from counterpoint.errors import InputError
from counterpoint.request import Message


def text_messages(messages: Sequence[Message]) -> list[Message]:
    """Return the same messages with each one's content as one string. Refuses content that is not text."""
    return [_as_text(message, number) for number, message in enumerate(messages, 1)]


def _as_text(message: Message, number: int) -> Message:
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise InputError(f"Message {number} needs a role and text content. Images and audio are not read.")
    return {**message, "content": content}
