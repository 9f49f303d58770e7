"""Rules on given distributions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from counterpoint import DoLa, InputError, parse_method
from counterpoint.methods import Opening, Setting
from counterpoint.methods.apply import apply_method

RULES = [
    "plain",
    "cad",
    "adacad:floor=0.1,plausibility=0.2",
    "confcd",
    "confcd:irrelevant=x",
    "coiecd",
    "arr",
    "auto",
    "cd:amateur=x,amateur_temperature=0.5",
    "cd:amateur=x,beta=0.5",
    "proxy:expert=x,anti=y",
    "lgcd:adapter=x,candidates=3",
    "lgcd:adapter=x,mix=0.5,candidates=3",
    "lgcd:adapter=x,threshold=adaptive,plausibility=0.1",
    "dola:layers=1",
]
WIDTH = 6
rows = st.lists(st.floats(-60, 60, width=32) | st.just(-math.inf), min_size=WIDTH, max_size=WIDTH).filter(
    lambda row: max(row[1:]) > -math.inf
)
# [three views, two rows, WIDTH]
views = st.lists(st.lists(rows, min_size=2, max_size=2), min_size=3, max_size=3).map(torch.tensor)


def judge(spec, logits, **settings):
    method = parse_method(spec)
    return apply_method(
        method,
        list(logits[: len(method.branches())]),
        vocabulary_size=logits.shape[-1],
        exits=list(logits[1:]),
        states=[method.opening_state(Opening([[]] * len(method.branches()), str))] * logits.shape[1],
        **settings,
    )


def from_probabilities(*branches):
    return torch.tensor(branches)[:, None].log()


@given(st.sampled_from(RULES), views, st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_every_row_keeps_a_finite_score_and_no_nan(spec, logits, dtype):
    scores = judge(spec, logits.to(dtype), banned=[[0], [0]], eos=(0,)).scores
    assert not scores.isnan().any()
    assert scores.amax(-1).isfinite().all()
    assert (scores[:, 0] == -math.inf).all()
    assert (scores[logits[0] == -math.inf] == -math.inf).all()


@given(st.sampled_from(RULES), views)
def test_no_row_affects_another(spec, logits):
    changed = logits.clone()
    changed[:, 1] = torch.arange(WIDTH)
    assert torch.equal(judge(spec, logits).scores[0], judge(spec, changed).scores[0])


NO_CONTRAST = [
    "cad:alpha=0",
    "cd:amateur=x,beta=0,plausibility=0",
    "proxy:expert=x,anti=y,alpha=0",
    "lgcd:adapter=x,beta=0",
    "lgcd:adapter=x,threshold=0",
]


@given(st.sampled_from(NO_CONTRAST), views)
def test_a_weight_of_zero_is_plain(spec, logits):
    assert torch.equal(judge(spec, logits).scores, judge("plain", logits).scores)


@given(st.sampled_from(["cad", "adacad", "confcd", "coiecd", "arr", "auto"]), views)
def test_a_context_that_changes_nothing_is_plain(spec, logits):
    assert torch.equal(judge(spec, logits[[0, 0, 0]]).scores, judge("plain", logits).scores)


def test_disjoint_distributions_give_adacad_the_weight_ln_2():
    verdict = judge("adacad", from_probabilities([1.0, 0.0], [0.0, 1.0]))
    assert float(verdict.ruling.weight) == pytest.approx(math.log(2))
    assert verdict.scores[0].softmax(-1).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("context", "bare", "expected", "as_cad"),
    [
        ([0.5, 0.3, 0.15, 0.05], [0.8, 0.05, 0.1, 0.05], [-1.163, 0.588, -1.492, -2.996], True),
        ([0.85, 0.09, 0.05, 0.01], [0.97, 0.001, 0.019, 0.01], [-0.163, -2.408, -2.996, -4.605], False),
    ],
)
def test_coiecd_worked_examples(context, bare, expected, as_cad):
    coiecd, cad = (judge(spec, from_probabilities(context, bare)).scores[0] for spec in ("coiecd", "cad"))
    assert coiecd.tolist() == pytest.approx(expected, abs=1e-3)
    assert bool(coiecd.argmax() == cad.argmax()) == as_cad


def test_weights_and_gates_are_computed_before_bans():
    logits = from_probabilities([0.95, 0.03, 0.02], [0.2, 0.1, 0.7])
    assert judge("adacad", logits, banned=[[0]]).ruling.weight == judge("adacad", logits).ruling.weight
    assert not judge("lgcd:adapter=x", logits, banned=[[0]]).ruling.gate


@pytest.mark.parametrize(
    ("spec", "setting", "expected"),
    [
        (None, Setting(12, tied_embeddings=True), "2,4"),
        (None, Setting(12, tied_embeddings=True, scoring=True), "6,8,10"),
        ("low", Setting(8), "0,2"),
        ("low", Setting(2, tied_embeddings=True), "1"),
        ("high", Setting(2), "1"),
        ("low", Setting(60), "0,2,4,6,8,10,12,14,16,18"),
        ("high", Setting(60), "40,42,44,46,48,50,52,54,56,58"),
        ("4, 2", Setting(12), "2,4"),
    ],
)
def test_dola_layers(spec, setting, expected):
    assert DoLa(layers=spec).prepare(setting).layers == expected


def test_dola_refuses_a_layer_that_is_not_there():
    with pytest.raises(InputError, match=r"layer 99.* 0 to 1"):
        DoLa(layers="99").prepare(Setting(2))


def test_under_mix_the_fine_tune_cannot_veto_a_token_of_which_the_base_is_sure():
    tuned, base = [0.5, 0.3, 0.15, 0.049, 0.0009, 0.0001], [0.04, 0.03, 0.01, 0.01, 0.01, 0.9]
    logits = torch.tensor([[tuned], [base]]).log()
    assert judge("lgcd:adapter=x", logits).scores.argmax() == 0
    mixed = judge("lgcd:adapter=x,mix=0.5,candidates=2", logits).scores.exp()
    assert mixed[0].tolist() == pytest.approx([0.27, 0, 0, 0, 0, 0.45005])
