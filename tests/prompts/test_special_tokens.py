"""A prompt gets one BOS, and an EOS only if an encoder reads it."""

import pytest
import tiny
from branches import branch_tokens
from cases import CONTEXT, QUESTION
from tokenizers import processors

from counterpoint import LLM
from counterpoint.prompts.encoder import TextEncoder

CHAT = [{"role": "user", "content": QUESTION}]


def wrapping(wrap, make=tiny.byte_tokenizer):
    tokenizer = make()
    special = list(zip(tiny.SPECIAL, range(len(tiny.SPECIAL)), strict=True))
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(wrap, special_tokens=special)
    return tokenizer


@pytest.fixture(scope="module", params=["<s> $A </s>", "<s> $A <|end|> </s>"])
def appending(request, kit):
    return LLM(kit.model, wrapping(request.param))


@pytest.mark.parametrize(
    "fields",
    [
        {"question": QUESTION, "context": CONTEXT},
        {"question": "What is </s>?", "context": CONTEXT, "method": "auto"},
        {"prompt": "Is it so?", "contrast_prompt": ""},
        {"prompt": "One.</s>"},
    ],
)
def test_a_tokenizer_that_appends_eos_changes_no_prompt_and_no_score(llm, appending, fields):
    assert appending.tokenizer.encode("a")[-1] == tiny.EOS
    assert branch_tokens(appending, **fields) == branch_tokens(llm, **fields)
    choices = ["Y", "N", " yes indeed"]
    scores = appending.score(None, choices, **fields)
    assert scores == pytest.approx(llm.score(None, choices, **fields), abs=1e-4)
    assert scores[0] != scores[1]


def test_an_amateurs_last_token_is_the_prompts_and_not_an_eos(kit, appending):
    expert, amateur = branch_tokens(appending, prompt="ab", method=kit.spec("cd:amateur={amateur}"))
    assert amateur == expert[-1:] == kit.tokenizer.encode("b", add_special_tokens=False)


@pytest.mark.parametrize("make", [tiny.byte_tokenizer, tiny.sentencepiece_tokenizer])
def test_a_prompt_that_went_through_the_chat_template_equals_its_messages(make):
    tokenizer = make(tiny.CHAT_TEMPLATE)
    llm = LLM(tiny.random_model(vocab_size=len(tokenizer)), tokenizer)
    prompt = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    (expected,) = branch_tokens(llm, messages=CHAT)
    assert expected.count(tiny.BOS) == 1
    assert branch_tokens(llm, prompt=prompt, contrast_prompt=prompt) == [expected, expected]
    assert branch_tokens(llm, QUESTION, template=prompt.replace(QUESTION, "{question}"), chat=False) == [
        expected
    ]
    assert llm.score(None, ["Yes"], prompt=prompt) == pytest.approx(llm.score(None, ["Yes"], messages=CHAT))


@pytest.mark.parametrize(
    ("wrap", "text", "decoder", "encoder"),
    [
        ("$A </s>", "a", "a", "a</s>"),
        ("$A </s>", "a</s>", "a</s>", "a</s>"),
        ("$A </s>", "", "", "</s>"),
        ("<s> $A </s>", "<s>a", "<s>a", "<s>a</s>"),
        ("</s> $A </s>", "a", "</s>a", "</s>a</s>"),
        ("<s> <|turn|> $A", "<s><|turn|>a", "<s><|turn|>a", "<s><|turn|>a"),
        ("$A", "<s>a", "<s>a", "<s>a"),
    ],
)
def test_each_special_token_is_added_once(wrap, text, decoder, encoder):
    tokenizer = wrapping(wrap)
    for has_encoder, expected in [(False, decoder), (True, encoder)]:
        tokens = TextEncoder(tokenizer, has_encoder=has_encoder).encode(text, add_special_tokens=True)
        assert tokenizer.decode(tokens) == expected
