"""Each family's own way to write reasoning and tool calls, in the library and over HTTP."""

import functools
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
from cases import recite
from internals import engine_of
from serving import in_process, say

from counterpoint import LLM
from counterpoint.prompts.call_formats import CALL_FORMATS, call_format
from counterpoint.prompts.tool_turns import TurnForm
from counterpoint.server.settings import Limits
from counterpoint.server.turns import ChatMessage, read_messages

pytestmark = pytest.mark.usefixtures("say_is_known")

PROPERTIES = {"city": {"enum": ["Lyon"], "type": "string"}, "days": {"enum": [2], "type": "integer"}}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "get-time"}},
]
LYON = '{"city": "Lyon", "days": 2}'
WEATHER, TIME = ("weather", json.loads(LYON)), ("get-time", {})


@dataclass(frozen=True)
class Format:
    """What a family's models write. The chat template names the `tokens`, as the family's own does."""

    tokens: str
    calls: str
    """Both tools, called in turn."""
    thought: str = ""
    """The reasoning `So.`, with its marks."""
    answer_start: str = ""
    also_in_template: str = ""
    prompt_end: str = "<|turn|>assistant\n"
    about_a_tool: str = "tool.function.name"
    """Empty if the template has no place for tools."""


THINK = "<think>\nSo.\n</think>\n\n"
LISTED = f'[{{"name": "weather", "arguments": {LYON}, "id": "a"}}, {{"name": "get-time", "arguments": {{}}}}]'
DEEPSEEK = (
    "<think> </think> <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> "
    "<｜tool▁calls▁end｜>"
)
INVOKED = (
    '<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">Lyon</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="get-time">\n</｜DSML｜invoke>\n'
)
FORMATS = {
    "gpt-oss": Format(
        "<|start|> <|channel|> <|message|> <|constrain|> <|call|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{LYON}<|call|>"
        "<|start|>assistant to=functions.get-time<|channel|>commentary json<|message|>{}",
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        also_in_template="<|channel|>analysis<|message|>",
        prompt_end="<|start|>assistant",
        about_a_tool="'// ' + tool.function.description + tool.function.name",
    ),
    "Gemma 4": Format(
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        '<|tool_call>call:weather{city:<|"|>Lyon<|"|>,days:2}<tool_call|><|tool_call>call:get-time{}<tool_call|>',
        "<|channel>thought\nSo.\n<channel|>",
    ),
    **{
        name: Format(
            "<think> </think> ｜DSML｜",
            f"<｜DSML｜{block}>\n{INVOKED}</｜DSML｜{block}>",
            THINK,
            also_in_template=f"{block}>",
        )
        for name, block in (("DeepSeek-V3.2", "function_calls"), ("DeepSeek-V4", "tool_calls"))
    },
    "DeepSeek-V3, DeepSeek-R1": Format(
        DEEPSEEK,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        f"```json\n{LYON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>get-time\n"
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        THINK,
        also_in_template="```json",
    ),
    "DeepSeek-V3.1": Format(
        DEEPSEEK,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{LYON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>get-time<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        THINK,
        about_a_tool="",
    ),
    "GLM-4.5": Format(
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Lyon</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call>\n<tool_call>get-time</tool_call>",
        "\n<think>So.</think>\n",
    ),
    "Qwen3-Coder, Qwen3.5, Nemotron 3": Format(
        "<think> </think> <tool_call> </tool_call>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nLyon\n</parameter>\n<parameter=days>\n2\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=get-time>\n</function>\n</tool_call>",
        "So.\n</think>\n\n",
        also_in_template="<parameter=",
        prompt_end="<|turn|>assistant\n<think>\n",
    ),
    "Qwen2.5, Qwen3, Granite 4, Hermes": Format(
        "<think> </think> <tool_call> </tool_call>",
        f'<tool_call>\n{{"name": "weather", "arguments": {LYON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get-time", "arguments": {}}\n</tool_call>',
        THINK,
    ),
    "Mistral Small 3.2, Ministral 3": Format(
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID]",
        f"[TOOL_CALLS]weather[ARGS]{LYON}[TOOL_CALLS]get-time[CALL_ID]abc123def[ARGS]{{}}",
        "[THINK]So.[/THINK]",
    ),
    "Mistral 7B, Mistral Nemo": Format("[TOOL_CALLS]", f"[TOOL_CALLS] {LISTED}"),
    "Granite 3": Format("<|tool_call|>", f"<|tool_call|>{LISTED}"),
    "Llama 3.1 to 4": Format(
        "<|python_tag|>",
        f'{{"name": "weather", "parameters": {LYON}}}; {{"name": "get-time", "parameters": {{}}}}',
        also_in_template='"parameters": dictionary',
    ),
    "LFM2": Format(
        "<|tool_call_start|> <|tool_call_end|>",
        "<|tool_call_start|>[weather(city='Lyon', days=2), get-time()]<|tool_call_end|>",
    ),
    "OLMo 3": Format(
        "<function_calls> </function_calls>",
        '<function_calls>weather(city="Lyon", days=2)\nget-time()</function_calls>',
    ),
}
THINKERS = [name for name, written in FORMATS.items() if written.thought]
WITH_JSON = [name for name, known in CALL_FORMATS.items() if "ARGUMENTS" in known.layout]


@functools.cache
def model_of(name):
    written = FORMATS[name]
    listing = f"{{% for tool in tools or [] %}}{{{{ {written.about_a_tool} }}}}{{% endfor %}}"
    tokenizer = tiny.byte_tokenizer(
        f"{{# {written.tokens} {written.also_in_template} #}}{listing if written.about_a_tool else ''}"
        f"{{% for turn in messages %}}{{{{ turn.content }}}}{{% endfor %}}{{{{ {written.prompt_end!r} }}}}"
    )
    tokenizer.add_tokens(written.tokens.split(), special_tokens=True)
    model = tiny.random_model("gpt2", n_layer=1, vocab_size=len(tokenizer))
    return LLM(model, tokenizer)


@contextmanager
def asking(name):
    """Yields a function that returns the reasoning, content and calls when the model would write `wish`."""
    llm = model_of(name)

    def ask(wish, **body):
        method = wish if wish.startswith("say:") else say(llm.tokenizer, wish)
        reply = server.chat(**{"method": method, "max_tokens": 300, "logprobs": True} | body)
        (choice,) = reply["choices"]
        message, ask.notes = choice["message"], reply["counterpoint"]["notes"]
        assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == (
            message["content"] or ""
        )
        functions = [call["function"] for call in message.get("tool_calls", [])]
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        return message.get("reasoning_content"), message["content"], calls

    with in_process(llm) as server:
        yield ask


def test_every_format_is_tested_and_documented():
    assert list(FORMATS) == list(CALL_FORMATS)
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    for name, known in CALL_FORMATS.items():
        assert call_format(model_of(name).tokenizer.chat_template) is known
        assert f"| {name} |" in page


@pytest.mark.parametrize("name", THINKERS)
def test_the_library_separates_reasoning(name):
    written, llm = FORMATS[name], model_of(name)
    method = recite(llm.tokenizer, f"{written.thought}{written.answer_start}final. Stop")
    pieces = list(llm.stream("Why?", method=method, stop=[" Stop", "So"]))
    assert ("".join(piece.reasoning for piece in pieces), "".join(pieces)) == ("So.", "final.")
    assert pieces[-1].completion.notes == ()


@pytest.mark.parametrize("name", FORMATS)
def test_tools_reach_the_prompt_and_calls_are_separated(name, monkeypatch):
    written, llm = FORMATS[name], model_of(name)
    reasoning = "So." if written.thought else None
    prompts, add = [], engine_of(llm).add
    monkeypatch.setattr(engine_of(llm), "add", lambda job: (prompts.append(job.lanes[0].tokens[:]), add(job)))
    with asking(name) as ask:
        assert ask(written.thought + written.calls, tools=TOOLS) == (reasoning, None, [WEATHER, TIME])
    (prompt,) = llm.tokenizer.batch_decode(prompts)
    assert "weather" in prompt
    assert "get-time" in prompt


@pytest.mark.parametrize("name", WITH_JSON)
def test_two_earlier_calls_are_written_back_as_the_model_writes_them(name):
    # The samples also have forms that are only read: ids, a space, and gpt-oss's other header.
    expected = re.sub(r', "id": "a"|\[CALL_ID\]\w*|(?<=\[TOOL_CALLS\]) ', "", FORMATS[name].calls).replace(
        " to=functions.get-time<|channel|>commentary ",
        "<|channel|>commentary to=functions.get-time <|constrain|>",
    )
    calls = [{"function": {"name": called, "arguments": arguments}} for called, arguments in (WEATHER, TIME)]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    assert TurnForm(calls_in_text=CALL_FORMATS[name]).written(turn)["content"] == expected


def test_a_strict_call_in_a_list_need_not_be_required():
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    wish = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Lima", "days": 2}}]'
    with asking("Granite 3") as ask:
        assert ask(wish, tools=tools) == (None, None, [WEATHER])


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_an_answer_is_the_same_with_tools_and_without(name):
    written = FORMATS[name]
    reasoning = "So." if written.thought else None
    with asking(name) as ask:
        for tools in (TOOLS, None):
            for text in ("a <b> [c]", '{"name": "Ann"}'):
                assert ask(written.thought + written.answer_start + text, tools=tools) == (
                    reasoning,
                    text,
                    [],
                )
                assert ask.notes == []


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_off_or_unknown_comes_back_as_text(name):
    written = FORMATS[name]
    with asking(name) as ask:
        _, content, calls = ask(written.thought + written.calls.replace("weather", "other"), tools=TOOLS)
        assert ("other" in content, calls) == (True, [])
        assert "cannot be read" in ask.notes[0]
        _, content, calls = ask(written.thought + written.calls.partition("yon")[0], tools=TOOLS)
        assert ("weather" in content, calls) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_required_call_is_made_in_the_familys_form(name):
    written = FORMATS[name]
    named = {"type": "function", "function": {"name": "weather"}}
    # A grammar writes JSON arguments against the model's wish. Others are left to the model.
    wish = "No." if name in WITH_JSON else written.calls
    with asking(name) as ask:
        reasoning, content, calls = ask(written.thought + wish, tools=TOOLS, tool_choice=named)
    assert (reasoning, content, calls[0]) == ("So." if written.thought else None, None, WEATHER)


@pytest.mark.slow
@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_a_response_format_leaves_the_reasoning_free(name, tools):
    written = FORMATS[name]
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    with asking(name) as ask:
        wish = written.thought + written.answer_start + LYON.replace("Lyon", "Lima")
        assert ask(wish, response_format=wanted, tools=tools) == ("So.", LYON, [])


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_a_header_that_is_cut_off_is_not_an_answer(tools):
    with asking("gpt-oss") as ask:
        assert ask(FORMATS["gpt-oss"].thought + "<|channel|>fin", tools=tools) == ("So.", "", [])


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_a_client_passes_reasoning_back_under_any_of_its_names(field):
    turn = ChatMessage(role="assistant", content="a", **{field: "So."})
    (read,) = read_messages([turn], Limits())
    assert TurnForm().written(read)["thinking"] == "So."


def test_reasoning_that_is_no_text_does_not_reach_the_template():
    turn = ChatMessage(role="assistant", content="a", reasoning=[{"text": "So."}], thinking={"type": "on"})
    assert read_messages([turn], Limits()) == [{"role": "assistant", "content": "a"}]


def test_a_client_is_told_of_reasoning_that_could_not_be_switched_off():
    written = FORMATS["gpt-oss"]
    with asking("gpt-oss") as ask:
        ask(written.thought + written.answer_start + "a", chat_template_kwargs={"enable_thinking": False})
        assert "cannot switch that off" in ask.notes[0]


def test_a_control_token_that_the_model_spells_out_is_text():
    name = "Qwen2.5, Qwen3, Granite 4, Hermes"
    tokenizer, quoted = model_of(name).tokenizer, FORMATS[name].calls
    spelled = [token for letter in quoted for token in tokenizer.encode(letter, add_special_tokens=False)]
    with asking(name) as ask:
        method = f'say:tokens="{" ".join(map(str, [*spelled, tiny.EOS]))}"'
        assert ask(method, tools=TOOLS) == (None, quoted, [])


@pytest.mark.parametrize(
    "call", ["weather('Lyon')", "weather(city=open('x'))", "weather(**{})", "x = 1", "1 +"]
)
def test_python_that_is_no_plain_call_is_not_read(call):
    with pytest.raises((ValueError, KeyError)):
        CALL_FORMATS["OLMo 3"].functions(call)
