"""How each family of models writes a tool call, for transformers' response parser.

A format is recognised by the chat template, so it also covers fine-tunes and models with no config.json.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from counterpoint.prompts.reasoning_formats import ChannelFormat, ReasoningFormat

SAMPLE_NAME, SAMPLE_ARGUMENTS = "sample_function", {"sample_key": "sample_value"}

Function = dict[str, Any]
"""A call: its `name`, and its `arguments` if it has any."""


def parsed_functions(value: Any) -> list[Function]:
    """The calls in a value that the parser has put into OpenAI's form."""
    return [call["function"] for call in (value if isinstance(value, list) else [value])]


def _json_functions(text: str) -> list[Function]:
    """The calls in JSON objects that follow one another, or stand in a list."""
    decoder, functions = json.JSONDecoder(), []
    while text := text.lstrip("; \n"):
        value, end = decoder.raw_decode(text)
        text = text[end:]
        for call in value if isinstance(value, list) else [value]:
            function = {key: call[key] for key in call if key not in ("id", "type")}
            if "parameters" in function:
                function["arguments"] = function.pop("parameters")
            functions.append(function)
    return functions


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def _python_functions(text: str) -> list[Function]:
    """The calls in Python's syntax, in a list or one to a line. They are parsed, and never run."""
    try:
        statements: list[Any] = ast.parse(text.strip()).body
        nodes = [node for line in statements for node in getattr(line.value, "elts", [line.value])]
        return [_python_function(node) for node in nodes]
    except (SyntaxError, AttributeError, MemoryError) as error:
        raise ValueError("not a list of calls") from error


def _python_function(node: Any) -> Function:
    call: Any = node.right if isinstance(node, ast.BinOp) else node  # `get-time()` reads as a subtraction
    if call.args or any(keyword.arg is None for keyword in call.keywords):
        raise ValueError("an argument has no name")
    name = ast.unparse(node).partition("(")[0].replace(" ", "")
    values = {keyword.arg: _JsonConstants().visit(keyword.value) for keyword in call.keywords}
    return {"name": name, "arguments": {key: ast.literal_eval(value) for key, value in values.items()}}


@dataclass(frozen=True)
class CallFormat:
    """One way to write tool calls."""

    sign: str
    """Text that only the chat templates of this format hold."""
    field: Mapping[str, Any]
    """The `tool_calls` field of a response template. With `repeats`, one call may follow another."""
    layout: str
    """A call, from which a grammar is made. It ends after NAME if the ARGUMENTS are not JSON."""
    functions: Callable[[Any], list[Function]] = parsed_functions
    """Reads the value that the parser gives for the field."""
    needs_description: bool = False
    """Whether the chat template fails on a tool that has no description."""
    second_sign: str = ""
    """More text that the template holds, where two formats share a sign."""
    around: tuple[str, str] = ("", "")
    """What stands before an answer's first call, and after its last."""
    between: str = ""
    """What stands between two calls."""
    may_need_listing: bool = False
    """Whether the family's own templates have no place for the tools, so that they must be listed."""

    def written(self, calls: Iterable[tuple[str, str]]) -> str:
        """Calls as the model writes them, from each one's name and JSON. The layout must have ARGUMENTS."""
        before, _, after = self.layout.partition("ARGUMENTS")
        texts = (before.replace("NAME", name) + arguments + after for name, arguments in calls)
        return self.between.join(texts).join(self.around)

    def needs_listing(self, chat_template: str) -> bool:
        """Whether the tools must be written into the system message for this template."""
        return self.may_need_listing and "tools" not in chat_template

    @property
    def sample(self) -> str:
        """The layout, filled in with the sample name and arguments."""
        return self.layout.replace("NAME", SAMPLE_NAME).replace("ARGUMENTS", json.dumps(SAMPLE_ARGUMENTS))


_NAME = r"(?P<name>[\w.:-]+)"
_NAMED = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
_HEADER_START = r"(?:<\|start\|>assistant)?"
_HEADER_END = r"[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>"
_LLAMA_CALL = r'(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")'
_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_BEGIN, _SEPARATOR, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DSML = "｜DSML｜"


def _listed(token: str) -> CallFormat:
    """A format in which one JSON list of all the calls follows that token."""
    layout = '{"name": "NAME", "arguments": ARGUMENTS}'
    return CallFormat(
        token, {"open": token}, layout, _json_functions, around=(f"{token}[", "]"), between=", "
    )


def _deepseek(layout: str, second_sign: str = "", between: str = "") -> CallFormat:
    """A format of DeepSeek-V3's marks. `layout` is what stands between those of one call."""
    opening, closing = (re.escape(part) for part in layout.split("ARGUMENTS"))
    field = {
        "open_pattern": rf"\s*(?:{_CALLS_BEGIN}\s*)?{_CALL_BEGIN}{opening.replace('NAME', _NAME)}",
        "close_pattern": rf"{closing}\s*{_CALL_END}(?:\s*{_CALLS_END})?",
        "repeats": True,
        "content": "json",
        **_NAMED,
    }
    return CallFormat(
        _CALL_BEGIN,
        field,
        _CALL_BEGIN + layout + _CALL_END,
        second_sign=second_sign,
        around=(_CALLS_BEGIN, _CALLS_END),
        between=between,
        may_need_listing=True,
    )


def _dsml(block: str) -> CallFormat:
    """DeepSeek's later format, in which the calls stand in a block of that name."""
    argument = rf'<{_DSML}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_DSML}parameter>'
    field = {
        "open_pattern": rf'\s*(?:<{_DSML}{block}>\s*)?<{_DSML}invoke name="{_NAME}">',
        # The block's end has several tokens. If it were optional, the parser would not wait for them.
        "close_pattern": rf"</{_DSML}invoke>\s*(?:</{_DSML}{block}>|(?=<{_DSML}invoke))",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        **_NAMED,
    }
    return CallFormat(_DSML, field, f'<{_DSML}{block}>\n<{_DSML}invoke name="NAME"', second_sign=f"{block}>")


TAGGED_JSON = CallFormat(
    "<tool_call>",
    {
        "open_pattern": r"\s*<tool_call>",
        "close": "</tool_call>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    between="\n",
)
# The first whose sign is in the template is taken, so the more particular ones come first.
CALL_FORMATS = {
    "gpt-oss": CallFormat(
        "<|call|>",
        {
            # The tool is named before the channel or after it.
            "open_pattern": rf"{_HEADER_START}(?: ?to=functions\.{_NAME}<\|channel\|>"
            rf"|<\|channel\|>\w+ to=functions\.{_NAME}){_HEADER_END}",
            "close": ["<|call|>", "<|end|>"],
            "content": "json",
            **_NAMED,
        },
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        needs_description=True,
        between="<|call|><|start|>assistant",
    ),
    "Gemma 4": CallFormat(
        "<|tool_call>",
        {
            "open_pattern": rf"<\|tool_call>call:{_NAME}",
            "close": "<tool_call|>",
            "repeats": True,
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            **_NAMED,
        },
        "<|tool_call>call:NAME{",
    ),
    "DeepSeek-V3.2": _dsml("function_calls"),
    "DeepSeek-V4": _dsml("tool_calls"),
    "DeepSeek-V3, DeepSeek-R1": _deepseek(
        f"function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```", "```json", "\n"
    ),
    "DeepSeek-V3.1": _deepseek(f"NAME{_SEPARATOR}ARGUMENTS"),
    "GLM-4.5": CallFormat(
        "<arg_key>",
        {
            "open_pattern": rf"\s*<tool_call>\s*{_NAME}",
            "close": "</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
            },
            **_NAMED,
        },
        "<tool_call>NAME\n",
    ),
    "Qwen3-Coder, Qwen3.5, Nemotron 3": CallFormat(
        "<parameter=",
        {
            "open_pattern": rf"\s*(?:<tool_call>\s*)?<function={_NAME}>",
            "close_pattern": r"</function>(?:\s*</tool_call>)?",
            "repeats": True,
            "content": "xml-inline",
            # Only the line breaks around a value are markup. Its own indentation counts.
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
            **_NAMED,
        },
        "<tool_call>\n<function=NAME>",
    ),
    "Qwen2.5, Qwen3, Granite 4, Hermes": TAGGED_JSON,
    "Mistral Small 3.2, Ministral 3": CallFormat(
        "[ARGS]",
        {
            "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "repeats": True,
            "content": "json",
            **_NAMED,
        },
        "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    ),
    "Mistral 7B, Mistral Nemo": _listed("[TOOL_CALLS]"),
    "Granite 3": _listed("<|tool_call|>"),
    "Llama 3.1 to 4": CallFormat(
        '"parameters": dictionary',
        {
            # No token need open a call, so only an answer that starts as one is taken for one.
            "open_pattern": rf"(?:\A|<\|python_(?:tag|start|end)\|>)\s*{_LLAMA_CALL}",
            "close": "<|python_end|>",
        },
        '{"name": "NAME", "parameters": ARGUMENTS}',
        _json_functions,
        between="; ",
    ),
    "LFM2": CallFormat(
        "<|tool_call_start|>",
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>"},
        "<|tool_call_start|>[NAME(",
        _python_functions,
    ),
    "OLMo 3": CallFormat(
        "<function_calls>",
        {"open": "<function_calls>", "close": "</function_calls>"},
        "<function_calls>NAME(",
        _python_functions,
    ),
}


def call_format(chat_template: str) -> CallFormat | None:
    """Return how a model with this chat template writes calls, or `None` if that is not known."""
    # A template may escape the quotes in its own strings.
    template = chat_template.replace('\\"', '"')
    return next(
        (
            known
            for known in CALL_FORMATS.values()
            if known.sign in template and known.second_sign in template
        ),
        None,
    )


def response_template(calls: CallFormat, reasoning: ReasoningFormat | None) -> dict[str, Any]:
    """Return the response template of a model with these formats. It reads only what follows the prompt."""
    fields: dict[str, Any] = {"tool_calls": dict(calls.field), "content": {}}
    if isinstance(reasoning, ChannelFormat):
        fields["reasoning"] = {"open_pattern": _HEADER_START + re.escape(reasoning.start), "close": "<|end|>"}
        # Each part of any other header closes the content so far, and so stays out of it.
        fields["content"] = {"close_pattern": r"<\|(?:end|message)\|>|<\|(?:start|channel|constrain)\|>[^<]*"}
    elif reasoning:
        fields["reasoning"] = {
            "open_pattern": rf"\A\s*{re.escape(reasoning.start)}",
            "close_pattern": rf"\s*{re.escape(reasoning.end)}",
        }
    return {"start_anchor_pattern": r"\A", "fields": fields}
