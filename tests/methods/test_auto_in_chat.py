"""`auto`'s rule for chat models, which raises only the tokens that state a fact."""

import math

import pytest
import tiny
import torch

from counterpoint import LLM, Auto, Request
from counterpoint.methods import Opening
from counterpoint.methods.apply import apply_method
from counterpoint.methods.auto import OPENING_TOKENS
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
    " N/A",
    " Nile",
]
ID = {text: token for token, text in enumerate(TEXTS)}
CONTEXT = [" The", " mill", " closed", " in", " ", "1", "9", ".", " Cats", " purr", " ", "8", "."]
QUESTION = [" When", " closed", " The", " mill", "?"]
EVEN = torch.zeros(1, len(TEXTS))


def lifts(written, method=None, question=QUESTION):
    """What each token gains after `written`, where the branches agree but the context has mattered before."""
    method = method or Auto(margin=100, doubt=0)
    prompts = [[ID[text] for text in (*context, *question)] for context in (CONTEXT, [" N/A"])]
    state = method.opening_state(Opening(prompts, TEXTS.__getitem__, chat=True))
    for count, previous in enumerate(["?", *written]):
        bare = EVEN.index_fill(1, torch.tensor([ID[" Nile"]]), 9 * (count == 0))
        verdict = apply_method(
            method,
            [EVEN, bare],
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
    assert (found[" Cats"], found[" Nile"], found[" mill"], found[" in"], found["."]) == (2, 0, 0, 0, 0)
    assert (lifts([" in", " "])["1"], lifts([" in", " "])["8"]) == (2 + 3 + 1, 2 + 1)


def test_a_number_gains_only_while_it_spells_one_of_the_contexts():
    found = lifts([" ", "1"])
    assert (found["9"], found["8"], found["1"]) == (2 + 3 + 1, 0, 0)


def test_the_best_fact_gains_the_margin_at_most_and_none_at_the_start():
    found = lifts([" ", "1"], Auto(doubt=0))
    assert (found["9"], found["8"], found["."]) == (1, -5, 0)
    assert max(lifts([], Auto(doubt=0)).values()) == 0


def test_a_long_answer_and_a_summary_get_no_bonus():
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


def test_what_version_1_stored_as_auto_keeps_its_one_rule():
    released = with_released_defaults(Auto(alpha=1), sampling=False)
    assert (str(released), released_spec(released)) == ("auto:alpha=1,facts=false", "auto:alpha=1")
