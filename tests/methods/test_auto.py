"""`auto`'s own promises. Its formula is held to the reference with every other method's."""

import math
import re

import pytest
import torch
from cases import CONTEXT, QUESTION, qa_prompt

from counterpoint import Auto
from counterpoint.errors import CounterpointWarning
from counterpoint.methods import Opening
from counterpoint.methods.apply import apply_method
from counterpoint.methods.evidence import TEMPLATE_STEMS
from counterpoint.prompts.templates import TEMPLATES

TEXTS = ["<eos>", ".\n", " Orl", "orl", " the", ",", " Nile"]
EOS, LINE_END, NAME, RESPELT, ARTICLE, COMMA, OTHER = range(len(TEXTS))
OPENING = Opening([[NAME, ARTICLE, COMMA], [ARTICLE]], TEXTS.__getitem__)
EVEN = [1 / len(TEXTS)] * len(TEXTS)
SKEWED = [0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.94]


def judge(context, bare, state=None, **settings):
    method = Auto()
    logits = [torch.tensor([shares]).log() for shares in (context, bare)]
    states = [state or method.opening_state(OPENING)]
    return apply_method(method, logits, vocabulary_size=len(TEXTS), states=states, eos=(EOS,), **settings)


@pytest.fixture
def convinced():
    return judge(EVEN, SKEWED).state(0)


def test_a_word_of_the_context_gains_in_any_case_and_spacing_once_the_context_has_mattered(convinced):
    def gains(state):
        return (judge(EVEN, EVEN, state).scores[0] - math.log(EVEN[0])).tolist()[NAME:]

    assert gains(None) == pytest.approx([0] * 5, abs=1e-5)
    assert gains(convinced) == pytest.approx([2, 2, 0, 0, 0], abs=1e-5)


@pytest.mark.parametrize("ending", [EOS, LINE_END])
def test_the_main_branch_decides_when_to_stop(convinced, ending):
    def shares(stop, word):
        return [{ending: stop, NAME: word}.get(token, (1 - stop - word) / 5) for token in range(len(TEXTS))]

    assert judge(shares(0.5, 0.4), shares(0.9, 0.001), convinced).scores.argmax() == ending
    assert judge(shares(0.4, 0.5), shares(0.001, 0.9), convinced).scores.argmax() == NAME
    assert judge(shares(0.5, 0.4), shares(0.9, 0.001)).scores.argmax() == NAME, "nothing is written yet"


def test_a_banned_word_does_not_lift_the_endings(convinced):
    context = [0.01, 0.2, 0.4, 0.01, 0.01, 0.36, 0.01]
    bare = [0.01, 0.2, 0.0001, 0.01, 0.01, 0.36, 0.4099]
    assert judge(context, bare, convinced, banned=[[NAME]]).scores.argmax() == COMMA


@pytest.mark.parametrize(
    ("template", "question", "context", "doubted"),
    [
        ("qa", "Who painted the chapel?", "Bees make honey.", True),
        ("qa", "Who painted the chapel?", "Using the above, answer: who made the hive?", True),
        ("qa", "Who painted the chapel?", "Its PAINTER is unknown.", False),
        ("qa", "Кто расписал капеллу?", "Пчёлы делают мёд.", True),
        ("qa", "Кто расписал капеллу?", "Капелла стоит в Риме.", False),
        ("qa", "Who painted the chapel?", "Капеллу расписал Микеланджело.", False),
        ("qa", "Кто расписал капеллу?", "Michelangelo painted the chapel.", False),
        ("qa", "这座教堂的壁画是谁画的", "米开朗基罗画了教堂的壁画", False),
        ("qa", "この礼拝堂を描いたのは誰ですか", "ミケランジェロが礼拝堂を描いた", False),
        ("qa", "ใครวาดภาพในโบสถ์", "มีเกลันเจโลวาดภาพในโบสถ์", False),
        ("qa", "Who painted the chapel?", "\ufffd" * 30, False),
        ("qa", "Who is it?", "Bees make honey.", False),
        ("summary", "", "Bees make honey.", False),
        ("summary-short", "", "Bees make honey.", False),
    ],
)
def test_a_context_on_another_topic_needs_more_conflict_to_count(template, question, context, doubted):
    prompts = [TEMPLATES[template].fill({"question": question, "context": text}) for text in (context, "N/A")]
    state = Auto().opening_state(Opening([list(map(ord, prompt)) for prompt in prompts], chr))
    mild = [0.4, *[0.1] * 6]
    assert bool(judge(EVEN, mild, state).ruling.weight == 0) == doubted
    assert judge(EVEN, SKEWED, state).ruling.weight == judge(EVEN, SKEWED).ruling.weight


def test_the_stems_that_name_no_topic_are_those_of_the_templates():
    wording = " ".join(template.with_context for template in TEMPLATES.values())
    assert set(re.findall(r"\b\w{5}", wording.lower())) == TEMPLATE_STEMS


def test_a_contrast_prompt_is_taken_as_it_is(llm):
    options = {"method": "auto", "max_tokens": 12, "ignore_eos": True}
    asked = llm.generate(QUESTION, context=CONTEXT, **options).token_ids
    assert llm.generate(prompt=qa_prompt(), contrast_prompt=qa_prompt("N/A"), **options).token_ids == asked
    assert llm.generate(prompt=qa_prompt(), contrast_prompt="Why?", **options).token_ids != asked


def test_it_combines_with_lgcd(kit, llm):
    options = {"context": CONTEXT, "max_tokens": 12, "ignore_eos": True}
    with pytest.warns(CounterpointWarning, match="gate"):
        both = llm.generate(QUESTION, method=kit.spec("auto + lgcd:adapter={adapter},threshold=0"), **options)
    assert both.token_ids == llm.generate(QUESTION, method="auto", **options).token_ids
