"""Tools: what a request offers, and how this model writes a call, learnt from its own templates."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from counterpoint.errors import first_line, warn
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.prompts.call_formats import (
    SAMPLE_ARGUMENTS,
    SAMPLE_NAME,
    TAGGED_JSON,
    Function,
    call_format,
    parsed_functions,
    response_template,
)
from counterpoint.prompts.reasoning_formats import REASONING_FIELDS, THINK_TAGS
from counterpoint.prompts.tool_turns import SAMPLE_CALL, SAMPLE_TOOL
from counterpoint.sampling.grammar import ANY_TEXT, Grammars, schema_as_lark
from counterpoint.server.body import LenientModel
from counterpoint.server.errors import refusal
from counterpoint.server.token_parser import ControlTokens, TokenParser

_SAMPLE: list[Any] = [
    {"role": "user", "content": "Call it."},
    {"role": "assistant", "content": "", "tool_calls": [SAMPLE_CALL]},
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
    """How one model writes tool calls: by its tokenizer's response template, or else by its chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, texts: TokenTexts, grammars: Grammars) -> None:
        self._tokenizer, self._texts, self._grammars = tokenizer, texts, grammars
        chat_template = str(tokenizer.chat_template)
        added = tokenizer.get_added_vocab().items()
        markup = {index: text for text, index in added if text.strip() and text in chat_template}

        self._template = _own_response_template(tokenizer)
        has_own_calls = self._template is not None and "tool_calls" in self._template.fields
        known = call_format(chat_template)
        self._calls = None if has_own_calls else known
        if self._calls:
            # Many fine-tunes of Qwen2.5 reason in these tags, and keep a template that does not show them.
            reasoning = texts.reasoning or (THINK_TAGS if self._calls is TAGGED_JSON else None)
            self._template = load_response_template(response_template(self._calls, reasoning))
        self._controls = ControlTokens(markup | texts.special)

        fields = self._template.fields if self._template else {}
        shows_tools = "tools" in chat_template or bool(known and known.needs_listing(chat_template))
        self.can_call = "tool_calls" in fields and shows_tools
        self.parses_reasoning = not texts.reasoning and any(name in fields for name in REASONING_FIELDS)
        """Whether only the response parser can tell this model's reasoning from its answer."""
        self.can_reason = bool(texts.reasoning) or (self.parses_reasoning and not self._calls)

    def shown(self, offer: ToolOffer) -> list[Any]:
        """The offer's tools as this model's chat template takes them."""
        tools = offer.as_json()
        if self._calls and self._calls.needs_description:
            for tool in tools:
                tool["function"].setdefault("description", "")
        return tools

    def parser(self, prompt: Sequence[int], offer: ToolOffer) -> TokenParser:
        """A parser for the tokens that follow this prompt."""
        assert self._template is not None
        prefix, reasoning = self._texts.decode(prompt), self._texts.reasoning
        if self._calls:
            prefix = reasoning.start if reasoning and reasoning.phase_after(prefix) == "thinking" else ""
        parser = ResponseParser(self._template, prefix, tools=offer.as_json())
        return TokenParser(parser, self._texts, self._controls)

    def is_cut_off(self, call: str) -> bool:
        """Whether a call in tags lacks its end. Unlike JSON it would parse, and lose arguments."""
        assert self._template is not None
        field = self._template.fields["tool_calls"]
        return field.content == "xml-inline" and bool(field.close_re) and not field.close_re.search(call)

    def functions(self, value: Any) -> list[Function]:
        """The calls in what the parser gave for a `tool_calls` field."""
        return self._calls.functions(value) if self._calls else parsed_functions(value)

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
        if self._calls and any(self._calls.around):
            calls = f" {calls} ".join(map(literal, self._calls.around))
        if offer.must_call:
            return "\n".join([f"start: {calls}", *rules])
        lead = self._grammars.answer_start
        if answer_grammar:
            return "\n".join(
                [f"start: {calls} | {lead} answer", f"answer: %lark {{\n{answer_grammar}\n}}", *rules]
            )
        # Free text could spell out a call that escapes its schema, unless a control token opens it.
        opening = self._calls.around[0] if self._calls else ""
        if not literal(opening + before).startswith("<"):
            raise refusal("tools", "with strict need tool_choice set to required on this model. Drop strict.")
        start = f"{calls} | {lead} {ANY_TEXT}" if lead else f"{ANY_TEXT} ({calls})?"
        return "\n".join([f"start: {start}", *rules])

    def _call_parts(self, param: str) -> tuple[str, str, str | None]:
        """The text before a call's name, up to its arguments, and after them if they are JSON."""
        before, name, rest = self._sample_call.partition(SAMPLE_NAME)
        if not name:
            raise refusal(param, "cannot be enforced, as this model's template shows no call. Use auto.")
        between, arguments, after = rest.partition(json.dumps(SAMPLE_ARGUMENTS))
        return (before, between, after) if arguments else (before, rest[:1], None)

    @cached_property
    def _sample_call(self) -> str:
        """A call as the chat template writes it, or nothing if the template shows none."""
        if self._calls:
            return self._calls.sample
        assert self._template is not None
        try:
            tools: list[Any] = [SAMPLE_TOOL]
            text = self._tokenizer.apply_chat_template(_SAMPLE, tools=tools, tokenize=False)
        except Exception:  # a template is a program, and can raise anything
            return ""
        turn, field = self._template.truncate_past_last_anchor(str(text)), self._template.fields["tool_calls"]
        opening = field.open_re and field.open_re.search(turn)
        if not opening:
            return ""
        closing = field.close_re and field.close_re.search(turn, opening.end())
        call: str = turn[opening.start() : closing.end() if closing else None]
        return call.strip().removesuffix(str(self._tokenizer.eos_token))


def _own_response_template(tokenizer: PreTrainedTokenizerBase) -> ResponseTemplate | None:
    given = getattr(tokenizer, "response_template", None)
    try:
        return load_response_template(given) if given else None
    except ValueError as error:
        warn(
            f"The tokenizer's response template is not used: {first_line(error)} "
            "A newer release of transformers may be able to read it."
        )
        return None
