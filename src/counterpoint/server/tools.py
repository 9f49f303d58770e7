"""How this model writes a tool call, learnt from its own chat and response templates."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from counterpoint.backends.base import Backend
from counterpoint.sampling.grammar import ANY_TEXT, schema_as_lark
from counterpoint.server.errors import refusal
from counterpoint.server.schemas import Tool

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_NAME, _ARGUMENTS = "sample_function", {"sample_key": "sample_value"}
_SAMPLE = [
    {"role": "user", "content": "Call it."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"id": "call00000", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
        ],
    },
]


class ToolFormat:
    def __init__(self, backend: Backend) -> None:
        main = backend.library.main
        self._tokenizer = main.tokenizer
        self._grammars = backend.planner.grammars
        given = get_response_template(main.tokenizer, main.config)
        self._template = load_response_template(given) if given and self._grammars.available else None
        fields = self._template.fields if self._template else {}
        self.can_call = "tool_calls" in fields and "tools" in str(main.tokenizer.chat_template)
        # The engine itself parts only <think> from an answer.
        self.parses_reasoning = not backend.library.builder.can_think and any(
            name in fields for name in REASONING_FIELDS
        )

    def parser(self, prompt: Sequence[int], tools: list[Any]) -> ResponseParser:
        assert self._template is not None
        return ResponseParser(self._template, list(prompt), tools=tools, tokenizer=self._tokenizer)

    def grammar(self, tools: Sequence[Tool], *, several: bool, otherwise: str | None, param: str) -> str:
        """Lark for calls of these tools. `otherwise` is lark for an answer that may stand in their place."""
        before, between, after = self._call_parts(param)
        literal = self._grammars.literal
        if after is None and any(tool.function.strict for tool in tools):
            raise refusal("tools", "with strict need a model that writes its arguments as JSON. Drop strict.")
        rules = []
        for index, function in enumerate(tool.function for tool in tools):
            schema = (function.parameters or {"additionalProperties": False}) | {"type": "object"}
            # Arguments in a form of the model's own are left to it.
            arguments, end = ("<[*]>*", "") if after is None else (schema_as_lark(schema), literal(after))
            rules += [
                f"call_{index}: {literal(before + function.name + between)} arguments_{index} {end}",
                f"arguments_{index}: {arguments}",
            ]
        rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(tools))))
        assert self._template is not None
        repeats = several and after is not None and self._template.fields["tool_calls"].repeats
        calls = 'call ("\\n"? call)*' if repeats else "call"
        if otherwise is None:
            return "\n".join([f"start: {calls}", *rules])
        if otherwise:
            return "\n".join([f"start: {calls} | answer", f"answer: %lark {{\n{otherwise}\n}}", *rules])
        # Free text could spell out a call that escapes its schema, unless a control token opens it.
        if not literal(before).startswith("<"):
            raise refusal("tools", "with strict need tool_choice set to required on this model. Drop strict.")
        return "\n".join([f"start: {ANY_TEXT} ({calls})?", *rules])

    def _call_parts(self, param: str) -> tuple[str, str, str | None]:
        """The text before a call's name, up to its arguments, and after them if they are JSON."""
        before, name, rest = self._sample_call.partition(_NAME)
        if not name:
            raise refusal(param, "cannot be enforced, as this model's template shows no call. Use auto.")
        between, arguments, after = rest.partition(json.dumps(_ARGUMENTS))
        return (before, between, after) if arguments else (before, rest[:1], None)

    @cached_property
    def _sample_call(self) -> str:
        assert self._template is not None
        tool = {"name": _NAME, "description": "", "parameters": {"type": "object", "properties": {}}}
        try:
            text = self._tokenizer.apply_chat_template(
                _SAMPLE,
                tools=[{"type": "function", "function": tool}],
                tokenize=False,
            )
        except Exception:  # a template is a program, and can raise anything
            return ""
        turn, field = self._template.truncate_past_last_anchor(str(text)), self._template.fields["tool_calls"]
        opening = field.open_re and field.open_re.search(turn)
        if not opening:
            return ""
        closing = field.close_re and field.close_re.search(turn, opening.end())
        call: str = turn[opening.start() : closing.end() if closing else None]
        return call.strip().removesuffix(str(self._tokenizer.eos_token))
