import json

import openai
import pytest
import tiny
from serving import TOOL_TEMPLATE, USER, running, say, tool_tokenizer

from counterpoint import LLM

pytestmark = pytest.mark.slow

TOKENIZER = tool_tokenizer()
CITY = {"type": "object", "properties": {"city": {"enum": ["Lyon", "Oslo"]}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}},
    },
    {"type": "function", "function": {"name": "time"}},
]
WEATHER = '<call>{"name": "weather", "arguments": {"city": "Lyon"}}</call>'
TIME = '<call>{"name": "time", "arguments": {}}</call>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.random_model(vocab_size=len(TOKENIZER), tie_word_embeddings=False)
    tokenizer = tool_tokenizer()
    # As Llama's templates do.
    tokenizer.chat_template = (
        "{% for turn in messages if 'tool_calls' in turn and not turn.tool_calls %}"
        "{{ raise_exception('no call') }}{% endfor %}" + TOOL_TEMPLATE
    )
    return tiny.save(tmp_path_factory.mktemp("tools"), model, tokenizer)


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with running(tmp_path_factory.mktemp("log") / "log", folder) as started:
        yield started


def ask(server, wish, **body):
    """The same request whole and streamed, when the model would like to write `wish`."""
    body = {"model": "tiny", "messages": USER, "tools": TOOLS, "max_tokens": 200, "logprobs": True} | body
    body["extra_body"] = {"method": say(TOKENIZER, wish)}
    (whole,) = server.client.chat.completions.create(**body).choices
    chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(**body, stream=True)]
    calls = [
        (call.function.name, json.loads(call.function.arguments)) for call in whole.message.tool_calls or []
    ]
    streamed = [call for chunk in chunks for call in chunk.delta.tool_calls or []]
    assert [(call.function.name, json.loads(call.function.arguments)) for call in streamed] == calls
    assert [call.index for call in streamed] == list(range(len(calls)))
    assert "".join(chunk.delta.content or "" for chunk in chunks) == (whole.message.content or "")
    for entries in (whole.logprobs.content, [entry for chunk in chunks for entry in chunk.logprobs.content]):
        assert "".join(entry.token for entry in entries) == (whole.message.content or "")
    assert chunks[-1].finish_reason == whole.finish_reason
    return whole.message.content, calls, whole.finish_reason


def test_calls_are_parsed_from_the_models_form(server):
    lyon = ("weather", {"city": "Lyon"})
    assert ask(server, f"Checking.{WEATHER}{TIME}") == ("Checking.", [lyon, ("time", {})], "tool_calls")
    assert ask(server, WEATHER + TIME, parallel_tool_calls=False) == (None, [lyon], "tool_calls")
    assert ask(server, "No need. END x", stop=" END") == ("No need.", [], "stop")


def test_logprobs_leave_out_calls_and_the_space_before_them(server):
    def content(text):
        method = say(TOKENIZER, text)
        choice = server.chat(tools=TOOLS, method=method, logprobs=True, max_tokens=200)["choices"][0]
        return choice["message"]["content"], [entry["token"] for entry in choice["logprobs"]["content"]]

    assert content(f"So.\n{TIME}") == ("So.", ["S", "o", "."])
    # "in" is one token, and its letters stand in the call too.
    assert content(f"{TIME}in") == ("in", ["in"])


def test_a_call_that_is_left_out_is_noted(server):
    wish = say(TOKENIZER, WEATHER + TIME)
    reply = server.chat(tools=TOOLS, method=wish, parallel_tool_calls=False, max_tokens=200)
    assert "call of time was left out" in reply["counterpoint"]["notes"][0]


@pytest.mark.parametrize("arguments", ["", ', "arguments": null', ', "arguments": "{}"'])
def test_arguments_are_always_an_object(server, arguments):
    assert ask(server, f'<call>{{"name": "time"{arguments}}}</call>')[1] == [("time", {})]


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_offering_tools_leaves_a_text_as_it_is(server, tools):
    wish = say(TOKENIZER, "a.<|turn|>서울 b.c")
    reply = server.chat(tools=tools, method=wish, stop=".", min_tokens=4, max_tokens=99)
    assert reply["choices"][0]["message"]["content"] == "a.서울 b"


@pytest.mark.parametrize(("stop", "content"), [("<|turn|>", "So."), (".<|turn|>", "So"), ("<call>", "So. a")])
def test_a_stop_string_can_name_a_special_token(server, stop, content):
    assert ask(server, f"So.<|turn|> a{TIME}", stop=stop) == (content, [], "stop")


def test_an_empty_list_of_calls_is_no_call(server):
    said = {"role": "assistant", "content": "North."}
    bare, empty = (server.chat(messages=[*USER, turn, *USER]) for turn in (said, said | {"tool_calls": []}))
    assert empty["choices"] == bare["choices"]


def test_allowed_tools_narrow_the_choice(server):
    def only_time(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}

    _, calls, _ = ask(server, WEATHER, tool_choice=only_time("required"))
    assert {name for name, _ in calls} == {"time"}
    assert ask(server, "No.", tool_choice=only_time("auto")) == ("No.", [], "stop")
    with pytest.raises(openai.BadRequestError, match="not among tools"):
        ask(server, "", tool_choice=only_time("auto"), tools=TOOLS[:1])


@pytest.mark.parametrize(
    "broken",
    [
        '<call>{"name": </call>',
        '<call>{"name": "other"}</call>',
        '<call>{"na',
        '<call>{"name": "time", "arguments": [1]}</call>',
        '<call>{"name": "time", "parameters": {"a": 1}}</call>',
        '<call>{"name": "time", "arguments": {"a": NaN}}</call>',
        r'<call>{"name": "time", "arguments": {"a": "\ud800"}}</call>',
    ],
)
def test_an_unreadable_call_comes_back_as_text(server, broken):
    assert ask(server, f"So {broken}") == (f"So {broken}", [], "stop")
    reply = server.chat(tools=TOOLS, method=say(TOKENIZER, broken), max_tokens=99)
    assert "cannot be read" in reply["counterpoint"]["notes"][0]


def test_a_required_call_is_made_against_the_models_wish(server):
    _, calls, reason = ask(server, "No.", tool_choice="required")
    assert (reason, calls[0][0] in ("weather", "time")) == ("tool_calls", True)
    named = {"type": "function", "function": {"name": "weather"}}
    _, ((name, arguments),), _ = ask(server, TIME, tool_choice=named)
    assert (name, arguments["city"] in ("Lyon", "Oslo")) == ("weather", True)
    with pytest.raises(openai.BadRequestError, match="not among tools"):
        ask(server, "", tool_choice=named, tools=TOOLS[1:])
    with pytest.raises(openai.BadRequestError, match="did not finish the required call"):
        ask(server, "", tool_choice=named, stop="city")


def test_strict_tools_keep_to_their_schema_and_stay_optional(server):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    _, calls, _ = ask(server, WEATHER.replace("Lyon", "Lima"), tools=strict, parallel_tool_calls=False)
    assert calls == [("weather", {"city": "Lyon"})]
    assert ask(server, "Sunny.", tools=strict) == ("Sunny.", [], "stop")


def test_a_response_format_leaves_room_for_a_call(server):
    wanted = {"type": "json_object"}
    assert ask(server, TIME, response_format=wanted)[1] == [("time", {})]
    assert ask(server, '{"a": 1}', response_format=wanted)[0] == '{"a": 1}'


def test_a_tools_result_goes_back_as_context(server, folder):
    first = server.client.chat.completions.create(
        model="tiny", messages=USER, tools=TOOLS, extra_body={"method": say(TOKENIZER, WEATHER)}
    )
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "It snows in Lyon."}
    reply = server.chat(messages=[*USER, message.model_dump(), result], tools=TOOLS)
    full = (
        f"<|turn|>system\n{json.dumps(TOOLS)}<|end|><|turn|>user\n{USER[0]['content']}<|end|>"
        f"<|turn|>assistant\n{WEATHER}<|end|><|turn|>tool\nIt snows in Lyon.<|end|><|turn|>assistant\n"
    )
    wanted = LLM(folder).generate(
        prompt=full,
        contrast_prompt=full.replace(result["content"], ""),
        method="auto:facts=true",
        max_tokens=12,
    )
    assert reply["choices"][0]["token_ids"] == wanted.token_ids
    assert (reply["counterpoint"]["method"], reply["counterpoint"]["context"]) == ("auto", "tools")
