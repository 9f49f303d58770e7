"""The tokenizer, on the real vocabularies that come with llama.cpp's source."""

import json
from functools import cache

import pytest
from converting import LLAMA_CPP
from hypothesis import given, settings
from hypothesis import strategies as st

from counterpoint import InputError
from counterpoint.output.detokenizer import Detokenizer, TokenTexts
from counterpoint.prompts.encoder import TextEncoder
from counterpoint.runners.llamacpp.tokenizer import GgufTokenizer
from counterpoint.runners.llamacpp.weights import Weights
from counterpoint.sampling.grammar import Grammars

VOCABULARIES = ["deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2"]
TEXT = "Die Größe, 서울 and 🙂:\n\n  costs 1,250 € (don't ask)."
each_vocabulary = pytest.mark.parametrize("name", VOCABULARIES)


@cache
def tokenizer_of(name):
    return GgufTokenizer(
        Weights([LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"], 0, only_vocabulary=True), name
    )


@each_vocabulary
def test_it_gives_the_tokens_that_the_original_tokenizer_gave(name):
    texts, expected = (LLAMA_CPP / f"models/ggml-vocab-{name}.gguf.{suffix}" for suffix in ("inp", "out"))
    tokens = [list(map(int, line.split())) for line in expected.read_text().splitlines()]
    cases = texts.read_bytes().decode().split("\n__ggml_vocab_test__\n")[: len(tokens)]
    assert len(cases) > 30
    assert tokenizer_of(name)(cases, add_special_tokens=False)["input_ids"] == tokens


@each_vocabulary
@settings(max_examples=30)
@given(st.text(st.characters(categories=["L", "N", "P", "So"]) | st.sampled_from(" \n"), min_size=1))
def test_text_comes_back_whole_and_each_token_knows_its_place(name, tail):
    tokenizer, text = tokenizer_of(name), f"{TEXT}{tail}".replace("\ufffd", "")
    tokens, spans = TextEncoder(tokenizer).encode_with_spans(text)
    detokenizer = Detokenizer(TokenTexts(tokenizer), continues_text=False)
    assert "".join(map(detokenizer.add, tokens)) == text
    assert {index for start, end in spans for index in range(start, end)} == set(range(len(text)))
    for token, (start, end) in zip(tokens, spans, strict=True):
        assert tokenizer.token_bytes([token]).strip() in text[start:end].encode()


@each_vocabulary
def test_a_control_token_in_a_user_s_text_stays_text(name):
    tokenizer = tokenizer_of(name)
    encoder, (end, *_) = TextEncoder(tokenizer), tokenizer.end_tokens
    text = f"a{tokenizer.decode([end])}b"
    assert end in encoder.encode(text, add_special_tokens=False)
    assert end not in encoder.encode(encoder.shield(text), add_special_tokens=False)


@pytest.mark.parametrize("name", ["deepseek-llm", "falcon"])
@pytest.mark.parametrize("unit", ["a", " ", "1", "!", "中", "中→", "\n/", " \n", "a\u0301"])
def test_a_very_long_word_does_not_overflow_llama_cpp_s_stack(name, unit):
    tokenizer, text = tokenizer_of(name), f"x {unit * 60_000} x"
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


@pytest.mark.parametrize(("name", "control"), [("qwen2", "<|im_end|>"), ("llama-bpe", "<|end_of_text|>")])
def test_no_cut_falls_inside_a_control_token(name, control):
    tokenizer = tokenizer_of(name)
    for length in (70, 1990, 1995, 2500):
        tokens = tokenizer.encode(f"{'中' * length}{control}\n" * 30)
        assert tokens.count(tokenizer.convert_tokens_to_ids(control)) == 30


def test_long_text_with_no_spaces_is_cut_where_no_token_changes():
    tokenizer, sentence = tokenizer_of("qwen2"), "今天的天气很好、我们去公园散步"
    tokens = tokenizer.encode(f"{sentence}。\n")
    assert tokenizer.encode(f"{sentence}。\n" * 500) == tokens * 500


@each_vocabulary
def test_a_grammar_takes_a_text_in_its_usual_tokens(name):
    tokenizer = tokenizer_of(name)
    grammars = Grammars(tokenizer, len(tokenizer), tokenizer.end_tokens)
    schema = {"const": {"city": "New York", "notes": "!" * 40_000}}
    grammar = grammars.compile({"type": "json_schema", "json_schema": {"schema": schema}}, "answering")
    written = []
    for _ in range(8):
        written.append(min(set(range(len(tokenizer))) - set(grammar.banned(written).tolist())))
    assert json.dumps(schema["const"]).encode().startswith(tokenizer.token_bytes(written))
    assert b"New York" in tokenizer.token_bytes(written)


def test_padding_is_refused_and_not_ignored():
    with pytest.raises(InputError, match="does not pad or truncate"):
        tokenizer_of("gpt-2")("A text", truncation=True, max_length=1)
