"""`eval` into a folder that an earlier command wrote."""

import json
import shutil
from pathlib import Path

import pytest
from evaluating import by_system, script_answers
from files import questions, read_lines, write_lines

from counterpoint.evaluation import systems

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[1] / "release" / "927721e"
RIGHT = ["Ann", "Bob", "Cyd", "Ann", "Bob"]


@pytest.fixture
def scripted(monkeypatch):
    script_answers(monkeypatch, {"plain": ["Ann"] * 5, "cad": RIGHT, "arr": ["no"] * 5})


def tables(folder):
    entries = json.loads((folder / "results.json").read_text())["results"]
    return {(entry["dataset"], entry["system"]): entry["metrics"].get("match") for entry in entries}


def test_another_method_joins_the_comparison(evaluate, data, out, scripted):
    evaluate(methods=["plain"])
    evaluate(methods=["cad"])
    assert tables(out) == {("data", "plain"): 0.5, ("data", "cad"): 1}
    assert by_system(out)["cad"]["differences"]["match"]["value"] == 0.5

    write_lines(data, [row | {"answers": ["Ann"]} for row in questions(4)])
    evaluate("--baseline", "cad", methods=["arr"])
    assert tables(out) == {("data", "plain"): 1, ("data", "cad"): 0.5, ("data", "arr"): 0}
    assert by_system(out)["arr"]["differences"]["match"]["value"] == -0.5


def test_another_file_keeps_the_earlier_table_even_if_its_file_is_gone(
    cli, kit, evaluate, data, out, scripted
):
    evaluate("--group-by", "id")
    before = by_system(out)["cad"]
    other = write_lines(data.with_name("other.jsonl"), questions(2))
    data.unlink()
    assert cli("eval", other, "--model", kit.folder, "--method", "cad", "--output", out).status == 0
    assert tables(out) == {("data", "plain"): 0.5, ("data", "cad"): 1, ("other", "cad"): 1}
    assert by_system(out, "data")["cad"] == before | {"earlier": True, "replaced": False}
    assert [row["dataset"] for row in read_lines(out / "rows.jsonl")] == ["data"] * 4 + ["other"] * 2
    assert "Where the systems disagree on data" in (out / "report.html").read_text()


def test_more_rows_or_an_edited_one_replace_the_table(evaluate, data, out, scripted):
    evaluate("--limit", 3)
    evaluate()
    write_lines(data, [*questions(3), questions(4)[3] | {"question": "Edited?"}])
    evaluate()
    assert list(tables(out)) == [("data", "plain"), ("data", "cad")]


def test_other_rows_under_the_same_name_do_not(evaluate, out, scripted):
    evaluate("--limit", 2, methods=["plain"])
    for _ in range(2):
        evaluate("--skip", 2, methods=["plain"])
        assert list(tables(out)) == [("data (earlier)", "plain"), ("data", "plain")]
    evaluate(methods=["plain"])
    assert list(tables(out)) == [("data", "plain")]


def test_an_earlier_system_is_named_by_what_sets_it_apart(evaluate, kit, out, scripted):
    evaluate("--no-context", methods=["plain"])
    evaluate("--model", kit.base_folder, methods=["plain"])
    evaluate("--max-tokens", 9, methods=["plain"])
    assert list(by_system(out)) == [
        "plain (max_tokens=default, no_context=True)",
        f"plain (max_tokens=default, model={kit.base_folder})",
        "plain",
    ]
    assert {entry["baseline"] for entry in by_system(out).values()} == {"plain"}


def test_an_earlier_failure_does_not_fail_a_later_command(cli, kit, evaluate, data, out, scripted):
    write_lines(data, [*questions(2), "{"])
    evaluate(status=1)
    other = write_lines(data.with_name("other.jsonl"), questions(2))
    assert cli("eval", other, "--model", kit.folder, "--method", "cad", "--output", out).status == 0


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A folder in format 1, with plain, adacad and cd on questions.csv."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    return Path("evaluation")


def test_a_format_1_folder_is_scored_again_under_names_that_say_what_ran(cli, released, monkeypatch):
    monkeypatch.setattr(systems, "LLM", None)
    for method in ("adacad", "cd:amateur=./base"):
        result = cli("eval", "questions.csv", "--model", "./model", "--method", method, "--output", released)
        assert result.status == 0, result.err
        assert "An earlier release began this folder" in result.out
        found = by_system(released)
        assert set(found) == {"plain", "adacad", "cd:amateur=./base,amateur_temperature=1,amateur_window=all"}
        assert all(list(entry["metrics"]) == ["match", "exact", "f1"] for entry in found.values())


def test_a_format_1_table_that_is_not_scored_again_has_the_papers_names(cli, released):
    other = write_lines(Path("other.jsonl"), questions(1))
    assert cli("eval", other, "--model", "./model", "--method", "plain", "--output", released).status == 0
    earlier = by_system(released, "questions")
    assert len(earlier) == 3
    assert list(earlier["adacad"]["differences"])[-3:] == ["substring", "squad_exact", "squad_f1"]
    assert by_system(released, "other")["plain"]["diagnostics"]["answer_tokens"] == 32


def test_a_format_1_folder_goes_on_with_that_releases_keys_and_samples(cli, released):
    """The expected values are what the release wrote for the same command."""
    Path("begun").mkdir()
    shutil.copy(released / "evaluation.json", "begun")
    row = {"question": "Sky?", "context": "Blue.", "choices": ["red", "blue"], "answer": "B"}
    files = write_lines(Path("choice.jsonl"), [row]), "questions.csv"
    flags = "--model", "./model", "--method", "cad", "--temperature", 1, "--limit", 1, "--output", "begun"
    assert cli("eval", *files, *flags).status == 0

    (scored,) = read_lines(Path("begun/predictions/choice/cad-b497baf3c3.jsonl"))
    (sampled,) = read_lines(Path("begun/predictions/questions/cad-b22d87ecaa.jsonl"))
    assert (scored["key"], sampled["key"]) == ("cf83c3ff6bc35f37", "eaa0f9f298c909af")
    assert (sampled["token_ids"][:6], len(sampled["token_ids"])) == ([142, 119, 223, 142, 104, 263], 32)
    assert list(by_system(Path("begun"))) == ["cad:plausibility=0"]


def test_another_method_keeps_the_figures_of_a_measure_that_it_does_not_name(evaluate, out, scripted):
    evaluate("--measure", "match,rouge", methods=["plain"])
    before = by_system(out)["plain"]["metrics"]
    evaluate(methods=["cad"])
    assert by_system(out, "data (earlier)")["plain"]["metrics"] == before
    assert list(by_system(out, "data")) == ["plain", "cad"]
    evaluate(methods=["arr"])
    assert {dataset for dataset, _ in tables(out)} == {"data (earlier)", "data"}
