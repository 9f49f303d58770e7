"""What users stored with commit 927721e opens whole. `write_stored_files.py` made the files."""

import json
import shlex
from pathlib import Path

import pytest
from files import read_lines
from write_stored_files import BENCH, EVAL, GENERATE, RUNS


def test_an_adapter_gives_the_same_tokens(cli, stored):
    result = cli(*shlex.split(GENERATE))
    assert json.loads(result.out)["token_ids"] == json.loads(Path("adapter-tokens.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_half_finished_run_ends_under_the_defaults_that_it_began_with(cli, stored, name):
    output = Path(f"{name}.jsonl")
    finished, lines = read_lines(output), output.read_bytes().splitlines(keepends=True)
    first_half = b"".join(lines[:2])
    output.write_bytes(first_half + lines[2][:25])

    for _ in ("the resume", "and a rerun after it"):
        result = cli(*shlex.split(RUNS[name]))
        assert result.status == 0, result.err
        assert output.read_bytes().startswith(first_half)
        assert [row["token_ids"] for row in read_lines(output)] == [row["token_ids"] for row in finished]


def predictions():
    return {path: path.read_bytes() for path in Path("evaluation/predictions").rglob("*.jsonl")}


def test_an_evaluation_keeps_its_predictions_and_scores_them_again(cli, stored):
    before = predictions()
    Path("evaluation/report.html").unlink()

    result = cli(*shlex.split(EVAL))
    assert result.status == 0, result.err
    assert predictions() == before
    results = json.loads(Path("evaluation/results.json").read_text())["results"]
    assert [entry["rows"] for entry in results] == [4, 4, 4]
    assert all({"match", "exact", "f1"} <= entry["metrics"].keys() for entry in results)
    assert "adacad" in Path("evaluation/report.html").read_text()


def test_a_half_finished_evaluation_ends_under_the_defaults_that_it_began_with(cli, stored):
    def texts():
        return {path: {row["id"]: row["text"] for row in read_lines(path)} for path in predictions()}

    finished = texts()
    for path, content in predictions().items():
        path.write_bytes(b"".join(content.splitlines(keepends=True)[:2]))

    result = cli(*shlex.split(EVAL))
    assert result.status == 0, result.err
    assert texts() == finished


def shape(value):
    """The keys at every depth of a JSON value."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(item) for item in value] if isinstance(value, list) else None


@pytest.mark.slow
def test_a_benchmark_file_has_the_fields_that_bench_writes_today(cli, stored):
    old, new = json.loads(Path("bench.json").read_text()), json.loads(cli(*shlex.split(BENCH)).out)
    assert old["format_version"] == new["format_version"] == 1
    for system in new["systems"]:
        assert system.pop("import_memory_bytes") is None  # the one added field, which is for GGUF models
    assert shape(old) == shape(new)
