"""`check`, and `--check` and `--abstain` on the other commands."""

import csv
import json

import pytest
from evaluating import by_system, script_answers
from files import read_lines, write_lines
from mill import DOCUMENTS, FALSE, MIXED, QUESTION, TRUE


def as_json(check):
    return json.loads(json.dumps(check.to_dict()))


def test_one_answer(cli, kit, llm, tmp_path):
    (file := tmp_path / "mill.txt").write_text(DOCUMENTS[0])
    command = ["check", "--answer", MIXED, "--context-file", file, "--model", kit.folder]
    lines = cli(*command).out.splitlines()
    assert [line.split()[0] for line in lines] == ["not", "supported", f"{file}:", "UNSUPPORTED", "Supported"]
    assert lines[3].endswith(FALSE)
    assert json.loads(cli(*command, "--json").out) == as_json(llm.check(MIXED, context=file))


def test_a_file_resumes_and_a_bad_row_fails_alone(cli, kit, tmp_path):
    padded = f"  Cafe\u0301? | {TRUE}"
    rows = [
        {"id": "a", "answer": TRUE, "documents": DOCUMENTS, "question": QUESTION, "temperature": 38},
        {"id": "b", "answer": padded, "context": DOCUMENTS[0], "reference": "Another text."},
        {"id": "c", "documents": DOCUMENTS},
        {"id": "d", "answer": TRUE, "documents": []},
    ]
    file, output = write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl"
    command = ["check", file, "--model", kit.folder, "--output", output]
    assert cli(*command, "--limit", 1).status == 0
    result = cli(*command)
    assert (result.status, "1 of them from an earlier run" in result.err) == (1, True)
    first, second, third, fourth = read_lines(output)
    assert (first["id"], first["supported"], fourth["support"]) == ("a", True, 0)
    assert all(padded[part["start"] : part["end"]] == part["text"] for part in second["sentences"])
    assert "no answer to check" in third["error"]

    write_lines(file, [rows[0] | {"answer": FALSE}, *rows[1:]])
    assert "input changed" in cli(*command).err


def test_the_answers_column_is_found_or_asked_for(cli, kit, tmp_path):
    file, output = tmp_path / "rows.csv", tmp_path / "out.jsonl"
    with file.open("w", newline="") as opened:
        csv.writer(opened).writerows([["Context", "Answer", "Response"], [DOCUMENTS[0], TRUE, FALSE]])
    command = ["check", file, "--model", kit.folder, "--output", output]
    assert "It has Answer, Response" in cli(*command).err
    assert cli(*command, "--column", "answer=Response").status == 0
    assert read_lines(output)[0]["sentences"][0]["text"] == FALSE


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give a file of answers"),
        (["--answer", "A"], "Give a file of answers"),
        (["rows.jsonl"], "needs --output"),
        (["rows.jsonl", "--answer", "A"], "for one answer"),
        (["--answer", "A", "--context", "B", "--output", "out.jsonl"], "for a file of answers"),
    ],
)
def test_mistakes(cli, flags, message):
    result = cli("check", "--model", "./none", *flags)
    assert (result.status, message in result.err) == (2, True)


def test_generate_and_run(cli, kit, tmp_path):
    flags = ["--model", kit.folder, "--max-tokens", 8, "--check", "--abstain"]
    declined = cli("generate", "Who is the mayor of Oslo?", "--context", DOCUMENTS[0], *flags, "--trace")
    assert declined.out.startswith("The documents do not answer")
    rows = [
        {"question": question, "context": DOCUMENTS}
        for question in ("When did the mill close?", "Where is Oslo?")
    ]
    output = tmp_path / "out.jsonl"
    command = ["run", write_lines(tmp_path / "rows.jsonl", rows), "--output", output, *flags]
    assert cli(*command).status == 0
    lines = read_lines(output)
    assert [line["abstained"] for line in lines] == [False, True]
    assert all(0 <= line["check"]["support"] <= 1 for line in lines)
    assert "options changed" in cli(*command, "--abstain-below", 0.8).err


@pytest.fixture
def evaluate(cli, kit, tmp_path, monkeypatch):
    monkeypatch.setattr("counterpoint.evaluation.report.draw_all", lambda runs, results: [])

    def run(rows, *flags):
        file = write_lines(tmp_path / "rows.jsonl", [{"context": DOCUMENTS} | row for row in rows])
        result = cli(
            "eval", file, "--model", kit.folder, "--method", "adacad", "--output", tmp_path / "out", *flags
        )
        assert result.status == 0, result.err
        return by_system(tmp_path / "out")["adacad"]["metrics"]

    return run


def test_eval_sets_wrong_answers_beside_needless_refusals(evaluate):
    asked = [("When did the mill close?", ["1902"]), ("Where is Oslo?", ["North"]), ("Where is Rome?", [])]
    rows = [
        {"question": f"{question}{'?' * copy}", "answers": gold}
        for question, gold in asked
        for copy in range(4)
    ]
    metrics = evaluate(rows, "--abstain", "--check", "--max-tokens", 4)
    assert (metrics["answered_wrongly"], metrics["declined_wrongly"], metrics["answerable_auroc"]) == (
        0,
        0.5,
        0.75,
    )


def test_eval_compares_citations_with_gold_evidence(evaluate, llm, monkeypatch):
    answer = f"{TRUE} It is a museum now."
    written = {"text": answer, "tokens": 1, "check": as_json(llm.check(answer, context=DOCUMENTS))}
    script_answers(monkeypatch, {"adacad": [written] * 3})
    golds = [[[0, TRUE], [1, "The school opened in 1905."]], [0], ["It is a museum now."]]
    metrics = evaluate(
        [{"question": QUESTION, "answers": ["1902"], "evidence": gold} for gold in golds], "--check"
    )
    found = [metrics[name] for name in ("first_source", "citation_precision", "citation_recall")]
    assert found == pytest.approx([2 / 3, (0.5 + 1 + 0.5) / 3, (0.5 + 1 + 1) / 3])
