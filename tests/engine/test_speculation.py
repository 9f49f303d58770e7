"""Drafts and lazy branches save passes and change no token."""

from dataclasses import replace

import pytest
import tiny
from cases import CONTEXT, QUESTION, SCORING_SPECS, recite
from internals import models_of

from counterpoint import LLM, Request
from counterpoint.engine import speculation as drafts
from counterpoint.engine.jobs.generate import GenerateJob

LONG = {"max_tokens": 40, "ignore_eos": True}


class Oracle(drafts.Drafter):
    """Knows the answer, and spoils every fifth guess."""

    def __init__(self, answer):
        self.answer, self.position = answer, 0

    def propose(self, limit, break_even):
        yield from ()
        places = range(self.position, self.position + limit)
        return drafts.Draft([(self.answer[at] + (at % 5 == 4)) % tiny.VOCABULARY for at in places])

    def accept(self, token):
        self.position += 1


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.8, "seed": 5, "top_p": 0.9, "repetition_penalty": 1.5}]
)
@pytest.mark.parametrize("spec", SCORING_SPECS)
def test_right_and_wrong_drafts_change_nothing_under_any_method(kit, llm, monkeypatch, spec, options):
    request = Request(QUESTION, context=CONTEXT, method=kit.spec(spec), **LONG, **options)
    monkeypatch.setattr(GenerateJob, "_drafter", lambda self: drafts.Drafter())
    expected = llm.generate(request, trace=True)
    monkeypatch.setattr(GenerateJob, "_drafter", lambda self: Oracle(expected.token_ids))
    before = llm.stats
    bare, traced = llm.generate([request, replace(request, trace=True)])
    assert bare.token_ids == traced.token_ids == expected.token_ids
    assert bare.gate_rate == expected.gate_rate
    assert [step.effect for step in traced.trace] == pytest.approx(
        [s.effect for s in expected.trace], abs=1e-3
    )
    assert llm.stats.drafts_accepted - before.drafts_accepted == 2 * 32
    assert llm.stats.tokens_drafted - before.tokens_drafted > 2 * 32


def test_a_text_that_copies_its_prompt_needs_few_passes(kit):
    llm, text = LLM(kit.folder, device="cpu"), "0123456789 ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    done = llm.generate(prompt=f"{text} and again: ", method=recite(llm.tokenizer, text))
    assert done.text == text
    assert llm.stats.passes <= len(text) / 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"stop": "7"}, "0123456"), ({"max_tokens": 9}, "012345678"), ({}, "0123456789")],
)
def test_a_text_ends_inside_a_draft(llm, options, expected):
    before = llm.stats.drafts_accepted
    done = llm.generate(prompt="0123456789ABC ", method=recite(llm.tokenizer, "0123456789"), **options)
    assert done.text == expected
    assert llm.stats.drafts_accepted > before


@pytest.mark.slow
def test_drafting_stops_where_it_fails_and_where_the_batch_is_large(kit):
    def drafted(count, max_tokens):
        llm = LLM(kit.folder, device="cpu")
        llm.generate(
            [Request(prompt="a")] * count, temperature=50, seed=0, max_tokens=max_tokens, ignore_eos=True
        )
        return llm.stats.tokens_drafted / count

    assert 0 < drafted(1, 200) == pytest.approx(drafted(1, 600), abs=15)
    assert drafted(32, 200) == 0


def passes_by_model(llm):
    return [model.runner.passes for model in models_of(llm)]


@pytest.mark.parametrize("count", [1, 3])
def test_an_amateur_like_the_expert_drafts_for_it(kit, tmp_path, count):
    expert = tiny.random_model()
    expert.lm_head.weight.data *= 4
    folders = [
        tiny.save(tmp_path / "a", expert),
        tiny.save(tmp_path / "b", tiny.perturbed(expert, scale=0.01)),
    ]
    method = f"cd:amateur={folders[1]},plausibility=0.5,amateur_temperature=1,amateur_window=all"
    requests = [
        Request(prompt=f"{n} Hi", method=method, seed=n, temperature=n / 2, **LONG) for n in range(count)
    ]
    fast, slow = (LLM(folders[0], device="cpu", speculation=on) for on in (True, False))
    assert fast.generate(requests) == slow.generate(requests)
    assert passes_by_model(slow) == [40, 40]
    assert passes_by_model(fast)[0] < 30


def test_a_second_model_runs_only_where_it_has_a_say(kit, untuned):
    llm = LLM(kit.folder, device="cpu")
    request = Request(prompt="Hi", method=kit.spec("lgcd:base={base},rank=full,threshold=0.08"), **LONG)
    done = llm.generate(request)
    assert done == untuned.generate(request)
    assert 0 < passes_by_model(llm)[1] <= done.gate_rate * 40 < 30


@pytest.mark.slow
def test_lazy_texts_in_a_batch_still_share_the_main_models_passes(kit, untuned):
    llm = LLM(kit.folder, device="cpu")
    method = kit.spec("cd:amateur={amateur},plausibility=0.7")
    requests = [Request(prompt=f"{n} Hi", method=method, **LONG) for n in range(24)]
    assert llm.generate(requests) == untuned.generate(requests)
    assert passes_by_model(llm)[0] <= 40
