"""`eval` sets LGCD against its control with no flag."""

import pytest
from evaluating import by_system, script_answers
from files import write_lines


def right(count):
    return ["yes"] * count + ["no"] * (40 - count)


@pytest.fixture
def recall(kit, data):
    write_lines(data, [{"question": f"{index}?", "answers": ["yes"]} for index in range(40)])
    return f"lgcd:adapter={kit.adapter_folder}"


@pytest.mark.parametrize(
    ("control", "sentence"),
    [(10, "+50.0 points"), (10, "so the base helps."), (30, "not shown to help."), (40, "does harm.")],
)
def test_the_verdict_says_whether_the_base_earned_the_gain(evaluate, recall, monkeypatch, control, sentence):
    script_answers(monkeypatch, {"plain": right(5), recall: right(30), "lgcd:base=self": right(control)})
    shown = evaluate(methods=["plain", recall]).out
    opening = shown.splitlines()[0]
    assert f"{recall} is better than plain." in opening
    assert sentence in opening.partition("Against its control")[2]
    assert shown.count("Against its control") == 1
    assert "less its control" in shown


def test_each_setting_has_its_own_control_and_keeps_it_in_a_used_folder(evaluate, recall, out, monkeypatch):
    counts = {"plain": 0, recall: 30, "lgcd:base=self": 10}
    counts |= {f"{recall},threshold=0.5": 24, "lgcd:base=self,threshold=0.5": 20}
    script_answers(monkeypatch, {spec: right(count) for spec, count in counts.items()})
    evaluate(methods=["plain", recall])
    evaluate(methods=["plain", f"{recall},threshold=0.5"])
    gains = {
        name: entry["against_control"]["match"]["value"]
        for name, entry in by_system(out).items()
        if entry["against_control"]
    }
    assert gains == {recall: 0.5, f"{recall},threshold=0.5": 0.1}


def test_scores_that_are_no_likelihoods_get_no_verdict_against_the_control(evaluate, recall, data, out):
    write_lines(data, [{"text": text} for text in ("One river.", "Two old mills.", "North.")])
    evaluate(methods=[recall])
    assert by_system(out)[recall]["against_control"]["bits_per_byte"]["verdict"] == "no verdict"
