"""`auto`'s rule for chat models, which steps in where AdaCAD would write a name or number of its own."""

import math
from dataclasses import dataclass

import pytest
import tiny
import torch

from counterpoint import LLM, AdaCAD, Auto, Request
from counterpoint.methods import Asked, Opening
from counterpoint.methods.apply import apply_method
from counterpoint.methods.auto import OPENING_TOKENS
from counterpoint.methods.base import ContextContrast
from counterpoint.methods.evidence import read_evidence
from counterpoint.methods.released import released_spec, with_released_defaults

TEXTS = [
    "<eos>",
    " The",
    " mill",
    " closed",
    " in",
    " ",
    "1",
    "9",
    "8",
    ".",
    " Cats",
    " purr",
    " When",
    "?",
    "Using only the references listed above, answer the following question:",
    " Nile",
    " no",
    " Yes",
    " river",
]
ID = {text: token for token, text in enumerate(TEXTS)}
CONTEXT = [" The", " mill", " closed", " in", " ", "1", "9", ".", " Cats", " purr", " no", " ", "8", "."]
QUESTION = [" When", " closed", " The", " mill", "?"]
EVEN = torch.zeros(1, len(TEXTS))


def opening_of(prompts, question):
    return Opening(prompts, TEXTS.__getitem__, asked=Asked("".join(question), chat=True))


def lifts(written, method=None, question=QUESTION, leader=" Nile"):
    """What each token gains after `written`, where the branches agree but the context has mattered before."""
    main = EVEN.index_fill(1, torch.tensor([ID[leader]]), 1e-4)
    method = method or Auto(margin=100, doubt=0)
    prompts = [[ID[text] for text in (*context, *question)] for context in (CONTEXT, [])]
    state = method.opening_state(opening_of(prompts, question))
    for count, previous in enumerate(["?", *written]):
        bare = main + EVEN.index_fill(1, torch.tensor([ID[" Cats"]]), 9 * (count == 0))
        verdict = apply_method(
            method,
            [main, bare],
            vocabulary_size=len(TEXTS),
            eos=(0,),
            states=[state],
            previous=[ID[previous]],
        )
        state = verdict.state(0)
    return {
        text: round(lift, 3)
        for text, lift in zip(TEXTS, (verdict.scores[0] + math.log(len(TEXTS))).tolist(), strict=True)
    }


def test_a_fact_gains_by_its_sentence_and_the_words_around_one_gain_nothing():
    found = lifts([" The"])
    assert (found[" Cats"], found[" Nile"], found[" mill"], found[" in"]) == (2, 0, 0, 0)
    assert (lifts([" in", " "])["1"], lifts([" in", " "])["8"]) == (2 + 3, 2)


@pytest.mark.parametrize("leader", [" Cats", " in", " mill", " river", " Yes", "<eos>"])
def test_nothing_gains_unless_a_name_or_number_that_the_context_lacks_is_in_the_lead(leader):
    assert set(lifts([" The"], leader=leader).values()) == {0}


def test_a_digit_is_doubted_once_it_leaves_the_contexts_number():
    assert (lifts([" ", "1"], leader="8")["9"], lifts([" ", "1"], leader="9")["9"]) == (5, 0)


def test_a_number_gains_only_while_it_spells_one_of_the_contexts():
    found = lifts([" ", "1"])
    assert (found["9"], found["8"], found["1"]) == (2 + 3, 0, 0)


def test_the_best_fact_gains_the_margin_at_most_and_none_at_the_start():
    found = lifts([" ", "1"], Auto(doubt=0))
    assert (found["9"], found["8"], found[" in"]) == (1, -4, 0)
    first, unlifted = (lifts([], method) for method in (Auto(doubt=0), AdaCAD()))
    assert first["1"] == unlifted["1"] > first["8"]


def test_the_lift_does_not_decide_between_yes_no_a_full_stop_and_going_on():
    found = lifts([" The"])
    assert found[" no"] == found[" Yes"] == found["."] == max(found.values()) > 0


def test_the_instruction_that_goes_with_the_context_is_no_part_of_it():
    prompts = [[ID[text] for text in texts] for texts in ([*CONTEXT, TEXTS[14], *QUESTION], QUESTION)]
    fits = read_evidence(opening_of(prompts, QUESTION)).fits
    assert "cats" in fits
    assert fits.keys().isdisjoint({"references", "following"})


@pytest.mark.parametrize("template", ["summary", "summary-short", "summary-topic"])
def test_a_summary_is_adacads(chat_llm, template):
    topic = "the mill" if template == "summary-topic" else None
    request = Request(context=ASKED["context"], template=template, topic=topic, max_tokens=12, trace=True)
    auto, adacad = (chat_llm.generate(request, method=method) for method in ("auto", "adacad"))
    assert auto.token_ids == adacad.token_ids
    assert [step.weight for step in auto.trace] == pytest.approx([step.weight for step in adacad.trace])


@pytest.mark.parametrize("context", ["工厂在1902年关闭。", "Завод закрыт в 1902 году."])
def test_a_script_that_the_tokenizer_spells_out_gets_adacads_answer(chat_llm, context):
    request = Request(context[:4] + "?", context=context, max_tokens=12, trace=True)
    auto, adacad = (chat_llm.generate(request, method=method) for method in ("auto", "adacad"))
    assert auto.token_ids == adacad.token_ids
    assert [step.weight for step in auto.trace] == pytest.approx([step.weight for step in adacad.trace])


@pytest.mark.parametrize(("pieces", "has_facts"), [(["Завод", " закрыт"], True), ([*"Завод закрыт"], False)])
def test_it_is_the_tokens_that_decide_and_not_the_script(pieces, has_facts):
    opening = Opening([range(len(pieces)), []], pieces.__getitem__, asked=Asked("Когда?", chat=True))
    assert bool(read_evidence(opening).fits) == has_facts


def test_a_rule_that_observes_for_itself_may_call_autos(chat_llm):
    @dataclass(frozen=True, kw_only=True)
    class Wrapper(ContextContrast):
        name = "wrapper"

        def opening_state(self, opening):
            return Auto().opening_state(opening)

        def observe(self, step):
            return {"best": step.logprobs[0].argmax(-1)}

        def rule(self, step):
            return Auto().rule(step)

    wrapped, plain = (
        chat_llm.generate(**ASKED, method=method, max_tokens=8) for method in (Wrapper(), "auto")
    )
    assert wrapped.token_ids == plain.token_ids


def test_a_long_answer_and_an_empty_question_get_no_bonus():
    assert lifts(["."] * (OPENING_TOKENS - 1))[" Cats"] > 0
    assert (
        set(lifts(["."] * OPENING_TOKENS).values())
        == set(lifts([" The"], question=[" The", "?"]).values())
        == {0}
    )


ASKED = {"question": "When did the mill close?", "context": "Cats purr. The mill closed in 1902, in 1902."}


def test_drafts_batches_and_scoring_follow_the_slow_path(kit, chat_llm):
    slow = LLM(kit.model, tiny.byte_tokenizer(tiny.CHAT_TEMPLATE), runner="stock", speculation=False)
    requests = [Request(**ASKED, method="auto", beams=beams, max_tokens=40) for beams in (1, 2)]
    assert chat_llm.generate(requests) == [slow.generate(request) for request in requests]
    assert (
        chat_llm.generate(**ASKED, method="auto:facts=false", max_tokens=40).token_ids
        != slow.generate(requests[0]).token_ids
    )

    scored = Request(**ASKED), ["In 1902."]
    assert chat_llm.score(*scored, method="auto") == pytest.approx(
        slow.score(*scored, method="auto"), abs=1e-3
    )


def opening_state_for(llm, request):
    (planned,) = llm._dispatcher.planner.plan_generation(request)
    prompts = [branch.prompt for branch in planned.plan.branches]
    return Auto().opening_state(Opening(prompts, planned.spec.texts.name, asked=planned.spec.asked))


OFFICE = "Parking costs nine euros. Priya leads the audit."
WHO = "Who leads the audit?"


@pytest.mark.parametrize(
    "fields",
    [
        {"question": WHO, "context": OFFICE},
        {"question": WHO, "context": OFFICE, "template": "Question: {question}\n{context}\nReply briefly."},
        {"context": OFFICE, "template": "{context}\n" + WHO},
        {"question": f"Summarize the document. {WHO}", "context": OFFICE},
        {
            "messages": [
                {"role": "system", "content": f"<context>{OFFICE}</context>"},
                {"role": "user", "content": "What does parking cost?"},
                {"role": "assistant", "content": "Parking costs nine euros, says Priya."},
                {"role": "user", "content": WHO},
            ]
        },
    ],
)
def test_the_question_is_what_the_user_last_asked_wherever_it_stands(chat_llm, fields):
    evidence = opening_state_for(chat_llm, Request(**fields, method="auto")).evidence
    assert (evidence.fits["priya"], evidence.fits["nine"], evidence.is_for_summary) == (1, 0, False)


@pytest.mark.parametrize(
    ("question", "is_off_topic"), [("Who is the CEO?", False), ("Why do tides turn?", True)]
)
def test_a_system_prompt_does_not_make_a_short_question_off_topic(chat_llm, question, is_off_topic):
    messages = [{"role": "system", "content": "Please be helpful."}, {"role": "user", "content": question}]
    request = Request(messages=messages, context="The CEO is Priya Raman.", method="auto")
    assert opening_state_for(chat_llm, request).off_topic == is_off_topic


def test_what_version_1_stored_as_auto_keeps_its_one_rule():
    released = with_released_defaults(Auto(alpha=1), sampling=False)
    assert (str(released), released_spec(released)) == ("auto:alpha=1,facts=false", "auto:alpha=1")
