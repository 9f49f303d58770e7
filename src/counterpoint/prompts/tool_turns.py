"""Puts earlier calls and reasoning into the form that one chat template reads.

Requests have OpenAI's form. Templates differ, and drop silently what they do not know, so a template's form
is found by giving it a sample.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from counterpoint.prompts.call_formats import SAMPLE_ARGUMENTS, SAMPLE_NAME, CallFormat
from counterpoint.prompts.reasoning_formats import REASONING_FIELDS
from counterpoint.request import Message

SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": SAMPLE_NAME, "description": "", "parameters": {"type": "object", "properties": {}}},
}
SAMPLE_CALL = {
    "id": "call00000",
    "type": "function",
    "function": {"name": SAMPLE_NAME, "arguments": SAMPLE_ARGUMENTS},
}
_THOUGHT = "sample_thought"


@dataclass(frozen=True)
class TurnForm:
    """How a template wants an assistant's turn. By default the reasoning is under each of its usual names."""

    arguments_as_text: bool = False
    """A call's arguments are JSON in a string, as for DeepSeek-V3."""
    calls_in_text: CallFormat | None = None
    """The template shows no calls, so they go into the content in this format, as for DeepSeek-R1."""
    reasoning_as_part: bool = False
    """The reasoning is a part of the content, as for Mistral."""
    text_as_reasoning: bool = False
    """Text before a call is reasoning too, and the two cannot both be given, as for gpt-oss."""

    @classmethod
    def of(cls, render: Callable[[list[Message]], str], calls: CallFormat | None) -> Self:
        """Return the form of the template that `render` applies, with `SAMPLE_TOOL` as its one tool.

        `calls` is how the model writes a call, if that is known.
        """

        def shows(form: TurnForm, wanted: str, **fields: str) -> bool:
            turn = {"role": "assistant", "content": "", "tool_calls": [SAMPLE_CALL], **fields}
            result = {"role": "tool", "tool_call_id": SAMPLE_CALL["id"], "name": SAMPLE_NAME, "content": "1"}
            try:
                prompt = render([{"role": "user", "content": "Call it."}, form.written(turn), result])
            except Exception:  # a template is a program, and can raise anything
                return False
            # A template that does not know parts may print them whole.
            return wanted in prompt and not any(quote + _THOUGHT in prompt for quote in "'\"")

        (value,) = SAMPLE_ARGUMENTS.values()
        forms = [cls(), cls(arguments_as_text=True)]
        unseen = cls(calls_in_text=calls if calls and "ARGUMENTS" in calls.layout else None)
        form = next((form for form in forms if shows(form, value)), unseen)
        for found in (form, replace(form, text_as_reasoning=True), replace(form, reasoning_as_part=True)):
            if shows(found, _THOUGHT, content="One moment.", reasoning_content=_THOUGHT):
                return found
        return form

    def written(self, turn: Message) -> Message:
        """Return the turn in this form."""
        if not has_calls_or_reasoning(turn):
            return turn
        fields: dict[str, Any] = {name: value for name, value in turn.items() if name not in REASONING_FIELDS}
        reasoning, calls = _reasoning(turn), turn.get("tool_calls")
        if calls and self.arguments_as_text:
            fields["tool_calls"] = list(map(_with_arguments_as_text, calls))
        if calls and reasoning and fields["content"] and self.text_as_reasoning:
            reasoning, fields["content"] = f"{reasoning}\n\n{fields['content']}", ""
        if calls and self.calls_in_text:
            fields["content"] += self.calls_in_text.written(map(_name_and_json, fields.pop("tool_calls")))
        if reasoning and self.reasoning_as_part:
            text = {"type": "text", "text": fields["content"]}
            fields["content"] = [{"type": "thinking", "thinking": reasoning}, text]
        elif reasoning:
            fields |= dict.fromkeys(REASONING_FIELDS, reasoning)
        return fields


def has_calls_or_reasoning(turn: Message) -> bool:
    """Return whether the turn is one on which templates differ."""
    return turn["role"] == "assistant" and bool(turn.get("tool_calls") or _reasoning(turn))


def with_tools_listed(turns: Sequence[Message], tools: Sequence[Any], calls: CallFormat) -> list[Message]:
    """Return the turns with the tools in the system message, for a template that has no place for them."""
    lines = [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools]
    call = calls.written([("NAME", "ARGUMENTS")])
    listing = "\n".join(
        ["## Tools", *lines, "", "To call a tool, write its NAME and its ARGUMENTS in JSON:", call]
    )
    if turns and turns[0]["role"] == "system":
        return [{**turns[0], "content": f"{turns[0]['content']}\n\n{listing}"}, *turns[1:]]
    return [{"role": "system", "content": listing}, *turns]


def _reasoning(turn: Message) -> str:
    given = (turn.get(name) for name in REASONING_FIELDS)
    return next((text for text in given if text and isinstance(text, str)), "")


def _name_and_json(call: Mapping[str, Any]) -> tuple[str, str]:
    arguments = call["function"].get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call["function"]["name"], text


def _with_arguments_as_text(call: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**call, "function": {**call["function"], "arguments": _name_and_json(call)[1]}}
