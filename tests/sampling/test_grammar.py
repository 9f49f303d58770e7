import json
import re

import pytest
import tiny
from cases import CONTEXT, QUESTION, SPECS, recite

from counterpoint import LLM, InputError

DIGITS = {"type": "array", "items": {"enum": ["ab", "north", "서울"]}, "minItems": 4, "maxItems": 6}
FORMAT = {"type": "json_schema", "json_schema": {"schema": DIGITS}}


@pytest.mark.parametrize("spec", [spec for spec in SPECS if "shared" not in spec and "base}" not in spec])
def test_every_method_keeps_to_a_schema_with_or_without_drafts(llm, untuned, kit, spec):
    # The context offers drafts, some of which break the schema.
    context = f'{CONTEXT} ["ab", "north", "ab", "no", "서울"]'
    ours, theirs = (
        engine.generate(QUESTION, context=context, method=kit.spec(spec), response_format=FORMAT)
        for engine in (llm, untuned)
    )
    assert ours.token_ids == theirs.token_ids
    assert 4 <= len(items := json.loads(ours.text)) <= 6
    assert set(items) <= set(DIGITS["items"]["enum"])


@pytest.mark.parametrize("options", [{"beams": 4}, {"temperature": 2, "seed": 1}])
def test_beams_and_samples_keep_to_a_schema(llm, options):
    assert len(json.loads(llm.generate(QUESTION, response_format=FORMAT, **options).text)) >= 4


@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_reasoning_before_the_answer_is_free(control, opening):
    template = tiny.CHAT_TEMPLATE.replace("assistant\n", f"assistant\n{opening}") + "{# </think> #}"
    tokenizer = tiny.byte_tokenizer(template)
    if control:
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    llm = LLM(tiny.random_model(vocab_size=len(tokenizer)), tokenizer)
    method = recite(tokenizer, '<think>Hm.</think>\n\n{"a": 1}'.removeprefix(opening))
    completion = llm.generate("Why?", method=method, response_format={"type": "json_object"})
    assert (completion.reasoning, completion.text) == ("Hm.", '{"a": 1}')


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"response_format": {"type": "xml"}}, "must be"),
        ({"response_format": FORMAT, "min_tokens": 3}, "min_tokens"),
    ],
)
def test_refusals(llm, options, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        llm.generate(QUESTION, **options)
