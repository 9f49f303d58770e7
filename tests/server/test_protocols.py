"""The Responses API and Anthropic's Messages API, each through its makers' client."""

import base64
import json

import anthropic
import openai
import pytest
import tiny
from cases import CONTEXT, QUESTION
from office import pdf_bytes
from serving import TOOL_TEMPLATE, USER, running, say, tool_tokenizer

pytestmark = pytest.mark.slow

TOKENIZER = tool_tokenizer()
CITY = {"type": "object", "properties": {"city": {"enum": ["Lyon"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
CALL = '<call>{"name": "weather", "arguments": {"city": "Lyon"}}</call>'
MILL = "The sky is grey. The mill closed in 1902."
ANY_DEPENDENCE = {"cite_threshold": 1000}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokenizer = tool_tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE + "{% if enable_thinking is false %}{# </think> #}{% endif %}"
    model = tiny.random_model(vocab_size=len(tokenizer), tie_word_embeddings=False)
    folder = tiny.save(tmp_path_factory.mktemp("protocols"), model, tokenizer)
    with running(tmp_path_factory.mktemp("log") / "log", folder, key="sesame") as started:
        yield started


@pytest.fixture(scope="module")
def claude(server):
    options = {"max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, api_key="sesame", **options) as client:
        yield client


def wishing(text, **more):
    return {"extra_body": {"method": say(TOKENIZER, text), **more}}


def respond(server, **body):
    """A whole response, after checking that the client rebuilds the same from a stream."""
    body = {"model": "tiny", "input": QUESTION, "max_output_tokens": 100} | body
    client = server.client.with_options()
    client._strict_response_validation = True
    whole = client.responses.create(**body)
    events = list(client.responses.create(**body, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == whole.output_text
    done = [event.item for event in events if event.type == "response.output_item.done"]
    for output in (done, events[-1].response.output):
        assert [without_ids(item) for item in output] == [without_ids(item) for item in whole.output]
    assert (events[-1].type, events[-1].response.usage) == (f"response.{whole.status}", whole.usage)
    return whole


def without_ids(item):
    return item.model_dump(exclude={"id", "call_id"}, exclude_none=True)


def message(claude, **body):
    """A whole message, after checking that the client rebuilds the same from a stream."""

    def digest(found):
        texts = [block for block in found.content if block.type == "text"]
        others = [without_ids(block) for block in found.content if block.type != "text"]
        citations = [citation.model_dump() for block in texts for citation in block.citations or []]
        return "".join(block.text for block in texts), citations, others, found.stop_reason, found.usage

    body = {"model": "tiny", "messages": USER, "max_tokens": 100} | body
    whole = claude.messages.create(**body)
    with claude.messages.stream(**body) as stream:
        assert digest(stream.get_final_message()) == digest(whole)
    return whole


def prompt_tokens(server, messages, **body):
    return server.chat(messages=messages, **body)["usage"]["prompt_tokens"]


def test_the_three_protocols_give_one_answer(server, claude):
    turns = [{"role": "system", "content": "Be brief."}, *USER]
    chat = server.chat(messages=turns, documents=[CONTEXT], max_tokens=20)
    wanted = chat["choices"][0]["message"]["content"]
    assert wanted != server.chat(messages=turns, max_tokens=20)["choices"][0]["message"]["content"]

    before = server.metric("requests_total", context="documents", outcome="finished")
    response = respond(
        server, instructions="Be brief.", max_output_tokens=20, extra_body={"documents": [CONTEXT]}
    )
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": CONTEXT}}
    asked = [{"role": "user", "content": [document, {"type": "text", "text": QUESTION}]}]
    reply = message(claude, system="Be brief.", messages=asked, max_tokens=20)
    assert response.output_text == reply.content[0].text == wanted
    assert response.counterpoint == reply.counterpoint == chat["counterpoint"]
    assert response.usage.input_tokens == reply.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 20)
    assert server.metric("requests_total", context="documents", outcome="finished") == before + 4


def test_the_clients_stream_helper_reads_a_response(server):
    with server.client.responses.stream(model="tiny", input=QUESTION, **wishing("North.")) as stream:
        assert stream.get_final_response().output_text == "North."


def test_reasoning_comes_apart_from_the_answer(server, claude):
    wish = wishing("<think>So.</think>North.")
    counted = len(TOKENIZER.encode("<think>So.</think>", add_special_tokens=False))
    response = respond(server, reasoning={"effort": "low"}, **wish)
    assert (response.output[0].content[0].text, response.output_text) == ("So.", "North.")
    assert response.usage.output_tokens_details.reasoning_tokens == counted
    reply = message(claude, thinking={"type": "enabled", "budget_tokens": 1024}, **wish)
    assert (reply.content[0].thinking, reply.content[1].text) == ("So.", "North.")
    assert reply.usage.output_tokens_details.thinking_tokens == counted
    assert "budget_tokens is not enforced" in reply.counterpoint["notes"][-1]


def test_a_tool_is_called_and_its_result_is_context(server, claude):
    call = {"function": {"name": "weather", "arguments": {"city": "Lyon"}}}
    history = [*USER, {"role": "assistant", "content": "Wait.", "tool_calls": [call]}]
    wanted = server.chat(messages=[*history, {"role": "tool", "content": "Rain."}])
    wanted = wanted["choices"][0]["message"]["content"]

    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    first = respond(server, tools=tools, **wishing(f"Wait.{CALL}"))
    assert (first.output[1].name, json.loads(first.output[1].arguments)) == ("weather", {"city": "Lyon"})
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Rain."}
    second = respond(server, input=[*USER, *first.output, result], max_output_tokens=12)
    assert (second.output_text, second.counterpoint["context"]) == (wanted, "tools")
    forced = respond(server, tools=tools, tool_choice={"type": "function", "name": "weather"})
    assert forced.output[-1].name == "weather"

    tools = [{"name": "weather", "input_schema": CITY}]
    first = message(claude, tools=tools, **wishing(f"Wait.{CALL}"))
    assert (first.stop_reason, first.content[1].input) == ("tool_use", {"city": "Lyon"})
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "Rain."}
    turns = [*USER, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert message(claude, messages=turns, max_tokens=12).content[0].text == wanted
    assert message(claude, tools=tools, tool_choice={"type": "any"}).content[-1].input == {"city": "Lyon"}


def test_an_answer_is_held_to_a_schema(server, claude):
    text = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    assert json.loads(respond(server, text=text).output_text) == {"city": "Lyon"}
    reply = message(claude, output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert json.loads(reply.content[0].text) == {"city": "Lyon"}


def test_a_stop_sequence_is_named_and_a_last_assistant_turn_goes_on(server, claude):
    reply = message(claude, stop_sequences=["!", " END"], **wishing("North. END x"))
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "North.",
        "stop_sequence",
        " END",
    )
    assert message(claude, stop_sequences=["!"], **wishing("North.")).stop_reason == "end_turn"
    begun = message(claude, messages=[*USER, {"role": "assistant", "content": "N"}])
    assert begun.usage.input_tokens == prompt_tokens(server, USER) + 1


def blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


PDF = base64.b64encode(pdf_bytes("The sky is grey.", "The mill closed in 1902.")).decode()
SENTENCES = blocks("The sky is grey.", "The mill closed in 1902.")


@pytest.mark.parametrize(
    ("block", "place"),
    [
        (
            {"type": "document", "context": "Old.", "source": {"type": "text", "data": MILL}},
            {"type": "char_location", "document_index": 1, "start_char_index": 17, "end_char_index": 41},
        ),
        (
            {"type": "document", "source": {"type": "content", "content": SENTENCES}},
            {"type": "content_block_location", "start_block_index": 1, "end_block_index": 2},
        ),
        (
            {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}},
            {
                "type": "page_location",
                "document_title": "Report",
                "start_page_number": 2,
                "end_page_number": 3,
            },
        ),
        (
            {"type": "search_result", "source": "kb/7", "content": SENTENCES},
            {"search_result_index": 0, "source": "kb/7", "title": "Report", "start_block_index": 1},
        ),
    ],
    ids=["text", "content", "pdf", "search"],
)
def test_citations_come_back_in_anthropics_form(claude, block, place):
    other = {"type": "document", "source": {"type": "text", "data": "Cats purr."}}
    cited = block | {"title": "Report", "citations": {"enabled": True}}
    asked = [{"role": "user", "content": [other, cited, *blocks("When?")]}]
    reply = message(claude, messages=asked, **wishing("Hello! The mill closed in 1902.", **ANY_DEPENDENCE))
    assert [part.text for part in reply.content] == ["Hello! ", "The mill closed in 1902."]
    citation = reply.content[1].citations[0].model_dump()
    assert (place | {"cited_text": "The mill closed in 1902."}).items() <= citation.items()


def test_a_file_in_a_response_request_is_cited_by_name_and_page(server):
    file = {"type": "input_file", "filename": "mill.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}
    asked = [{"role": "user", "content": [file, {"type": "input_text", "text": "When?"}]}]
    response = respond(server, input=asked, **wishing("The mill closed in 1902.", cite=True))
    source = response.counterpoint["citations"][0]["evidence"][0]
    assert (source["id"], source["metadata"]) == ("mill.pdf", {"page": 2})


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id needs something stored"),
        ({"conversation": "conv_1"}, "conversation needs something stored"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"tools": [{"type": "web_search"}]}, "no built-in tools"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": []}, "input must be"),
        ({"max_output_tokens": 10**9}, "--max-output-tokens"),
    ],
)
def test_a_response_request_is_refused_by_name(server, body, named):
    with pytest.raises(openai.BadRequestError, match=named):
        server.client.responses.create(**{"model": "tiny", "input": QUESTION} | body)


@pytest.mark.parametrize(
    ("block", "named"),
    [
        ({"type": "image", "source": {"type": "base64", "data": ""}}, "has the type 'image'"),
        ({"type": "document", "source": {"type": "url", "url": "http://127.0.0.1:1/a"}}, "No URL"),
        ({"type": "document", "source": {"type": "file", "file_id": "f"}}, "stored file"),
        ({"type": "document", "source": {"type": "base64", "data": "???"}}, "must be base64"),
        ({"type": "document", "source": {"type": "base64", "data": "aGk="}}, "cannot be read"),
    ],
)
def test_a_block_is_refused_by_name(claude, block, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as refused:
        claude.messages.create(model="tiny", max_tokens=5, messages=[{"role": "user", "content": [block]}])
    assert refused.value.body["error"]["type"] == "invalid_request_error"


def test_errors_have_each_protocols_form(server, claude):
    asked = {"model": "tiny", "messages": USER, "max_tokens": 5}
    with pytest.raises(anthropic.AuthenticationError) as refused:
        claude.with_options(api_key="wrong").messages.create(**asked)
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(**asked | {"model": "other"})
    with pytest.raises(anthropic.BadRequestError, match="container"):
        claude.messages.create(**asked, container="c")
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        server.client.responses.retrieve("resp_1")

    failing = {"stream": True, "extra_body": {"method": "fail"}}
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(claude.messages.create(**asked, **failing))
    with pytest.raises(openai.APIError, match="RuntimeError"):
        list(server.client.responses.create(model="tiny", input=QUESTION, **failing))
