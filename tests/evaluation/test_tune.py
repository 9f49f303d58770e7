"""`tune`: the race on made-up scores, and the whole on a tiny model whose best method is known."""

import json
import math
import random

import pytest
from files import questions, write_lines

import counterpoint
from counterpoint import CAD, CounterpointWarning, InputError
from counterpoint.evaluation.tuning import race
from counterpoint.evaluation.tuning.candidates import candidates

QUICK = {"max_tokens": 4, "template": "{context} {question} ‖ {question}", "device": "cpu"}


def test_only_the_options_left_unset_are_searched():
    assert candidates(["cad:alpha=1", CAD(alpha=2), "arr", "plain"]) == [
        "plain", "cad", "cad:plausibility=0.1", "cad:alpha=2", "arr",
    ]  # fmt: skip
    both = candidates(['adacad:floor=0.3 + lgcd:adapter="a, b"'])
    assert len(both) == 8
    assert both[-1] == 'adacad:floor=0.3 + lgcd:adapter="a, b",threshold=adaptive'


def coins(rates, seed, asked=None):
    chance = random.Random(seed)

    def trial(specs, rows):
        if asked is not None:
            asked.extend((spec, row) for spec in specs for row in rows)
        return {spec: [float(chance.random() < rates[spec]) for _ in rows] for spec in specs}

    return trial


def test_the_race_finds_the_best_with_a_part_of_the_work():
    rates, asked = {"plain": 0.3} | {f"m{index}": 0.3 for index in range(15)} | {"best": 0.7}, []
    standings = race.standings_of(race.search(list(rates), range(256), coins(rates, 0, asked), math.inf))
    assert (standings[0].spec, standings[0].questions) == ("best", 256)
    assert len(asked) < 0.45 * 256 * len(rates)


def clear_gains(specs, trial):
    gains = race.tested_gains(race.search(specs, range(150), trial, math.inf))
    return [spec for spec, gain in gains.items() if gain.sign > 0]


def test_the_luckiest_of_equal_candidates_is_seldom_chosen():
    rates = dict.fromkeys(["plain", *"abcdefghijklmno"], 0.5)
    assert sum(bool(clear_gains(list(rates), coins(rates, seed))) for seed in range(200)) <= 10


def test_a_gain_of_nine_points_is_mostly_found_in_150_rows():
    """As on real rows, the favourite mends 13% of them and spoils 4%."""
    specs = ["plain", "favourite", *"abcdefghijklmn"]

    def trial_with(seed):
        chance = random.Random(seed)

        def trial(running, rows):
            plain = [float(row % 2) for row in rows]
            flips = {spec: (0.26, 0.08) if spec == "favourite" else (0.1, 0.1) for spec in running[1:]}
            changed = {
                spec: [1 - score if chance.random() < rates[int(score)] else score for score in plain]
                for spec, rates in flips.items()
            }
            return {"plain": plain} | changed

        return trial

    assert sum("favourite" in clear_gains(specs, trial_with(seed)) for seed in range(100)) >= 70


def test_no_round_starts_that_would_pass_the_deadline(monkeypatch):
    asked = []
    monkeypatch.setattr(race.time, "monotonic", lambda: len(asked))
    trial = coins({"plain": 0.5, "a": 0.5}, 0, asked)
    assert len(race.search(["plain", "a"], range(999), trial, deadline=100)["a"]) == 48
    assert len(race.search(["plain", "a"], range(999), trial, deadline=0)["a"]) == 16


@pytest.fixture(scope="module")
def labelled(llm):
    """Rows whose right answers are what a method wrote."""

    def rows(method):
        asked = [counterpoint.Request(f"{index}?", context=f"It is {index * 7}.") for index in range(40)]
        options = {"max_tokens": 4, "template": QUICK["template"], "first_line": True}
        written = llm.generate(asked, method=method, **options)
        pairs = zip(asked, written, strict=True)
        return [
            {"question": item.question, "context": item.context, "answers": [done.text]}
            for item, done in pairs
            if any(map(str.isalnum, done.text))
        ]

    return rows


def test_it_prints_the_method_that_wrote_the_answers(cli, kit, labelled, tmp_path):
    file = write_lines(tmp_path / "rows.jsonl", labelled("cad:alpha=0.5"))
    flags = ["--max-tokens", 4, "--template", QUICK["template"], "--metric", "exact"]
    result = cli("tune", file, "--model", kit.folder, "--method", "cad:plausibility=0", *flags)
    assert (result.status, result.out.splitlines()[-2:]) == (
        0,
        ["Use this method:", "cad:plausibility=0,alpha=0.5"],
    )


def test_it_says_plain_if_nothing_is_better_and_counts_each_question_once(kit, labelled, tmp_path):
    rows = labelled("plain")
    odd = [{"question": "No answer?", "context": "C"}, rows[0] | {"context": "Long. " * 900}]
    file = write_lines(tmp_path / "rows.jsonl", [*rows, *rows[:9], *odd])
    with pytest.warns(CounterpointWarning) as warned:
        result = counterpoint.tune(file, kit.folder, methods="cad:alpha=2", **QUICK)
    assert [str(item.message)[:17] for item in warned] == ["1 rows cannot run", "1 rows failed, an"]
    assert (result.method, result.plain_score, result.out_of_time) == ("plain", 1, False)
    assert result.gain.high < 0
    assert result.gain.rows == len(rows)


def test_lgcds_threshold_is_searched_on_multiple_choice(cli, kit, tmp_path):
    rows = [
        {"question": "Which?", "context": f"{index}", "choices": ["a", "b"], "answer": "ab"[index % 2]}
        for index in range(40)
    ]
    flags = ["--model", kit.folder, "--answer-is", "text", "--no-context", "--minutes", 1e-6, "--json"]
    command = ["tune", write_lines(tmp_path / "rows.jsonl", rows), *flags]
    assert "--method lgcd:base=MODEL" in cli(*command).err
    result = cli(*command, "--method", f"lgcd:adapter={kit.adapter_folder}")
    found = json.loads(result.out)
    assert (found["metric"], found["gain"]["rows"], found["out_of_time"]) == ("accuracy", 16, True)
    assert sum("threshold" in item["spec"] for item in found["standings"]) == 6
    assert "More --minutes" in result.err


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (questions(19), {}, "20 different questions"),
        ([{"prompt": "Once"}], {}, "Add an answer column"),
        (questions(20), {"metric": "accuracy"}, "Use match, exact, f1"),
        (questions(20), {"minutes": 0}, "minutes cannot be 0"),
        (questions(20), {"methods": ["plain"]}, "Name a method"),
        (questions(20), {"methods": ["cad:floor=1"]}, "has no option"),
        (questions(20), {"methods": [type("Own", (CAD,), {})()]}, "Own is not known"),
        (questions(20), {"systems": []}, "no setting 'systems'"),
        (questions(20), {"max_model_len": 9, "methods": ["arr"]}, "Every row that was tried failed"),
    ],
)
def test_refusals(kit, tmp_path, rows, arguments, message):
    with pytest.raises(InputError, match=message):
        counterpoint.tune(write_lines(tmp_path / "rows.jsonl", rows), kit.folder, **arguments)
