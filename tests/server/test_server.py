"""OpenAI's API, through its source client, against a real process."""

import json
import math
import tracemalloc

import openai
import pytest
from cases import CONTEXT, QUESTION
from serving import USER, eventually, say

from counterpoint.options import DecodingOptions
from counterpoint.server.completions import CompletionBody
from counterpoint.server.conversation import ChatBody
from counterpoint.server.errors import ApiError
from counterpoint.server.settings import Limits

IDS = {"return_token_ids": True}


def create(server, extra=None, **body):
    body = {"model": "tiny", "messages": USER, "max_tokens": 12} | body
    return server.client.chat.completions.create(**body, extra_body=IDS | (extra or {}))


@pytest.mark.parametrize(
    ("served", "local"),
    [
        *((spec, spec) for spec in ("plain", "adacad", "cad:alpha=2", "dola", "contrastive-search")),
        ("lgcd:adapter=recall", "lgcd:adapter={adapter}"),
        ("adacad + lgcd:adapter=recall", "adacad + lgcd:adapter={adapter}"),
        ("cd:amateur=small", "cd:amateur={amateur}"),
    ],
)
def test_every_method_gives_the_librarys_tokens(server, library, kit, served, local):
    wanted = library.generate(messages=USER, context=CONTEXT, method=kit.spec(local), max_tokens=12)
    plain = library.generate(messages=USER, context=CONTEXT, method="plain", max_tokens=12)
    assert (wanted.token_ids == plain.token_ids) == (local == "plain")

    reply = create(server, {"documents": [CONTEXT], "method": served})
    (choice,) = reply.choices
    assert (choice.token_ids, choice.message.content) == (wanted.token_ids, wanted.text)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (
        wanted.usage.prompt_tokens,
        wanted.usage.total_tokens,
    )
    assert reply.counterpoint["method"].startswith(served)
    assert reply.counterpoint["context"] == "documents"

    usage = {"include_usage": True}
    by_name = {"model": f"tiny@{served}", "stream": True, "stream_options": usage}
    *chunks, last = create(server, {"documents": [CONTEXT]}, **by_name)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, wanted.finish_reason]
    assert (last.choices, last.usage) == ([], reply.usage)
    assert {chunk.counterpoint["method"] for chunk in chunks} == {reply.counterpoint["method"]}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.9, "seed": 3, "top_p": 0.8},
        {"presence_penalty": -2, "frequency_penalty": -1},
        {"logit_bias": {"70": 30}},
        {"repetition_penalty": 0.3},
        {"beams": 3},
    ],
)
def test_options_reach_the_engine(server, library, options):
    wanted, usual = (library.generate(messages=USER, max_tokens=12, **given) for given in (options, {}))
    assert server.chat(**options)["choices"][0]["token_ids"] == wanted.token_ids != usual.token_ids


def test_n_samples_differ_and_repeat_under_a_seed(server):
    sampled = {"temperature": 1.5, "seed": 1}
    three, again = (create(server, n=3, **sampled) for _ in range(2))
    tokens = [choice.token_ids for choice in three.choices]
    assert [choice.token_ids for choice in again.choices] == tokens
    assert len(set(map(tuple, tokens))) == 3
    one = create(server, **sampled)
    assert (one.choices[0].token_ids, one.usage.prompt_tokens) == (tokens[0], three.usage.prompt_tokens)
    assert three.usage.completion_tokens == sum(map(len, tokens))
    streamed = [[], [], []]
    for chunk in create(server, n=3, stream=True, **sampled):
        streamed[chunk.choices[0].index] += chunk.choices[0].token_ids
    assert streamed == tokens


@pytest.mark.parametrize(
    "asked", [{"n": 3}, {"n": 3, "top_p": 0.9}, {"top_p": 0.9}, {"top_k": 40}, {"min_p": 0.01}]
)
def test_a_request_that_asks_for_sampling_samples_with_no_temperature(server, asked):
    def tokens(**more):
        return [tuple(choice["token_ids"]) for choice in server.chat(**asked, seed=1, **more)["choices"]]

    greedy = tuple(server.chat()["choices"][0]["token_ids"])
    assert tokens() == tokens(temperature=1)
    assert len({greedy, *tokens()}) == 1 + asked.get("n", 1)
    assert set(tokens(temperature=0)) == {greedy}


def test_neutral_values_and_a_seed_stay_greedy(server):
    assert server.chat(n=1, top_p=1, top_k=0, min_p=0, seed=7)["choices"] == server.chat()["choices"]


def test_every_decoding_option_is_a_field_unless_it_names_a_folder_or_a_model():
    options = DecodingOptions.model_fields.keys()
    assert options - ChatBody.model_fields.keys() == {"probe", "verifier"}
    assert options - CompletionBody.model_fields.keys() == {"probe", "verifier", "chat_template_kwargs"}


def test_streamed_korean_stops_before_a_stop_string(server, library):
    method = say(library.tokenizer, "서울 🌧\u2028 END more")
    chunks = create(server, {"method": method}, stop=" END", stream=True, max_tokens=40)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "서울 🌧\u2028"


def test_logprobs_label_both_values_and_give_raw_bytes(server, library):
    extra = {"documents": [CONTEXT], "method": "cad"}
    content = create(server, extra, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    wanted = library.generate(messages=USER, context=CONTEXT, method="cad", max_tokens=12, logprobs=3)
    assert bytes(byte for entry in content for byte in entry.bytes).decode(errors="replace") == wanted.text
    # The last two tokens complete no character, so they are not in the text.
    in_text = wanted.logprobs[:-2]
    assert [entry.logprob for entry in content] == pytest.approx(
        [entry.contrasted for entry in in_text], abs=1e-3
    )
    assert [entry.model_logprob for entry in content] == pytest.approx(
        [entry.model for entry in in_text], abs=1e-3
    )
    assert not math.isclose(content[0].logprob, content[0].model_logprob)
    assert {len(entry.top_logprobs) for entry in content} == {3}

    korean = create(server, {"method": say(library.tokenizer, "서울")}, logprobs=True).choices[0]
    assert bytes(byte for entry in korean.logprobs.content for byte in entry.bytes).decode() == "서울"


def test_the_trace_ranks_each_branch_and_the_contrast(server, library):
    reply = server.chat(documents=[CONTEXT], method="adacad", trace=True, trace_top=2)
    trace = reply["counterpoint"]["trace"]
    assert [step["token_id"] for step in trace] == reply["choices"][0]["token_ids"]
    main, bare, contrasted = trace[0]["top"]
    assert [ranking["name"] for ranking in trace[0]["top"]] == ["main", "context-free", "contrasted"]
    assert main["candidates"][0]["token_id"] == trace[0]["plain_token_id"]
    assert [bare["candidates"][0]["token_id"]] == library.generate(messages=USER, max_tokens=1).token_ids
    assert contrasted["candidates"][0]["token_id"] == trace[0]["token_id"]


def test_text_completions(server, library):
    def complete(prompt, extra=None, **body):
        return server.client.completions.create(
            model="tiny", prompt=prompt, max_tokens=8, **body, extra_body=IDS | (extra or {})
        )

    full = f"{CONTEXT}\n\n{QUESTION}"
    bare = f"N/A\n\n{QUESTION}"
    wanted = library.generate(prompt=full, contrast_prompt=bare, max_tokens=8)
    for reply in (
        complete(full, {"contrast_prompt": bare}),
        complete(QUESTION, {"documents": [CONTEXT]}),
    ):
        assert (reply.choices[0].text, reply.counterpoint["method"]) == (wanted.text, "auto")

    texts = [library.generate(prompt=prompt, max_tokens=8).text for prompt in ("One", "Two")]
    for prompts in (["One", "Two"], [library.tokenizer.encode(prompt) for prompt in ("One", "Two")]):
        assert [choice.text for choice in complete(prompts, n=2, temperature=0).choices] == [texts[0]] * 2 + [
            texts[1]
        ] * 2
    assert (
        "".join(chunk.choices[0].text for chunk in complete("One", stream=True, echo=True))
        == "One" + texts[0]
    )
    logprobs = complete("One", {"method": say(library.tokenizer, " the end")}, logprobs=2).choices[0].logprobs
    assert (logprobs.tokens[:2], logprobs.text_offset[:2]) == ([" the", " "], [3, 7])


def test_documents_before_a_prompt_can_be_cut_and_leave_it_verbatim(server, library):
    prompt = "<|turn|>{context} {question}"
    body = {"prompt": prompt, "documents": ["x" * 3000], "truncate": True, "max_tokens": 8}
    reply = server.post("/v1/completions", **body | IDS).json()
    kept = 3000 - reply["counterpoint"]["truncated_tokens"]
    wanted = library.generate(
        prompt=f"{'x' * kept}\n\n{prompt}", contrast_prompt=f"N/A\n\n{prompt}", max_tokens=8
    )
    assert reply["choices"][0]["token_ids"] == wanted.token_ids
    assert reply["usage"]["prompt_tokens"] == wanted.usage.prompt_tokens == 2040


def test_notes_say_what_truncation_cut(server, library):
    documents = ["1234567890 " * 300, "The door code is 4711."]
    wanted = library.generate(messages=USER, context=documents, truncate=True, max_tokens=4).notes
    assert wanted
    extra = {"documents": documents, "truncate": True}
    *_, last = create(server, extra, max_tokens=4, stream=True)
    assert (
        create(server, extra, max_tokens=4).counterpoint["notes"]
        == last.counterpoint["notes"]
        == list(wanted)
    )


def test_a_note_names_the_fields_of_a_document_that_are_not_read(server):
    ferry = {"id": 7, "title": "Ferry", "text": "Daily at 6."}
    assert server.chat(documents=[ferry])["counterpoint"]["notes"] == []
    (note,) = server.chat(documents=[ferry | {"fare": "12 EUR"}])["counterpoint"]["notes"]
    assert "fare" in note


def test_with_no_max_tokens_only_a_context_that_does_not_fit_is_cut(server):
    body = {"truncate": True, "max_tokens": None, "method": "plain", "ignore_eos": True}
    fits = server.chat(documents=["x" * 1650], **body)
    assert "truncated_tokens" not in fits["counterpoint"]
    assert (fits["usage"]["total_tokens"], fits["usage"]["completion_tokens"] > 256) == (2048, True)
    assert server.chat(documents=["x" * 3000], **body)["usage"]["prompt_tokens"] == 2048 - 256


def test_with_no_max_tokens_the_window_is_the_limit(server):
    reply = server.post("/v1/completions", prompt="x" * 1700, ignore_eos=True).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (2048, "length")


@pytest.mark.parametrize(
    "documents",
    [
        [{"title": "Orl", "text": CONTEXT}],
        [{"data": {"text": CONTEXT, "title": "Orl"}}],
        ["", f"Orl\n{CONTEXT}", {"title": "Empty", "text": " "}],
    ],
)
def test_every_form_of_a_document(server, library, documents):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
    wanted = library.generate(messages=USER, context=f"Orl\n{CONTEXT}", max_tokens=12)
    assert server.chat(messages=parts, documents=documents)["choices"][0]["token_ids"] == wanted.token_ids


@pytest.mark.parametrize(
    ("role", "wrapping", "source"),
    [
        ("system", "Use this.\n<context>{}</context>", "context-tags"),
        ("user", "<docs>{}</docs>", "delimiters"),
        ("tool", "{}", "tools"),
    ],
)
def test_context_is_found_in_the_messages(server, library, role, wrapping, source):
    def turns(context):
        return [{"role": role, "content": wrapping.format(context)}, *USER]

    full, bare = (
        library.tokenizer.apply_chat_template(turns(context), tokenize=False, add_generation_prompt=True)[3:]
        for context in (CONTEXT, "")
    )
    wanted = library.generate(prompt=full, contrast_prompt=bare, method="cad", max_tokens=12)
    reply = server.chat(messages=turns(CONTEXT), model="tiny@cad")
    assert reply["choices"][0]["token_ids"] == wanted.token_ids
    assert (reply["counterpoint"]["method"], reply["counterpoint"]["context"]) == ("cad", source)


@pytest.mark.parametrize("model", ["tiny", "tiny@cad"])
def test_a_call_without_context_runs_plain_and_is_counted(server, model):
    before = server.metric("plain_without_context_total")
    reply = server.chat(model=model, documents=[" "])
    assert (reply["counterpoint"]["method"], reply["counterpoint"]["context"]) == ("plain", None)
    assert "No context" in reply["counterpoint"]["notes"][0]
    server.chat(method="plain")
    assert server.metric("plain_without_context_total") == before + 1
    assert "no context was found" in next(
        line for line in server.log.read_text().splitlines() if reply["id"] in line
    )


def test_every_listed_model_answers(server):
    ids = [model.id for model in server.client.models.list()]
    assert {"tiny", "tiny@adacad", "tiny@lgcd:adapter=recall", "tiny@cd:amateur=small"} <= set(ids)
    for name in set(ids) - {"tiny@fail"}:
        assert server.client.models.retrieve(name).id == name
        assert server.chat(model=name, documents=[CONTEXT], max_tokens=1)["usage"]["completion_tokens"] == 1
    with pytest.raises(openai.NotFoundError, match="served-model-name") as raised:
        create(server, model="other")
    assert raised.value.code == "model_not_found"
    for name in ("other", "tiny@nonsense", "tiny@cd:amateur=other"):
        with pytest.raises(openai.NotFoundError):
            server.client.models.retrieve(name)


def test_a_schema_holds_under_a_candidate_mask(server):
    fields = {"river": {"enum": ["Orl", "Ems"]}, "north": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}
    reply = create(
        server, {"method": "cd:amateur=small,plausibility=1"}, response_format=wanted, max_tokens=60
    )
    assert list(json.loads(reply.choices[0].message.content)) == ["river", "north"]
    assert reply.choices[0].finish_reason == "stop"


TOOLS = [{"type": "function", "function": {"name": "look"}}]


def test_optional_tools_get_text_and_a_note_from_a_model_without_them(server):
    reply = server.chat(tools=TOOLS)
    assert reply["choices"] == server.chat()["choices"]
    assert any("cannot call tools" in note for note in reply["counterpoint"]["notes"])


def schema(**keywords):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": keywords}}


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"method": "cad"}, "no context"),
        ({"method": "nonsense"}, "Unknown method"),
        ({"model": "tiny@cad:beta=1"}, "no option 'beta'"),
        ({"method": "contrastive-search", "temperature": 0.7}, "cannot sample"),
        ({"tools": TOOLS, "tool_choice": "required"}, "cannot call tools"),
        ({"tools": TOOLS, "tool_choice": TOOLS[0]}, "cannot call tools"),
        ({"audio": {"voice": "x"}}, "audio"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"messages": [USER[0] | {"images": ["aGk="]}]}, "messages.0.images"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"required": []}}},
            "json_schema.required",
        ),
        ({"response_format": schema() | {"type": "json_object"}}, "needs the type json_schema"),
        ({"documents": [{"text": 1}]}, '"documents.0.text"'),
        ({"logit_bias": {"1": 1, "a": 1}}, '"logit_bias.a"'),
        ({"tool_choice": {"function": {"name": ""}}}, '"tool_choice.function.name"'),
        ({"max_completion_tokens": 65537}, "max_completion_tokens is 65537"),
        ({"documents": [{}] * 101_001}, "over 101000"),
        ({"prompt": [9999] * 2049}, "context_length_exceeded"),
        ({"contrast_prompt": "x"}, "contrast_prompt"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        ({"messages": []}, "messages"),
        ({"documents": [{"body": "x"}]}, "documents.0"),
        ({"temperature": "warm"}, "temperature"),
        ({"logit_bias": {"9999": 1}}, "logit_bias holds 9999"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"response_format": schema(type="array", uniqueItems=True)}, "uniqueItems"),
        ({"response_format": schema(**{"$ref": "other.json"})}, "cannot be enforced"),
        ({"n": 3, "beams": 2}, "beam search cannot sample"),
        ({"top_p": 0.9, "method": "contrastive-search"}, "top_p asks for sampling"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"metadata": [[]] * 101_001}, "over 101000 objects"),
        ({"metadata": [0] * 1_000_001}, "over 1000000 values"),
        ({"messages": [*USER, *[called(json.dumps({"a": [[]] * 60_000}))] * 2]}, "over 101000 objects"),
        ({"response_format": schema(const="a" * 1_000_000)}, "the limit is 1000000"),
        ({"n": 129}, "limit is 128"),
        ({"beams": 17}, "limit is 16"),
        ({"method": "contrastive-search:candidates=17"}, "limit is 16"),
        ({"max_tokens": 65537}, "limit is 65536"),
        ({"documents": ["a"] * 1001}, "limit is 1000"),
        ({"messages": [{"role": "user", "content": "<docs>a</docs>" * 1001}]}, "limit is 1000"),
        ({"documents": ["x" * 3000]}, "context_length_exceeded"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
        ({"prompt": [9999]}, "9999"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_refusals_name_the_cause(server, body, cause, stream):
    route = {"path": "/v1/completions"} if "prompt" in body else {"messages": USER}
    response = server.post(**route | body, stream=stream)
    assert response.status_code == 400
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.text


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b"[" * 9999, rb'{"prompt": "\ud800"}'])
def test_a_body_that_is_not_a_request(server, body):
    response = server.http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


MANY = 20_000


@pytest.mark.parametrize(
    "body",
    [
        {"documents": [1] * MANY},
        {"modalities": [1] * MANY},
        {"messages": [{"role": "user", "content": [1] * MANY}]},
        {"messages": [{"role": "assistant", "tool_calls": [1] * MANY}]},
        {"logit_bias": {f"a{index}": "b" for index in range(MANY)}},
        {f"a{index}": 1 for index in range(MANY)},
        {"prompt": [-1] * MANY},
    ],
)
def test_a_body_full_of_faults_takes_little_memory(body):
    kind, body = (CompletionBody, body) if "prompt" in body else (ChatBody, {"messages": USER} | body)
    raw = json.dumps(body).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError):
            kind.read(raw, Limits())
        assert tracemalloc.get_traced_memory()[1] < 200 * MANY
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("text", ['{"a": [1, 2]}, ', "\\", '\\"[,', '"{,'])
def test_json_inside_a_string_is_only_text(text):
    documents = [text * 300_000, "\\", text * 300_000]
    raw = json.dumps({"messages": USER, "documents": documents}).encode()
    assert ChatBody.read(raw, Limits()).documents == documents
    with pytest.raises(ApiError, match="objects and arrays"):
        ChatBody.read(raw[:-1] + b', "metadata": [' + b"{}," * 101_000 + b"{}]}", Limits())


def test_nulls_and_fields_that_change_nothing_are_accepted(server):
    idle = {"user": "u", "store": False, "metadata": {"a": "b"}, "audio": None, "stop": None, "n": None}
    assert server.chat(**idle, top_p=0, top_k=-1)["choices"] == server.chat()["choices"]


def test_no_request_loads_a_model_or_reads_a_path(server, kit):
    for spec in (
        "cd:amateur={amateur}",
        "lgcd:adapter={adapter}",
        "lgcd:base={base}",
        "lgcd:base={base},rank=full",
    ):
        for body in ({"method": kit.spec(spec)}, {"model": f"tiny@{kit.spec(spec)}"}):
            response = server.post(messages=USER, **body)
            assert (response.status_code, "loads none on request" in response.text) == (400, True)


def test_a_failing_request_harms_no_other_and_leaves_no_text_in_the_log(server):
    wanted = server.chat(max_tokens=30, ignore_eos=True)["choices"][0]["token_ids"]
    stream = create(server, {"method": "slow", "ignore_eos": True}, stream=True, max_tokens=30)
    tokens = next(stream).choices[0].token_ids
    secret = {"method": "fail:message=swordfish", "documents": ["swordfish"]}
    with pytest.raises(openai.InternalServerError):
        create(server, secret)
    with pytest.raises(openai.APIError, match="RuntimeError"):
        list(create(server, secret, stream=True))
    server.http.get("/swordfish?swordfish")
    server.post(messages=USER, swordfish=1)
    assert tokens + [token for chunk in stream for token in chunk.choices[0].token_ids] == wanted
    assert "RuntimeError" in server.log.read_text()
    assert "swordfish" not in server.log.read_text() + server.http.get("/metrics").text
    assert eventually(lambda: server.metric("kv_cache_bytes") == 0)


def test_a_combined_method_with_no_context_runs_its_other_part_and_says_so(server):
    report = server.chat(model="tiny@adacad + lgcd:adapter=recall")["counterpoint"]
    assert report["method"] == "lgcd:adapter=recall"
    assert report["notes"][0].startswith("No context was found, so this request ran as lgcd:adapter=recall.")
    assert server.post(messages=USER, method="adacad + lgcd:adapter=recall").status_code == 400


def test_citations_come_whole_and_on_a_streams_last_chunk(server, library):
    documents, options = [" ", CONTEXT, "It is cold."], {"cite": True, "cite_threshold": -1000}
    wanted = library.generate(messages=USER, context=documents, max_tokens=12, **options).citations
    whole = create(server, {"documents": documents, **options}).counterpoint["citations"]
    *chunks, last = create(server, {"documents": documents, **options}, stream=True)
    assert not any("citations" in chunk.counterpoint for chunk in chunks)
    for found in (whole, last.counterpoint["citations"]):
        sources = {source["document"]: source["dependence"] for source in found[0]["sources"]}
        assert sources.keys() == {1, 2}
        assert sources == pytest.approx(
            {source.document: source.dependence for source in wanted[0].sources}, abs=1e-3
        )
    method = say(library.tokenizer, " Go. Go.")
    echoed = server.post(
        "/v1/completions", prompt="Go.", echo=True, documents=documents, method=method, cite=True
    )
    assert [(cited["start"], cited["end"]) for cited in echoed.json()["counterpoint"]["citations"]] == [
        (4, 7),
        (8, 11),
    ]
    assert server.chat(cite=True)["counterpoint"]["citations"] == []
