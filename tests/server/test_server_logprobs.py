"""Logprobs have one entry for each token of the content, and for nothing else."""

import json
from contextlib import ExitStack

import pytest
import tiny
from server_methods import Say
from serving import USER, in_process, say

from counterpoint import LLM
from counterpoint.methods import registry

THINKING_TEMPLATE = tiny.CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.fixture(autouse=True)
def _say(monkeypatch):
    monkeypatch.setitem(registry._registered, "say", Say)


@pytest.fixture(scope="module", params=[tiny.byte_tokenizer, tiny.sentencepiece_tokenizer])
def served(request):
    tokenizer = request.param(THINKING_TEMPLATE)
    model = tiny.random_model(vocab_size=len(tokenizer), tie_word_embeddings=False)
    with ExitStack() as stack:
        yield stack.enter_context(in_process(LLM(model, tokenizer))), tokenizer


def chunks(response):
    lines = [line.removeprefix("data: ") for line in response.text.split("\n\n")[:-2]]
    return [json.loads(line)["choices"][0] for line in lines]


def spelled(entries):
    return b"".join(bytes(entry["bytes"]) for entry in entries)


@pytest.mark.parametrize(
    ("written", "options", "content"),
    [
        ("It is END of it", {"stop": "END"}, "It is "),
        ("in the end", {"stop": "the"}, "in "),
        ("a EN a ENDING", {"stop": "END"}, "a EN a "),
        ("a EN", {"stop": "END"}, "a EN"),
        ("END", {"stop": "END"}, ""),
        ("one\ntwo", {"first_line": True}, "one"),
        ("<think>in the sea</think>\n\n the sea", {}, "the sea"),
        ("<think>think</think>think", {}, "think"),
        ("<think>never ends", {}, ""),
        ("<thin air", {}, "<thin air"),
        ("a<|turn|>turn", {}, None),
        ("서울 🌧", {}, "서울 🌧"),
        ("서울", {"max_tokens": 5}, "서"),
        ("<think>a</think>a the END", {"stop": " END", "beams": 2}, "a the"),
    ],
)
def test_chat_entries_spell_the_content(served, written, options, content):
    server, tokenizer = served
    body = {"method": say(tokenizer, written), "logprobs": True, "max_tokens": 60} | options
    choice = server.chat(**body)["choices"][0]
    entries = choice["logprobs"]["content"]
    assert spelled(entries).decode() == choice["message"]["content"]
    assert content in (None, choice["message"]["content"])
    streamed = chunks(server.post(messages=USER, stream=True, **body))
    assert [
        (entry["token"], entry["bytes"]) for chunk in streamed for entry in chunk["logprobs"]["content"]
    ] == [(entry["token"], entry["bytes"]) for entry in entries]


def test_an_answer_that_repeats_its_reasoning_has_its_own_values(served):
    server, tokenizer = served
    method = say(tokenizer, "<think>k</think>k")
    (entry,) = server.chat(method=method, logprobs=True, max_tokens=60)["choices"][0]["logprobs"]["content"]
    llm = LLM(tiny.random_model(vocab_size=len(tokenizer), tie_word_embeddings=False), tokenizer)
    every_token = llm.generate(messages=USER, method=method, logprobs=0).logprobs
    assert entry["model_logprob"] == pytest.approx(every_token[-2].model, abs=1e-4)


def test_half_characters_have_their_own_names_and_offsets(served):
    server, tokenizer = served
    tokens = [*tokenizer.encode("a서 a END", add_special_tokens=False)][1:]
    method = f'say:tokens="{" ".join(map(str, tokens))}"'
    body = {"prompt": "One", "method": method, "logprobs": 20, "stop": " END", "max_tokens": 30}
    whole = server.post("/v1/completions", **body).json()["choices"][0]
    logprobs = whole["logprobs"]
    assert whole["text"] == "서 a"
    assert logprobs["tokens"] == [r"bytes:\xec", r"bytes:\x84", r"bytes:\x9c", " a"]
    assert logprobs["text_offset"] == [3, 3, 3, 4]
    assert [len(top) for top in logprobs["top_logprobs"]] == [20] * 4
    pairs = zip(logprobs["top_logprobs"], logprobs["tokens"], strict=True)
    assert [top[token] for top, token in pairs] == logprobs["token_logprobs"]
    streamed = chunks(server.post("/v1/completions", **body, stream=True))
    assert [offset for chunk in streamed for offset in chunk["logprobs"]["text_offset"]] == [3, 3, 3, 4]


@pytest.mark.parametrize("seed", range(8))
def test_random_bytes_are_matched_too(chat_llm, seed):
    body = {"prompt": "One", "temperature": 3, "seed": seed, "logprobs": 20, "stop": "e", "max_tokens": 60}
    with in_process(chat_llm) as server:
        choice = server.post("/v1/completions", **body).json()["choices"][0]
    text, logprobs = "One" + choice["text"], choice["logprobs"]
    raw = b""
    for token, offset, top in zip(*map(logprobs.get, ("tokens", "text_offset", "top_logprobs")), strict=True):
        assert len(top) >= 20
        if token.startswith("bytes:"):
            raw += bytes.fromhex(token.removeprefix("bytes:").replace("\\x", ""))
        else:
            raw += token.encode()
            assert text.startswith(token, offset)
    assert raw.decode(errors="replace") == choice["text"]
