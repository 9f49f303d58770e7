import csv
import json

import pytest
from evaluating import by_system, script_answers
from files import read_lines, write_lines
from mock_judge import mock_endpoint
from openpyxl import load_workbook
from serving import running

pytestmark = pytest.mark.slow

QUESTION = "Where does the old river flow?"
ANSWERS = {
    "plain": [
        "Rome is old.",
        "Ann knows this well, and Rome is north.",
        "Der Fluss fließt nach Norden.",
        "=1+1",
        "Odd one",
    ],
    "cad": ["Rome is north. Ann is south.", "Ann", "It flows to the far north.\x0b", "", "Odd two"],
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def evaluate(cli, kit, tmp_path, out, monkeypatch):
    script_answers(monkeypatch, ANSWERS)
    # Plots take most of an evaluation's time here.
    monkeypatch.setattr("counterpoint.evaluation.report.draw_all", lambda *_: [])
    data = write_lines(tmp_path / "long.jsonl", [{"question": QUESTION, "context": "Rome is north."}] * 5)
    flags = "--model", kit.folder, "--method", "plain", "--method", "cad", "--output", out
    return lambda measure, *more: cli("eval", data, *flags, "--measure", measure, *more)


def judged(url):
    return "--judge-url", url, "--judge-model", "mock"


def test_both_orders_retries_caching_and_unreadable_replies(evaluate, out, monkeypatch):
    failures = [429, 500]

    def respond(instruction, material):
        assert "Prefer {long} ones." in instruction
        assert material["question"] == QUESTION
        first, second = material["answer_a"], material["answer_b"]
        if failures:
            return failures.pop()
        if first == "Odd one":
            return "I cannot say."
        return json.dumps({"winner": "A" if "" in (first, second) or len(first) > len(second) else "B"})

    monkeypatch.setenv("OPENAI_API_KEY", "not for this host")
    monkeypatch.setenv("COUNTERPOINT_JUDGE_KEY", "secret")
    with mock_endpoint(respond) as (url, calls):
        flags = *judged(url), "--rubric", "Prefer {long} ones.", "--judge-workers", 1
        result = evaluate("judge", *flags)
        assert [call.headers["Authorization"] for call in calls] == ["Bearer secret"] * 12
        evaluate("judge", *flags)
        assert len(calls) == 12
    cad = by_system(out)["cad"]
    shares = [cad["diagnostics"][f"judge_{name}"] for name in ("win", "tie", "loss", "order_mattered")]
    assert shares == [0.25, 0.25, 0.5, 0.25]
    assert (cad["metrics"]["judge_preference"], cad["differences"]["judge_preference"]["value"]) == (
        0.375,
        -0.125,
    )
    assert (cad["unparsed"], cad["intervals"]["judge_tie"]["rows"]) == ({"judge": 1}, 4)
    assert "1 of the judge's replies" in result.err


@pytest.mark.slow
def test_a_real_local_judge_has_every_pair_judged_or_counted_as_unreadable(evaluate, out, tmp_path):
    with running(tmp_path / "log", "HuggingFaceTB/SmolLM2-135M-Instruct", "--max-tokens", 32) as server:
        flags = "--judge-url", f"{server.url}/v1", "--judge-model", "tiny", "--judge-schema"
        for _ in range(2):
            assert evaluate("judge", *flags).status == 0
            assert server.metric("requests_total", outcome="finished") == 10
    cad = by_system(out)["cad"]
    judged_pairs = cad["intervals"].get("judge_tie", {}).get("rows", 0)
    assert 2 * (5 - judged_pairs) >= cad["unparsed"].get("judge", 0) >= 5 - judged_pairs


def test_facts_and_entities(evaluate, out):
    def respond(instruction, material):
        if "fact" in material:
            return json.dumps({"supported": material["fact"] in material["source"]})
        if material["text"].startswith("Odd"):
            return "?"
        if '"facts"' in instruction:
            return json.dumps({"facts": material["text"].split(". ")})
        return json.dumps({"entities": [name for name in ("Rome", "Ann") if name in material["text"]]})

    with mock_endpoint(respond) as (url, _):
        assert evaluate("facts,entities", *judged(url)).status == 0
    cad = by_system(out)["cad"]
    assert cad["metrics"] == {"fact_support": 0.5 / 4}
    assert cad["diagnostics"] == {"facts": 1, "entities": 0.75, "entity_overlap": 0.5}
    assert cad["unparsed"] == {"facts": 1, "entities": 1}


def test_a_failing_endpoint_is_an_error_and_no_tie(evaluate, out):
    with mock_endpoint(lambda *_: 401) as (url, _):
        result = evaluate("judge", *judged(url))
    assert (result.status, f"The judge at {url} failed" in result.err, (out / "results.json").exists()) == (
        1,
        True,
        False,
    )


def test_the_share_in_the_questions_language(evaluate, out):
    evaluate("language")
    rows = read_lines(out / "rows.jsonl")
    assert [rows[2]["systems"][name]["scores"]["same_language"] for name in ANSWERS] == [0, 1]
    assert rows[3]["systems"]["cad"]["scores"]["same_language"] == 0


def test_a_sheet_is_blind_and_its_text_stays_text(cli, evaluate, out, tmp_path):
    evaluate("language")
    for name in ("a.xlsx", "a.csv"):
        assert cli("sheet", out, "--output", tmp_path / name).status == 0
    cells = [cell for row in load_workbook(tmp_path / "a.xlsx").active.rows for cell in row if cell.value]
    assert [cell.data_type for cell in cells if cell.value == "=1+1"] == ["s"]
    assert not any("plain" in cell.value or cell.value == "cad" for cell in cells)
    rows = list(csv.DictReader((tmp_path / "a.csv").open(encoding="utf-8-sig")))
    assert "'=1+1" in [row[side] for row in rows for side in ("answer_a", "answer_b")]
    assert {row["answer_a"] in ANSWERS["plain"] for row in rows} == {True, False}
    assert "must be a new" in cli("sheet", out, "--output", tmp_path / "a.csv").err


def test_filled_sheets_are_read_back_by_majority(cli, evaluate, out, tmp_path):
    evaluate("language")
    cli("sheet", out, "--output", tmp_path / "blank.csv")
    rows = list(csv.DictReader((tmp_path / "blank.csv").open(encoding="utf-8-sig")))
    votes = ["wwwtw", "wwllt", "wlll "]

    def mark(row, vote):
        ours = "A" if row["answer_a"] in [text.strip() for text in ANSWERS["cad"]] else "b"
        return {"w": ours, "l": {"A": "B", "b": "a"}[ours], "t": "Tie ", " ": ""}[vote]

    sheets = [tmp_path / f"{number}.csv" for number in range(3)]
    for path, ballot in zip(sheets, votes, strict=True):
        lines = [f"{mark(row, vote)};{row['item']}" for row, vote in zip(rows, ballot, strict=True)]
        path.write_text("\n".join(["My ratings", "Better;Item", *reversed(lines)]))
    result = cli("ratings", out, *sheets)
    record = json.loads((out / "ratings.json").read_text())
    (entry,) = record["results"]
    assert [entry[name]["value"] for name in ("win", "tie", "loss")] == [0.4, 0.2, 0.4]
    assert (entry["split"], record["agreement"]["value"]) == (1, pytest.approx(0.4))
    assert "no clear difference" in result.out
    sheets[0].write_text(f"item,better\n{rows[0]['item']},left\n")
    assert "line 2: better is 'left'" in cli("ratings", out, *sheets).err


def test_two_wins_are_no_clear_preference(evaluate, out):
    def respond(_, material):
        return "A" if material["answer_a"] in ANSWERS["cad"] else "B"

    with mock_endpoint(respond) as (url, _):
        evaluate("judge", *judged(url), "--limit", 2)
    plain, cad = by_system(out).values()
    lead = cad["differences"]["judge_preference"]
    assert (lead["value"], lead["verdict"]) == (0.5, "no clear difference")
    assert lead["low"] == pytest.approx((0.5 - 1.959964 * (0.75 / 4) ** 0.5) / 2)
    assert plain["intervals"]["judge_preference"] == {"value": 0.5, "low": 0.5, "high": 0.5, "rows": 2}


def test_a_pair_is_one_item_on_whichever_side_it_was_shown(cli, evaluate, out, tmp_path):
    evaluate("language")
    sheets = [tmp_path / f"{seed}.csv" for seed in range(3)]
    for seed, path in enumerate(sheets):
        cli("sheet", out, "--output", path, "--seed", seed)
        rows = list(csv.DictReader(path.open(encoding="utf-8-sig")))
        ours = [text.strip() for text in ANSWERS["cad"]]
        marks = [(row["item"], "AB"[(row["answer_a"] in ours) == ("Ann" in row.values())]) for row in rows]
        path.write_text("item,better\n" + "".join(f"{item},{mark}\n" for item, mark in marks))
    assert cli("ratings", out, *sheets).status == 0
    record = json.loads((out / "ratings.json").read_text())
    assert (record["results"][0]["items"], record["results"][0]["win"]["value"]) == (5, 0.8)
    assert (record["agreement"]["value"], record["agreement"]["low"]) == (1, pytest.approx(0.5655, abs=1e-4))
    assert (record["kappa"]["value"], record["kappa"]["low"] < 0.5) == (1, True)
    sheets[0].write_text(f"item,better,Better\n{marks[0][0]},A,B\n")
    assert "two columns named better" in cli("ratings", out, *sheets).err


def test_a_sheet_holds_characters_that_xml_cannot(cli, evaluate, out, tmp_path, monkeypatch):
    script_answers(monkeypatch, {"plain": ["a\uffff"] * 5, "cad": ["a\ufffe"] * 5})
    evaluate("diversity")
    assert cli("sheet", out, "--output", tmp_path / "a.xlsx").status == 0
    assert load_workbook(tmp_path / "a.xlsx").active["D2"].value == "a\ufffd"


@pytest.mark.slow
def test_a_schema_makes_even_a_random_judge_readable(evaluate, out, server):
    flags = ["--judge-url", f"{server.url}/v1", "--judge-model", "gpt-3.5-turbo", "--limit", 1]
    assert evaluate("judge", *flags).status == 0
    assert by_system(out)["cad"]["unparsed"] == {"judge": 2}
    assert evaluate("judge", *flags, "--judge-schema").status == 0
    assert by_system(out)["cad"]["unparsed"] == {"judge": 0}


@pytest.mark.parametrize("mark", [1, 0, "=A1"])
def test_a_mark_that_is_not_text_is_not_taken_for_no_rating(cli, evaluate, out, tmp_path, mark):
    evaluate("language")
    cli("sheet", out, "--output", tmp_path / "a.xlsx")
    book = load_workbook(tmp_path / "a.xlsx")
    book.active["F2"], book.active["F3"] = "A", mark
    book.save(tmp_path / "a.xlsx")
    result = cli("ratings", out, tmp_path / "a.xlsx")
    assert (result.status, "row 3: better" in result.err) == (2, True)
