"""The verdict that opens an evaluation, and what the report shows of single rows."""

import re
import time

import pytest
from evaluating import script_answers
from files import write_lines

from counterpoint.batch import progress
from counterpoint.evaluation.shading import END, shaded_parts


@pytest.fixture
def judge(cli, kit, tmp_path, monkeypatch):
    def evaluate(plain, cad, *flags):
        rows = [{"question": f"{index}?", "context": "C", "answers": ["yes"]} for index in range(len(plain))]
        script_answers(monkeypatch, {"plain": plain, "cad": cad})
        systems = ["--model", kit.folder, "--method", "plain", "--method", "cad"]
        return cli(
            "eval", write_lines(tmp_path / "rows.jsonl", rows), *systems, "--output", tmp_path / "out", *flags
        )

    return evaluate


def test_it_opens_with_the_gain_the_worst_harm_and_the_time(judge, tmp_path):
    answers = ["yes"] * 20 + ["no"] * 20, ["well then yes"] * 40
    opening = judge(*answers).out.splitlines()[0]
    assert opening.startswith("rows: cad is better than plain, but at a cost. Judged by match, +50.0 points")
    assert re.search(
        r"The worst harm is to exact, -50.0 points \(.*\)\. A row takes [\d.]+ times as long.$", opening
    )
    for name in ("report.html", "summary.md"):
        assert "cad is better than plain, but at a cost." in (tmp_path / "out" / name).read_text()
    assert judge(*answers, "--decide-by", "exact").out.startswith(
        "rows: cad is worse than plain. Judged by exact"
    )
    assert "Use match, exact, f1" in judge(*answers, "--decide-by", "speed").err


def test_the_rows_that_it_asks_for_do_settle_it(judge):
    plain, cad = ["no"] * 6 + ["yes"] * 34, ["yes"] * 6 + ["no"] * 3 + ["yes"] * 31
    opening = judge(plain, cad).out.splitlines()[0]
    assert "too close to tell" in opening
    times = round(int(re.search(r"About (\d+) more rows", opening)[1]) / 40) + 1
    assert 7 <= times <= 10  # (2.8 * 0.47 / 0.075) ** 2 is 307 rows
    assert "cad is better than plain." in judge(plain * times, cad * times).out


def test_equal_systems_ask_for_no_rows(judge):
    assert "too small for any likely number of rows" in judge(["yes", "no"] * 5, ["yes", "no"] * 5).out


def test_the_report_names_failed_rows_and_has_one_scale(judge, tmp_path):
    judge(["yes", "no", "no"], ["yes", "yes", {"error": "It <broke>."}])
    page = (tmp_path / "out" / "report.html").read_text()
    assert re.search(r"Failed rows.*<td>3</td>\s*<td>cad</td>\s*<td>It &lt;broke&gt;.</td>", page, re.DOTALL)
    assert "match 100.0%" in page


def test_a_character_is_shaded_as_a_whole_and_no_end_token_is_spelled():
    def step(text, effect=0.0, instead=None):
        return {
            "text": text,
            "effect": effect,
            "token_id": 1,
            "plain_token_id": 2 if instead else 1,
            "plain_text": instead,
        }

    trace = [
        step("", 0.92, "\ufffd"),
        step(""),
        step("北", 0.08),
        step("!", 0.1, "<|im_end|>"),
        step("<|im_end|>"),
    ]
    parts = shaded_parts({"text": "北!", "trace": trace, "finish_reason": "stop"})
    assert [(part.text, part.shade, part.replaced) for part in parts] == [
        ("北", 3, "(another character)"),
        ("!", 1, END),
        (END, 0, ""),
    ]


def test_progress_is_shown_before_the_first_row_of_a_batch_is_done(monkeypatch, capsys):
    def batch():
        time.sleep(0.5)
        yield capsys.readouterr().err

    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    (shown,) = progress.with_progress(batch(), "rows", 1, activity=lambda: "7 tokens computed")
    assert "7 tokens computed" in shown
