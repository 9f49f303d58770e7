import json
import shutil
import signal
import stat
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest
import tiny
from filelock import FileLock
from files import questions, read_lines, write_lines

from counterpoint import LLM, Request
from counterpoint.batch.run import Run, run_file
from counterpoint.batch.settings import describe_run
from counterpoint.datasets.source import Source


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "data.jsonl", questions(6))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(cli, kit, data, out):
    return lambda *flags, file=data: cli(
        "run", file, "--model", kit.folder, "--output", out, "--max-tokens", 6, *flags
    )


def test_each_line_is_the_librarys_completion(run, out, llm):
    assert run("--method", "cad").status == 0
    expected = [
        llm.generate(row["question"], context=row["context"], method="cad", max_tokens=6)
        for row in questions(6)
    ]
    assert read_lines(out) == [
        {"id": f"q{index}"} | {key: value for key, value in fields.items() if key != "error"}
        for index, fields in enumerate(json.loads(json.dumps([one.to_dict() for one in expected])))
    ]
    assert json.loads(Path(f"{out}.settings.json").read_text())["format_version"] == 2


def test_bad_rows_get_error_lines_and_the_rest_go_on(run, data, out):
    good = questions(2)
    bad = ['{"question": ', [1], {"id": "x", "question": {"a": 1}}, {"id": "y", "question": "a" * 3000}]
    write_lines(data, [good[0], *bad, {"id": "z", "question": "a", "temperature": "hot"}, good[1]])
    result = run()
    lines = read_lines(out)
    assert (result.status, [line["id"] for line in lines]) == (1, ["q0", 2, 3, "x", "y", "z", "q1"])
    causes = ["line 2: not JSON", "line 3: expected a JSON object", "must be text", "window", "temperature"]
    for line, cause in zip(lines[1:6], causes, strict=True):
        assert line.keys() == {"id", "error"}
        assert cause in line["error"]
    assert lines[6]["token_ids"]


def test_rows_carry_their_own_method_and_options(run, tmp_path, out):
    table = tmp_path / "options.csv"
    table.write_text(
        "question,context,Method,Max Tokens\nWho?,Ann.,cad:alpha=0.5,2\nWho?,,,\n,A long story.,,\n"
    )
    assert run("--ignore-eos", file=table).status == 0
    found = [(line["id"], line["method"], len(line["token_ids"])) for line in read_lines(out)]
    assert found == [(1, "cad:alpha=0.5", 2), (2, "plain", 6), (3, "auto", 6)]


def test_a_cut_at_any_byte_resumes_to_the_same_file(run, out):
    run()
    whole = out.read_bytes()
    first = whole.index(b"\n")
    for size in (0, 5, first, first + 1, first + 2, len(whole) // 2, len(whole) - 1):
        out.write_bytes(whole[:size])
        assert run().status == 0
        assert out.read_bytes() == whole


def test_finished_rows_are_kept_and_load_no_model(run, out, monkeypatch):
    run("--limit", 2)
    out.write_text(out.read_text().replace('"text": "', '"text": "mine', 1))
    run()
    lines = read_lines(out)
    assert (len(lines), lines[0]["text"][:4]) == (6, "mine")
    monkeypatch.setattr("counterpoint.batch.cluster.LLM", None)
    assert run().status == 0
    assert read_lines(out) == lines


@pytest.mark.slow
def test_a_killed_process_resumes(cli, kit, data, out, tmp_path):
    write_lines(data, questions(150))
    flags = ["run", data, "--model", kit.folder, "--max-tokens", "6", "--max-batch", "2", "--output"]
    process = subprocess.Popen([sys.executable, "-m", "counterpoint", *flags, out], stderr=subprocess.DEVNULL)
    while process.poll() is None and not (out.exists() and out.stat().st_size > 1000):
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert 0 < out.read_bytes().count(b"\n") < 150
    assert cli(*flags, out).status == cli(*flags, tmp_path / "whole.jsonl").status == 0
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_errors_are_retried_only_on_request(run, data, out):
    write_lines(data, [*questions(2), {"id": "big", "question": "a" * 900}, *questions(4)[2:]])
    assert run("--kv-memory", "200KB").status == 1
    failed = read_lines(out)
    assert "KV memory" in failed[2]["error"]
    assert (run().status, read_lines(out)) == (1, failed)
    out.chmod(0o640)
    assert run("--retry-errors").status == 0
    assert stat.S_IMODE(out.stat().st_mode) == 0o640
    mended = read_lines(out)
    assert mended[2]["token_ids"]
    assert mended[:2] + mended[3:] == failed[:2] + failed[3:]


def test_a_resume_with_anything_else_is_refused(run, kit, data, out, tmp_path):
    run("--limit", 2)
    before = out.read_bytes()
    edited = write_lines(tmp_path / "edited.jsonl", [*questions(5), {"id": "q5", "question": "Other?"}])
    attempts = {
        "model": run("--model", kit.base_folder),
        "method": run("--method", "cad"),
        "options": run("--temperature", 1),
        "input": run(file=edited),
    }
    for cause, result in attempts.items():
        assert (result.status, f"its {cause} changed" in result.err) == (2, True)
    assert out.read_bytes() == before
    assert run("--method", "cad", "--overwrite").status == 0
    assert {line["method"] for line in read_lines(out)} == {"cad"}


def test_a_model_is_known_by_its_weights_and_not_its_path(run, kit, tmp_path):
    run("--limit", 2)
    moved = shutil.copytree(kit.folder, tmp_path / "moved")
    assert run("--model", moved, "--limit", 3).status == 0
    tiny.save(moved, kit.base)
    assert "its model changed" in run("--model", moved).err


def test_what_is_not_ours_is_never_written_over(run, data, out):
    out.write_text("my notes")
    assert (run().status, out.read_text()) == (2, "my notes")
    assert "must be a new file" in run("--output", data, "--overwrite").err
    run("--overwrite")
    out.write_bytes(b"".join(out.read_bytes().splitlines(keepends=True)[1:]))
    assert "has been edited: its line 1" in run().err


def test_a_second_run_on_one_output_is_refused(run, out):
    with FileLock(f"{out}.lock"):
        result = run()
    assert (result.status, "Another run is writing" in result.err, out.exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        (questions(2) * 2, [], "line 3: the id 'q0' is repeated from data.jsonl, line 1"),
        ([{"question": "Why?"}], ["--method", "cad"], "has no context"),
        ([{"frage": "Warum?"}], [], "Its columns are frage"),
        ([], [], "has no rows"),
        (questions(1), ["--column", "context=nothing"], "has no column 'nothing'"),
        (questions(1), ["--method", "lgcd:adapter=./absent"], "absent"),
        (questions(1), ["--top-p", "3"], "top_p"),
        (
            [{"question": "Q", "temperature": 1}, {"question": "Q", "Temperature": "38.5"}],
            [],
            "temperature=.",
        ),
        ([{"question": "Q", "temperature": 1}, {"question": "Q", "temperature": -4}], [], "temperature=."),
        (
            [{"question": "Q", "context": "It calls at Mill Lane.", "stop": "Mill Lane"}],
            [],
            "--column stop=.",
        ),
        ([{"question": "Q", "beams": 4}, {"question": "Q", "beams": 240}], [], "--column beams=."),
        ([{"question": "Q", "seed": "sunflower"}], [], "--column seed=."),
        ([{"question": "Q", "input": "A long text. " * 10}], [], "--column 'context=input'"),
        ([{"question": "Q", "method": "surgery"}], [], "--column method=."),
        ([{"question": "Q", "tools": "hammer"}], [], "--column tools=."),
        ([{"question": "Q", "first_line": "Call me Ann."}], [], "--column first_line=."),
        ([{"question": "Q", "evidence": ["A long text. " * 10]}], [], "--column 'context=evidence'"),
        ([{"question": "Q", "text": "A long text. " * 10}], [], "--column 'context=text'"),
    ],
)
def test_a_fault_of_the_whole_run_writes_nothing(run, data, out, rows, flags, cause):
    write_lines(data, rows)
    result = run(*flags)
    assert (result.status, out.exists()) == (2, False)
    assert cause in result.err


@pytest.mark.parametrize(
    ("cells", "flags"),
    [
        ({"temperature": 38.5}, ["--column", "temperature="]),
        ({"temperature": 3}, ["--column", "temperature=temperature"]),
        ({"stop": "Question"}, []),
        ({"stop": "END", "context": "Write END when you are done."}, []),
        ({"notes": "A long text. " * 10}, ["--column", "context="]),
        ({"response": "A long text. " * 10}, []),
    ],
)
def test_columns_that_are_in_no_doubt_run(run, data, cells, flags):
    write_lines(data, [{"question": "Who?", **cells}])
    assert run(*flags).status == 0


@pytest.mark.parametrize("name", ["answers.xlsx", "answers.CSV", "answers.json", "answers.jsonl.gz"])
def test_an_output_named_as_another_format_is_refused(run, tmp_path, name):
    result = run("--output", tmp_path / name)
    assert (result.status, list(tmp_path.glob("answers*"))) == (2, [])
    assert "answers.jsonl." in result.err


def test_an_input_that_is_saved_during_the_run_changes_nothing(run, data, out, monkeypatch):
    run()
    whole, generate_each = out.read_bytes(), LLM.generate_each

    def saving_first(llm, requests):
        write_lines(data, [{"question": "Other?"}])
        return generate_each(llm, requests)

    monkeypatch.setattr(LLM, "generate_each", saving_first)
    assert run("--overwrite").status == 0
    assert out.read_bytes() == whole


@pytest.mark.parametrize("field", ["context", "messages", "answers", "chat_template_kwargs"])
def test_a_deeply_nested_value_fails_its_row_alone(run, data, out, field):
    lines = [f'{{"question": "Q", "{field}": {"[" * depth}"a"{"]" * depth}}}' for depth in (500, 5000)]
    write_lines(data, [*lines, lines[0].replace(field, "unread")])
    assert run().status == 1
    *deep, fine = read_lines(out)
    assert all("nested over the limit" in line["error"] for line in deep)
    assert fine["token_ids"]


def test_a_run_of_version_1_finishes_under_its_defaults(run, data, out, llm):
    rows = [row | {"temperature": 1, "seed": 3} for row in questions(3)]
    write_lines(data, [*rows[:2], rows[2] | {"method": "cad"}])
    run("--limit", 1)
    settings = Path(f"{out}.settings.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"format_version": 1}))
    assert run().status == 0
    for line, row, name in zip(read_lines(out)[1:], rows[1:], ["adacad", "cad"], strict=True):
        options = {"context": row["context"], "temperature": 1, "seed": 3, "max_tokens": 6}
        unmasked = llm.generate(row["question"], method=f"{name}:plausibility=0", **options)
        assert (line["method"], line["token_ids"]) == (unmasked.method, unmasked.token_ids)
    assert "its options changed" in run("--max-tokens", 256).err


def test_settings_hold_no_secret(kit):
    engine_args = {"hf_token": "hush", "hf_overrides": {"api_key": "hush"}, "tokenizer": "s3://a:hush@b/c"}
    assert "hush" not in json.dumps(describe_run(kit.folder, {"engine_args": engine_args}, {}, "a", "", []))


def test_the_adacad_authors_format(run, data, out, llm):
    def line(index, process, text):
        return {
            "input_index": index,
            "assigned_process": process,
            "context_string": text,
            "gold_answers": "x",
        }

    write_lines(
        data,
        [
            line(0, 0, "Red. Sky:"),
            line(0, 1, "Sky:"),
            line(1, 0, "Alone"),
            line(2, 1, "B"),
            line(2, 0, "A B"),
        ],
    )
    run()
    first, lone, last = read_lines(out)
    assert (first["id"], last["id"], "needs two adjacent lines" in lone["error"]) == (0, 2, True)
    for found, (prompt, bare) in ((first, ("Red. Sky:", "Sky:")), (last, ("A B", "B"))):
        assert found["token_ids"] == llm.generate(prompt=prompt, contrast_prompt=bare, max_tokens=6).token_ids


def test_logged_chat_requests(run, data, out, chat_folder, chat_llm):
    def chat(text):
        return [{"role": "user", "content": text}]

    logs = [
        {"custom_id": "a", "method": "POST", "body": {"model": "x", "messages": chat("[[Red]] Sky?")}},
        {"messages": [*chat("<context>Red</context> Sky?"), {"role": "assistant", "content": "Blue"}]},
        {"messages": chat("Hello"), "max_completion_tokens": 2, "stream": True},
    ]
    write_lines(data, logs)
    assert run("--model", chat_folder, "--context-between", "[[...]]", "--ignore-eos").status == 0
    lines = read_lines(out)
    assert [(line["id"], line["method"], len(line["token_ids"])) for line in lines] == [
        ("a", "auto", 6),
        (2, "auto", 6),
        (3, "plain", 2),
    ]
    request = Request(messages=chat("[[Red]] Sky?"), context_between=[("[[", "]]")])
    assert lines[0]["token_ids"] == chat_llm.generate(request, max_tokens=6, ignore_eos=True).token_ids


@pytest.mark.slow
def test_memory_is_flat_at_ten_times_the_rows(kit, tmp_path):
    def peak(count):
        rows = ({"id": f"{number:0200}", "prompt": "ab", "note": "x" * 5000} for number in range(count))
        source = Source(write_lines(tmp_path / f"{count}.jsonl", rows))
        job = Run(source, tmp_path / f"{count}.out", kit.folder, {"max_batch": 4}, {"max_tokens": 1})
        tracemalloc.start()
        assert run_file(job).rows == count
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(5)
    assert peak(500) < peak(50) + 500_000
