"""Every method against its reference and against transformers, in tokens, weights and scores."""

import math

import numpy as np
import pytest
import reference as ref
import tiny
import torch
from cases import BARE, CONTEXT, QUESTION, SCORING_SPECS, SPECS, qa_prompt, references

from counterpoint import LLM, Request

DETAIL = {"max_tokens": 16, "ignore_eos": True, "trace": True}


def detailed(kit, spec, **options):
    logprobs = tiny.VOCABULARY if spec in SCORING_SPECS else None
    return Request(QUESTION, context=CONTEXT, method=kit.spec(spec), logprobs=logprobs, **DETAIL | options)


@pytest.mark.parametrize("runner", ["packed", pytest.param("stock", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_method_follows_its_reference_alone_and_in_a_mixed_batch(kits, family, runner):
    kit = kits[family]
    llm = LLM(kit.folder, runner=runner, device="cpu")
    rules = {
        spec: rule for spec, rule in references(kit).items() if runner == "packed" or "shared" not in spec
    }
    batch = llm.generate([detailed(kit, spec) for spec in rules])
    for (spec, rule), together in zip(rules.items(), batch, strict=True):
        ref.assert_follows(together, rule)
        assert llm.generate(detailed(kit, spec)).token_ids == together.token_ids, spec
        if spec not in ("plain", "lgcd:base=self"):
            assert together.token_ids != batch[0].token_ids, f"{spec} did nothing on this input"
    assert llm.runner.name == runner


def test_requests_with_different_early_exits_share_a_pass(kit, llm):
    cases = [("A mill", [0, 2]), ("The river, the river", [2]), ("Orl", None), ("North, north", [1, 3])]
    requests = [
        Request(prompt=text, method=f'dola:layers="{",".join(map(str, layers))}"' if layers else "plain")
        for text, layers in cases
    ]
    batch = llm.generate(requests, max_tokens=6, ignore_eos=True, logprobs=5)
    for (text, layers), done in zip(cases, batch, strict=True):
        if layers:
            ref.assert_follows(done, ref.dola(kit.model, kit.tokenizer.encode(text), layers))


@pytest.mark.parametrize("spec", SCORING_SPECS)
def test_sampling_draws_from_the_reference_candidates(kit, llm, spec):
    sampled = llm.generate(detailed(kit, spec, temperature=1.5, seed=3))
    ref.assert_follows(sampled, references(kit, sampling=True)[spec], greedy=False)
    assert sampled.token_ids != llm.generate(detailed(kit, spec)).token_ids


@pytest.mark.parametrize("spec", [spec for spec in SPECS if "threshold" in spec])
def test_these_inputs_find_the_gate_both_open_and_shut(kit, llm, spec):
    completion = llm.generate(detailed(kit, spec, max_tokens=40))
    assert 0 < completion.gate_rate < 1
    assert completion.gate_rate == np.mean([step.gate for step in completion.trace])


def test_adaptive_threshold_forgets_confidences_older_than_a_hundred(kit, llm):
    spec = "lgcd:adapter={adapter},threshold=adaptive"
    ref.assert_follows(llm.generate(detailed(kit, spec, max_tokens=200)), references(kit)[spec])


@pytest.mark.parametrize("check", ["trace", "logprobs"])
def test_the_reference_catches_a_divergence_in_bits_that_the_tokens_miss(kit, llm, monkeypatch, check):
    from counterpoint.methods import adacad, maths

    options = {"method": "adacad", "max_tokens": 1, check: True if check == "trace" else 5}
    right = llm.generate(QUESTION, context=CONTEXT, **options)
    monkeypatch.setattr(adacad, "jsd", lambda first, second: maths.jsd(first, second) / math.log(2))
    wrong = llm.generate(QUESTION, context=CONTEXT, **options)

    assert wrong.token_ids == right.token_ids
    ref.assert_follows(right, references(kit)["adacad"])
    with pytest.raises(AssertionError, match="weight" if check == "trace" else "scores"):
        ref.assert_follows(wrong, references(kit)["adacad"])


@pytest.mark.parametrize(
    ("ran", "expected"),
    [
        ("cad:alpha=0.95", "cad"),
        ("cd:amateur={amateur},amateur_temperature=0.55", "cd:amateur={amateur}"),
        ("cd:amateur={amateur},plausibility=0.05", "cd:amateur={amateur}"),
        ("lgcd:adapter={adapter},alpha=0.11", "lgcd:adapter={adapter}"),
        ("lgcd:adapter={adapter},candidates=101", "lgcd:adapter={adapter}"),
        ("lgcd:adapter={adapter},cache=shared", "lgcd:adapter={adapter}"),
        ("lgcd:base={base},rank=7", "lgcd:adapter={adapter}"),
    ],
)
def test_the_references_catch_small_errors(kit, llm, ran, expected):
    completion = llm.generate(
        QUESTION, context=CONTEXT, method=kit.spec(ran), logprobs=tiny.VOCABULARY, **DETAIL
    )
    with pytest.raises(AssertionError):
        ref.assert_follows(completion, references(kit)[expected])


def transformers_tokens(kit, **settings):
    prompt = kit.tokenizer(qa_prompt(), return_tensors="pt", return_token_type_ids=False)
    output = kit.model.generate(**prompt, do_sample=False, pad_token_id=tiny.EOS, **settings)
    return output[0, prompt["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("alpha", [0.5, 1.0])
def test_cad_equals_guidance_scale(kits, family, alpha):
    kit = kits[family]
    negative = torch.tensor([kit.tokenizer.encode(BARE)])
    expected = transformers_tokens(
        kit, guidance_scale=1 + alpha, negative_prompt_ids=negative, max_new_tokens=30
    )
    llm = LLM(kit.folder, device="cpu")
    found = llm.generate(prompt=qa_prompt(), contrast_prompt=BARE, method=f"cad:alpha={alpha}", max_tokens=30)
    assert found.token_ids == expected != transformers_tokens(kit, max_new_tokens=30)


@pytest.mark.parametrize("penalty", [1.0, 1.4, 0.8])
def test_plain_equals_transformers_with_a_repetition_penalty(kit, llm, penalty):
    found = llm.generate(prompt=qa_prompt(), repetition_penalty=penalty, max_tokens=40)
    assert found.token_ids == transformers_tokens(kit, repetition_penalty=penalty, max_new_tokens=40)


def test_repetition_penalty_under_a_contrast_comes_from_the_raw_logits(kit, llm):
    prompt = kit.tokenizer.encode(qa_prompt())

    def rule(written):
        step, raw = references(kit)["cad"](written), ref.run(kit.model, prompt + written).logits[0, -1]
        for token in set(prompt + written):
            step.scores[token] += float(raw[token] * (3 if raw[token] < 0 else 1 / 3) - raw[token])
        return step

    settings = {"context": CONTEXT, "method": "cad", "max_tokens": 30, "ignore_eos": True}
    found = llm.generate(QUESTION, repetition_penalty=3, **settings)
    ref.assert_follows(found, rule)
    assert found.token_ids != llm.generate(QUESTION, **settings).token_ids


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("beams", [2, 5])
@pytest.mark.parametrize("min_tokens", [0, 6])
def test_plain_beam_search_equals_transformers(kit, llm, beams, length_penalty, min_tokens):
    # Tokens that the model likes, so that beams end at many lengths.
    stops = llm.generate(prompt=qa_prompt(), max_tokens=24, beams=3).token_ids[2::4]
    settings = {"length_penalty": length_penalty}
    found = llm.generate(
        prompt=qa_prompt(),
        beams=beams,
        max_tokens=20,
        min_tokens=min_tokens,
        stop_token_ids=stops,
        **settings,
    )
    settings |= {"max_new_tokens": 20, "min_new_tokens": min_tokens, "eos_token_id": [tiny.EOS, *set(stops)]}
    assert found.token_ids == transformers_tokens(kit, num_beams=beams, **settings)


@pytest.mark.parametrize("spec", SCORING_SPECS)
def test_beam_search_maximises_the_summed_score(kit, llm, spec):
    length = 12 if "adaptive" in spec else 6
    found = llm.generate(detailed(kit, spec, beams=3, max_tokens=length))
    assert found.token_ids == ref.beam_search(references(kit)[spec], 3, length)
    ref.assert_follows(found, references(kit)[spec], greedy=False)


def test_trace_gives_the_divergence_and_what_plain_would_choose(kit, llm):
    completion = llm.generate(QUESTION, context=CONTEXT, method="cad", logprobs=0, **DETAIL)
    main, bare = (ref.view(kit.model, kit.tokenizer.encode(text)) for text in (qa_prompt(), BARE))
    for count, (step, entry) in enumerate(zip(completion.trace, completion.logprobs, strict=True)):
        written = completion.token_ids[:count]
        l_c, l_0 = main(written), bare(written)
        contrasted = ref.log_softmax(2 * l_c - l_0)
        assert step.divergence == pytest.approx(ref.jsd(np.exp(l_c), np.exp(l_0)), abs=1e-4)
        assert step.effect == pytest.approx(abs(np.exp(contrasted) - np.exp(l_c)).sum() / 2, abs=1e-4)
        assert step.plain_token_id == l_c.argmax()
        assert (entry.model, entry.contrasted) == pytest.approx(
            (l_c[step.token_id], contrasted[step.token_id]), abs=1e-3
        )
    assert any(step.plain_token_id != step.token_id for step in completion.trace)
