"""Decoding options, and the ways in which a text ends."""

from collections import Counter
from dataclasses import fields, replace

import pytest
import tiny
import torch
from cases import CONTEXT, QUESTION, Recite, recite
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from counterpoint import LLM, InputError, Request, Usage
from counterpoint.config import EngineArguments, EngineConfig
from counterpoint.options import DecodingOptions, Options
from counterpoint.request import RequestArguments
from counterpoint.sampling import sampler

X, Y, Z = 50, 51, 52
TOKENIZER = tiny.byte_tokenizer()


def constant_llm(probabilities):
    return LLM(tiny.constant_model(probabilities), TOKENIZER)


def test_every_form_of_the_options_has_the_same_names():
    assert Options.__annotations__.keys() == DecodingOptions.model_fields.keys()
    assert EngineArguments.__annotations__.keys() == EngineConfig.model_fields.keys()
    assert RequestArguments.__annotations__.keys() == {field.name for field in fields(Request)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.5, 0.3, 0.2]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
        ({"temperature": 1, "top_k": 2}, [0.625, 0.375, 0]),
        ({"temperature": 1, "top_p": 0.7}, [0.625, 0.375, 0]),
        ({"temperature": 1, "min_p": 0.5}, [0.625, 0.375, 0]),
        # Temperature comes first: it lifts the best token above top_p.
        ({"temperature": 0.5, "top_p": 0.6}, [1, 0, 0]),
        ({"temperature": 1e-40}, [1, 0, 0]),
    ],
)
def test_samples_follow_the_distribution(options, expected):
    llm = constant_llm({X: 0.5, Y: 0.3, Z: 0.2})
    completions = llm.generate(
        [Request(prompt="a", seed=seed) for seed in range(20)], max_tokens=60, **options
    )
    counts = Counter(token for completion in completions for token in completion.token_ids)
    assert [counts[token] / 1200 for token in (X, Y, Z)] == pytest.approx(expected, abs=0.04)
    assert set(counts) == {token for token, share in zip((X, Y, Z), expected, strict=True) if share}


def test_a_seed_repeats_and_no_seed_does_not(llm):
    def sample(seed):
        return tuple(llm.generate("Why?", temperature=1, seed=seed, max_tokens=16, ignore_eos=True).token_ids)

    assert sample(0) == sample(0)
    assert len({sample(seed) for seed in (0, 1, -1, 2**32, None, None)}) == 6


def test_each_request_of_a_batch_keeps_its_own_options_and_seed(llm):
    mixed = [
        {"temperature": 1.5},
        {"repetition_penalty": 2.0, "logprobs": 2},
        {"temperature": 3.0, "top_k": 3, "trace": True, "trace_top": 2},
        {"temperature": 2.0, "top_p": 0.3, "frequency_penalty": 1.0},
        {"temperature": 4.0, "top_k": 30, "min_p": 0.8, "logprobs": 5, "trace": True},
        {"temperature": 1.0, "top_p": 0.8, "repetition_penalty": 1.2, "logit_bias": {70: 9}},
    ]
    asked = {"prompt": "A river", "max_tokens": 8, "ignore_eos": True}
    requests = [Request(**asked, **options, seed=seed) for seed, options in enumerate(mixed)]

    def choices(done):
        plain = [step.plain_token_id for step in done.trace or ()]
        return (
            done.token_ids,
            plain,
            [[rival.token_id for rival in entry.top] for entry in done.logprobs or ()],
        )

    assert list(map(choices, llm.generate(requests))) == [choices(llm.generate(one)) for one in requests]


def test_the_filters_keep_what_transformers_own_keep():
    scores = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    for removed, warper, settings in [
        (sampler._outside_top_k, TopKLogitsWarper, [1, 7, 99]),
        (
            lambda rows, masses: sampler._outside_top_p(rows, [1 - mass for mass in masses]),
            TopPLogitsWarper,
            [0.001, 0.5, 0.9],
        ),
        (sampler._below_min_p, MinPLogitsWarper, [0.05, 0.5, 1.0]),
    ]:
        theirs = [warper(setting)(None, row[None]) for row, setting in zip(scores, settings, strict=True)]
        assert torch.equal(removed(scores, settings), torch.cat(theirs).isinf())


def test_under_sampling_the_trace_draws_plain_with_the_same_noise(llm):
    completion = llm.generate("Why?", temperature=1, trace=True, max_tokens=20)
    assert [step.plain_token_id for step in completion.trace] == completion.token_ids


@pytest.mark.parametrize("eos", [tiny.EOS, tiny.END])
def test_either_of_two_eos_ids_stops(eos):
    model = tiny.constant_model({eos: 0.9, X: 0.1})
    model.generation_config.eos_token_id = [tiny.EOS, tiny.END]
    llm = LLM(model, TOKENIZER)
    done = llm.generate(prompt="a")
    assert (done.token_ids, done.text, done.finish_reason, done.usage) == ([eos], "", "stop", Usage(2, 1, 3))
    assert llm.generate(prompt="a", min_tokens=2).token_ids == [X, X, eos]
    ignored = llm.generate(prompt="a", ignore_eos=True, min_tokens=2, max_tokens=3)
    assert (ignored.token_ids, ignored.finish_reason) == ([eos] * 3, "length")


def test_a_stop_token_ends_the_text_and_is_left_out_of_it():
    done = constant_llm({X: 0.6, Y: 0.4}).generate(prompt="a", stop_token_ids=[X], min_tokens=1)
    assert (done.token_ids, done.text, done.finish_reason) == ([Y, X], TOKENIZER.decode([Y]), "stop")


def test_the_default_length_is_256():
    assert len(constant_llm({X: 1}).generate(prompt="a").token_ids) == 256


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"beams": 2}])
def test_cd_ends_when_the_expert_wants_to(tmp_path, options):
    amateur = tiny.save(tmp_path, tiny.constant_model({tiny.EOS: 0.9, X: 0.05}, rest=0.05 / 266))
    llm = constant_llm({tiny.EOS: 0.6, X: 0.3, Y: 0.01, Z: 0.01})
    request = Request(prompt="a", method=f"cd:amateur={amateur}", max_tokens=4, **options)
    assert llm.generate(request).token_ids == [tiny.EOS]
    assert llm.generate(replace(request, temperature=0), ignore_eos=True).token_ids == [X] * 4


def test_cd_with_min_tokens_where_only_eos_is_plausible(kit):
    llm = constant_llm({tiny.EOS: 0.999, X: 0.001})
    method = kit.spec("cd:amateur={amateur}")
    assert llm.generate(prompt="a", method=method, min_tokens=2).token_ids == [X, X, tiny.EOS]


def test_a_request_overrides_the_call(llm):
    first, shared = llm.generate(
        [Request(QUESTION, method="plain", max_tokens=2), QUESTION],
        context=CONTEXT,
        method="cad",
        max_tokens=3,
    )
    assert (first.method, len(first.token_ids), shared.method, len(shared.token_ids)) == (
        "plain",
        2,
        "cad",
        3,
    )
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"most_tokens": 5}, "Unknown option 'most_tokens'. The options are: max_tokens"),
        ({"max_tokens": 0}, "max_tokens cannot be 0"),
        ({"max_tokens": 2.5}, "integer"),
        ({"temperature": float("nan")}, "finite"),
        ({"top_p": 0}, "top_p cannot be 0"),
        ({"top_k": -1}, "top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": [""]}, "stop cannot be"),
        ({"stop_token_ids": [9999]}, "token ids end at 267"),
        ({"min_tokens": 9, "max_tokens": 3}, "above max_tokens"),
        ({"beams": 2, "temperature": 1}, "does not sample"),
        ({"beams": 10**6}, "256"),
        ({"length_penalty": 2}, "only ranks beams"),
        ({"method": "cad"}, "cad contrasts .* has no context"),
        ({"method": "adacad", "context": [" ", "\n"]}, "has no context"),
        ({"method": "contrastive-search", "temperature": 0.7}, "deterministic"),
        ({"method": "contrastive-search", "beams": 2}, "gives no scores"),
        ({"method": "lgcd"}, "needs the fine-tune's base"),
        ({"method": "dola:layers=99"}, "layer 99"),
        ({"chat_template_kwargs": {"a": 1}}, "no chat template"),
    ],
)
def test_bad_options_are_refused_before_any_work(llm, arguments, message):
    passes = llm.stats.passes
    for call in (llm.generate, llm.stream):
        with pytest.raises(InputError, match=message):
            call("Why?", **arguments)
    assert llm.stats.passes == passes


def test_presence_and_frequency_penalties_count_only_what_was_written():
    # Token 20 leads by ln 4 = 1.39, and the prompt is full of it.
    llm = LLM(tiny.constant_model({20: 0.8, 21: 0.2}), tokenizer := tiny.byte_tokenizer())

    def write(**options):
        return llm.generate(prompt=tokenizer.decode([20] * 9), max_tokens=6, **options).token_ids

    assert write(presence_penalty=1.5) == [20, 21, 20, 20, 20, 20]
    assert write(frequency_penalty=0.5) == [20, 20, 20, 21, 20, 21]
    assert write(logit_bias={21: 1.3}) == [20] * 6
    assert write(logit_bias={21: 1.5}) == [21] * 6
    # A ban comes before the mask, which would otherwise hold nothing else.
    assert write(logit_bias={20: -100}, contrast_prompt="", method="cad:plausibility=1") == [21] * 6


def test_a_chat_answer_runs_to_its_end_and_other_text_to_256_tokens():
    tokenizer = tiny.byte_tokenizer(tiny.CHAT_TEMPLATE)
    llm, long_answer = LLM(tiny.random_model("gpt2"), tokenizer), recite(tokenizer, "ab" * 150)
    for chat in ({"question": "?"}, {"messages": [{"role": "user", "content": "?"}]}):
        done = llm.generate(**chat, method=long_answer)
        assert (done.text, done.finish_reason) == ("ab" * 150, "stop")
    for endless in ({"prompt": "?"}, {"question": "?", "chat": False}, {"question": "?", "ignore_eos": True}):
        assert llm.generate(**endless, method=long_answer).usage.completion_tokens == 256


@pytest.mark.parametrize("limit", [{"max_model_len": 96}, {"kv_memory": 128 * 512}])
def test_a_chat_answer_with_no_end_stops_at_the_window_or_the_budget(limit):
    llm = LLM(tiny.random_model("gpt2"), tiny.byte_tokenizer(tiny.CHAT_TEMPLATE), **limit)
    done = llm.generate("?", method=Recite((X,)))
    assert done.finish_reason == "length"
    assert 64 < done.usage.total_tokens <= 129
