"""Requests as clients really send them."""

import base64
import json

import pytest
import tiny
from cases import CONTEXT, QUESTION
from office import write_word
from serving import USER, in_process, say, tool_tokenizer

from counterpoint import LLM
from counterpoint.documents.files import WORD
from counterpoint.server.settings import Limits
from counterpoint.server.thinking import nearest_effort

ONE_SYSTEM = (
    "{% for turn in messages[1:] if turn.role == 'system' %}{{ raise_exception('one only') }}{% endfor %}"
    + tiny.CHAT_TEMPLATE
)


@pytest.fixture(scope="module")
def model(kit, tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("habits"), kit.model, tiny.byte_tokenizer(ONE_SYSTEM))
    return LLM(folder, device="cpu")


@pytest.fixture(scope="module")
def server(model, kit):
    with in_process(
        model, adapters={"recall": kit.adapter_folder}, amateurs={"small": kit.amateur_folder}
    ) as app:
        yield app


def tokens(response):
    return response["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ""},
        {"stop": [""]},
        {"verbosity": "low"},
        {"enable_thinking": False},
        {"reasoning_effort": "low"},
    ],
    ids=str,
)
def test_a_field_that_the_model_has_no_use_for_changes_nothing(server, fields):
    response = server.chat(documents=[CONTEXT], **fields)
    assert tokens(response) == tokens(server.chat(documents=[CONTEXT]))
    assert bool(response["counterpoint"]["notes"]) == ("stop" not in fields)


@pytest.mark.parametrize(
    ("effort", "template", "arguments", "is_noted"),
    [
        ("low", "enable_thinking", {"enable_thinking": True}, True),
        ("minimal", "enable_thinking", {"enable_thinking": False}, True),
        ("none", "enable_thinking reasoning_effort", {"enable_thinking": False}, False),
        ("high", "reasoning_effort", {"reasoning_effort": "high"}, False),
        ("none", "reasoning_effort", {"reasoning_effort": "low"}, True),
        ("none", "</think>", {}, True),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(effort, template, arguments, is_noted):
    found, note = nearest_effort(effort, template, can_reason=True)
    assert (found, bool(note)) == (arguments, is_noted)


def test_system_and_developer_messages_become_one(server):
    both = [{"role": "system", "content": "A."}, {"role": "developer", "content": "B."}, *USER]
    joined = [{"role": "system", "content": "A.\n\nB."}, *USER]
    assert tokens(server.chat(messages=both)) == tokens(server.chat(messages=joined))


def test_context_is_another_name_for_documents(server):
    wanted = tokens(server.chat(documents=[CONTEXT]))
    assert tokens(server.chat(context=CONTEXT)) == tokens(server.chat(context=[{"text": CONTEXT}])) == wanted
    assert "Send one of them" in server.post(messages=USER, context="a", documents=["b"]).text


def test_a_last_assistant_message_is_continued_in_every_branch(server, model):
    messages = [*USER, {"role": "assistant", "content": "It runs"}]
    asked = {"continue_final_message": True, "add_generation_prompt": False, "method": "adacad"}
    response = server.chat(
        messages=messages, documents=[CONTEXT], template="{context} {question} ‖ {question}", **asked
    )
    main, bare = (
        f"<|turn|>user\n{text}<|end|><|turn|>assistant\nIt runs"
        for text in (f"{CONTEXT} {QUESTION}", QUESTION)
    )
    assert (
        tokens(response)
        == model.generate(prompt=main, contrast_prompt=bare, max_tokens=12, method="adacad").token_ids
    )
    assert "from the assistant" in server.post(messages=USER, continue_final_message=True).text


def test_a_template_is_served_as_it_is_evaluated(server, model):
    template = "资料：{context}\n问题：{question}"  # noqa: RUF001
    wanted = model.generate(QUESTION, context=[CONTEXT], template=template, max_tokens=12).token_ids
    assert tokens(server.chat(documents=[CONTEXT], template=template)) == wanted
    with in_process(model, template=template) as worded:
        assert tokens(worded.chat(documents=[CONTEXT])) == wanted
        assert tokens(worded.chat()) == tokens(server.chat())
    body = {"prompt": QUESTION, "documents": [CONTEXT], "template": template, "max_tokens": 12}
    completion = server.post("/v1/completions", return_token_ids=True, **body).json()
    wanted = model.generate(QUESTION, context=[CONTEXT], template=template, max_tokens=12, chat=False)
    assert tokens(completion) == wanted.token_ids


def test_a_retriever_may_find_nothing(server):
    assert server.chat(documents=[], cite=True)["counterpoint"]["citations"] == []
    response = server.post("/v1/completions", prompt="A", documents=[], cite=True, max_tokens=2)
    assert response.json()["counterpoint"]["citations"] == []


def test_a_request_that_runs_as_plain_is_told_how_to_mark_documents(server):
    (note,) = server.chat()["counterpoint"]["notes"]
    assert "<context>" in note


def test_a_documents_names_come_back_and_a_string_is_never_a_path(server, tmp_path):
    (tmp_path / "secret.txt").write_text("The mill closed in 1777.")
    document = {"text": "The mill closed in 1902.", "title": "Mills", "id": 7, "metadata": {"page": 3}}
    body = {"answer": "The mill closed in 1902.", "documents": [str(tmp_path / "secret.txt"), document]}
    response = server.post("/v1/check", **body)
    source = response.json()["sentences"][0]["sources"][0]
    assert (source["document"], source["id"], source["title"], source["metadata"]) == (
        1,
        7,
        "Mills",
        {"page": 3},
    )
    assert f"Mills\n{document['text']}"[source["start"] : source["end"]] == source["text"]
    assert "1777" not in response.text


def test_other_fields_join_the_metadata_and_nan_is_null(server):
    document = {"text": "The mill closed.", "url": "kb/1", "metadata": {"score": float("nan")}}
    body = json.dumps({"answer": "The mill closed.", "documents": [document], "retrieve": 1})
    source = server.http.post("/v1/check", content=body).json()["sentences"][0]["sources"][0]
    assert source["metadata"] == {"url": "kb/1", "score": None}


def test_the_text_that_a_file_expands_to_is_limited(model, tmp_path):
    data = base64.b64encode(write_word(tmp_path / "a.docx", "word " * 40_000).read_bytes()).decode()
    asked = [{"role": "user", "content": [{"type": "input_file", "file_data": f"data:{WORD};base64,{data}"}]}]
    with in_process(model, limits=Limits(max_body_bytes=100_000)) as small:
        assert "the files' text is" in small.post("/v1/responses", input=asked).text


def test_a_limit_or_a_replacement_is_named(server):
    assert "at most 64 items" in server.post(messages=USER, stop=list(map(str, range(65)))).text
    assert "at most 256 characters" in server.post(messages=USER, stop="x" * 257).text
    assert "max_tokens=5" in server.post(messages=USER, max_new_tokens=5).text


def test_a_method_that_names_no_weights_gets_the_only_ones(server, model, kit):
    assert server.chat(model="tiny@lgcd")["counterpoint"]["method"] == "lgcd:adapter=recall"
    assert server.chat(model="tiny@cd")["counterpoint"]["method"].startswith("cd:amateur=small")
    with in_process(model, adapters=dict.fromkeys("ab", kit.adapter_folder)) as two:
        assert "one of this server's: a, b" in two.post(model="tiny@lgcd", messages=USER).text


def test_series_start_at_zero_and_usage_counts_cached_tokens(model):
    with in_process(model) as fresh:
        assert 'counterpoint_http_errors_total{status="500"} 0.0' in fresh.http.get("/metrics").text
        first, second = (fresh.chat(documents=[CONTEXT * 4], cache_salt="mine")["usage"] for _ in range(2))
        assert first["prompt_tokens_details"] == {"cached_tokens": 0}
        assert first["completion_tokens_details"] == {"reasoning_tokens": 0}
        assert 100 < second["prompt_tokens_details"]["cached_tokens"] <= second["prompt_tokens"]
        assert fresh.chat(documents=[CONTEXT * 4])["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


def test_a_stream_says_when_only_the_review_is_left(server):
    body = {"messages": USER, "documents": [CONTEXT], "cite": True, "stream": True, "max_tokens": 3}
    lines = server.post(**body).text.split("\n\n")[:-2]
    *_, written, last = (json.loads(line.removeprefix("data: "))["counterpoint"] for line in lines)
    assert (written["reviewing"], "citations" in written, "citations" in last) == (True, False, True)


@pytest.mark.usefixtures("say_is_known")
def test_the_older_form_of_tools_and_arguments_that_are_no_json():
    tokenizer = tool_tokenizer()
    with in_process(LLM(tiny.random_model(vocab_size=len(tokenizer)), tokenizer)) as app:
        method = say(tokenizer, '<call>{"name": "time", "arguments": {}}</call>')
        (choice,) = app.chat(functions=[{"name": "time"}], method=method, max_tokens=99)["choices"]
        assert choice["message"]["function_call"] == {"name": "time", "arguments": "{}"}
        assert choice["finish_reason"] == "function_call"
        result = {"role": "function", "name": "time", "content": "Noon."}
        assert app.chat(messages=[*USER, choice["message"], result])["counterpoint"]["context"] == "tools"
        cut_off = {"role": "assistant", "tool_calls": [{"function": {"name": "time", "arguments": '{"a'}}]}
        assert tokens(app.chat(messages=[*USER, cut_off, *USER]))
