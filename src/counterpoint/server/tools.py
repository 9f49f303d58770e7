"""Tools: what a request offers, and how this model writes a call, learnt from its own templates."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field
from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from counterpoint.models.info import ModelInfo
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.sampling.grammar import ANY_TEXT, Grammars, schema_as_lark
from counterpoint.server.body import LenientModel
from counterpoint.server.errors import refusal

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_NAME, _ARGUMENTS = "sample_function", {"sample_key": "sample_value"}
_SAMPLE: list[Any] = [
    {"role": "user", "content": "Call it."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"id": "call00000", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
        ],
    },
]


class ToolFunction(LenientModel):
    """A function that the model may call. With `strict`, its arguments are held to `parameters`."""

    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(LenientModel):
    """A tool in OpenAI's form, which chat templates take too."""

    type: Literal["function"] = "function"
    function: ToolFunction


@dataclass(frozen=True)
class ToolOffer:
    """The tools that the model is shown in one request, and the calls that it may make."""

    tools: Sequence[Tool] = ()
    must_call: bool = False
    required_name: str | None = None
    """The one tool to call, if the request names it."""
    parallel: bool = True
    """Whether an answer may hold several calls."""

    @property
    def strict(self) -> bool:
        """Whether any tool's arguments are held to its schema."""
        return any(tool.function.strict for tool in self.tools)

    def as_json(self) -> list[Any]:
        """The tools as chat templates and the response parser take them."""
        return [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in self.tools]


class ToolFormat:
    """How one model writes tool calls and reasoning, by its chat template and its response template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, info: ModelInfo, grammars: Grammars) -> None:
        self._tokenizer = tokenizer
        self._grammars = grammars
        config: Any = info  # transformers reads only its model_type
        given = get_response_template(tokenizer, config)
        self._template = load_response_template(given) if given and grammars.available else None
        fields = self._template.fields if self._template else {}
        self.can_call = "tool_calls" in fields and "tools" in str(tokenizer.chat_template)
        # The library itself separates only <think> from an answer. Other reasoning needs the parser.
        has_think_tags = PromptBuilder(tokenizer, info.name).can_think
        self.parses_reasoning = not has_think_tags and any(name in fields for name in REASONING_FIELDS)
        self.can_reason = has_think_tags or self.parses_reasoning

    def parser(self, prompt: Sequence[int], offer: ToolOffer) -> ResponseParser:
        """A parser for the tokens that follow this prompt."""
        assert self._template is not None
        return ResponseParser(self._template, list(prompt), tools=offer.as_json(), tokenizer=self._tokenizer)

    def grammar(self, offer: ToolOffer, answer_grammar: str | None) -> str:
        """A Lark grammar for the offer's calls.

        Unless a call is required, the model may write an answer instead: any text, or what the Lark grammar
        `answer_grammar` allows.
        """
        tools = [tool for tool in offer.tools if offer.required_name in (None, tool.function.name)]
        before, between, after = self._call_parts("tool_choice" if offer.must_call else "tools")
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
        several = offer.parallel and offer.required_name is None
        repeats = several and after is not None and self._template.fields["tool_calls"].repeats
        calls = 'call ("\\n"? call)*' if repeats else "call"
        if offer.must_call:
            return "\n".join([f"start: {calls}", *rules])
        if answer_grammar:
            return "\n".join([f"start: {calls} | answer", f"answer: %lark {{\n{answer_grammar}\n}}", *rules])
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
        """A call as the chat template writes it, or nothing if the template shows none."""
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
