"""The commands, as a shell runs them."""

import inspect
import io
import json
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from cases import CONTEXT, QUESTION, qa_prompt

from counterpoint import Request
from counterpoint.methods import known_methods
from counterpoint.options import DecodingOptions


@pytest.fixture
def ask(cli, kit):
    return lambda *arguments: cli("generate", "--model", kit.folder, "--max-tokens", 8, *arguments)


def test_help_does_not_import_torch():
    for command in ([], ["generate"], ["extract"], ["demo"], ["methods"], ["bench"]):
        arguments = [sys.executable, "-X", "importtime", "-m", "counterpoint", *command, "--help"]
        result = subprocess.run(arguments, capture_output=True, text=True, check=True)
        imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
        assert "typer" in imported
        assert not imported & {"torch", "transformers"}


def test_every_decoding_option_is_a_flag():
    import typer.main

    from counterpoint.cli.app import app

    flags = {
        flag for option in typer.main.get_command(app).commands["generate"].params for flag in option.opts
    }
    assert {f"--{name.replace('_', '-')}" for name in DecodingOptions.model_fields} <= flags


def test_the_answer_goes_to_stdout_and_the_rest_to_stderr(ask, llm):
    result = ask(QUESTION, "--context", CONTEXT)
    assert (result.status, result.out) == (
        0,
        llm.generate(QUESTION, context=CONTEXT, max_tokens=8).text + "\n",
    )
    assert "packed (llama is a supported family" in result.err
    assert "Method auto" in result.err
    assert "cut off by --max-tokens" in result.err


def test_json_holds_the_librarys_result(ask, llm):
    options = {
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.9,
        "min_p": 0.01,
        "repetition_penalty": 1.2,
        "seed": 4,
    }
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    result = ask(
        "--prompt",
        qa_prompt(),
        "--contrast-prompt",
        qa_prompt("N/A"),
        "--json",
        "--trace",
        "--logprobs",
        2,
        *flags,
    )
    expected = llm.generate(QUESTION, context=CONTEXT, max_tokens=8, trace=True, logprobs=2, **options)
    found = json.loads(result.out)
    assert found.keys() == {field.name for field in fields(expected)} | {"runner"}
    assert (found["token_ids"], found["method"], found["runner"]) == (
        expected.token_ids,
        "auto:plausibility=0.1",
        "packed",
    )
    assert found["trace"][0]["weight"] == pytest.approx(expected.trace[0].weight, abs=1e-4)
    assert len(found["logprobs"][0]["top"]) == 2


def test_trace_colours_tokens_and_shows_plains_choice(ask, llm, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    request = Request(QUESTION, context=CONTEXT, method="cad:alpha=3", max_tokens=8, trace=True)
    changed = [step for step in llm.generate(request).trace if step.plain_token_id != step.token_id]
    out = ask(QUESTION, "--context", CONTEXT, "--method", request.method, "--trace").out
    assert changed
    assert all(repr(step.plain_text) in out for step in changed)
    assert "48;5;160m" in out.partition("Effect is")[0]
    assert "\x1b[" not in ask(QUESTION, "--context", CONTEXT, "--json", "--trace").out


TEXT = "Zoë's mill\nstands by the river."


@pytest.mark.parametrize(
    ("data", "flags"),
    [
        (TEXT.encode(), []),
        (f"{TEXT}\n\n".encode("utf-8-sig"), []),
        (TEXT.replace("\n", "\r\n").encode(), []),
        (TEXT.replace(" ", "\xa0").replace("\n", "  \n").encode(), []),
        (TEXT.encode("utf-16"), ["--encoding", "utf-16"]),
        (TEXT.encode("cp1252"), ["--encoding", "cp1252"]),
    ],
)
def test_a_context_file_as_people_save_it(ask, llm, tmp_path, data, flags):
    (tmp_path / "a.txt").write_bytes(data)
    (tmp_path / "b.txt").write_text("More.", encoding=flags[-1] if flags else "utf-8")
    files = ["--context-file", tmp_path / "a.txt", "--context-file", tmp_path / "b.txt"]
    found = json.loads(ask(QUESTION, "--json", *files, *flags).out)
    expected = llm.generate(QUESTION, context=[TEXT, "More."], max_tokens=8)
    assert (found["token_ids"], found["usage"]) == (expected.token_ids, vars(expected.usage))


def test_output_is_utf_8_in_any_locale(ask, monkeypatch):
    raw = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw, encoding="ascii", write_through=True))
    assert ask(QUESTION, "--trace").status == 0
    assert "─" in raw.getvalue().decode()


def test_a_blank_context_is_reported(ask):
    result = ask(QUESTION, "--context", " ")
    assert "Warning: The context is blank" in result.err
    assert "Method plain" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Q", "--model", "./nowhere"], "no model folder"),
        (["Q", "--method", "cad:alfa=1"], "Its options are"),
        (["Q", "--method", "cad"], "has no context"),
        (["Q", "--method", "lgcd:adapter=nowhere"], "no adapter folder"),
        (["Q", "--context-file", "missing.txt"], "Cannot read missing.txt: No such file"),
        (["Q", "--context-file", "."], "holds no text to read"),
        (["Q", "--context-file", "latin.txt"], "--encoding"),
        (["Q", "--context-file", "wide.txt"], "--encoding"),
        (["Q", "--context-file", "large.txt"], "over the limit"),
        (["Q", "--context-file", "latin.txt", "--encoding", "klingon"], "Unknown --encoding"),
        (["Q", "--context", "x" * 3000], "--truncate"),
        (["Q", "--temperature", "-1"], "temperature cannot be"),
        (["Q", "--chat-template-kwargs", "[1]"], "JSON object"),
        (["Q", "--logprobs", "1"], "--json"),
        (["Q", "--colour"], "No such option"),
        (["Q", "--kv-memory", "1KB"], "KV memory"),
        ([], "needs a question"),
    ],
)
def test_a_mistake_exits_with_2_and_a_message(ask, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("counterpoint.documents.files.MAX_TEXT_BYTES", 1000)
    Path("latin.txt").write_bytes(TEXT.encode("cp1252"))
    Path("wide.txt").write_bytes("plain".encode("utf-16-le"))
    Path("large.txt").write_bytes(b"x" * 1001)
    result = ask(*arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_extract_reports_progress_and_shares_then_generate_uses_it(cli, ask, kit, tmp_path):
    result = cli(
        "extract", "--base", kit.base_folder, "--adapted", kit.folder, "--output", tmp_path, "--rank", 8
    )
    assert result.status == 0
    assert "Extracted 12 of 12 matrices" in result.err
    assert len(re.findall(r"^ \d( +\d\d\.\d%){3} *$", result.out, re.MULTILINE)) == 4
    assert "gate open on" in ask(QUESTION, "--method", result.out.split()[-1]).err


def test_methods_lists_every_method_and_option(cli):
    out = cli("methods").out
    for name, kind in known_methods().items():
        assert f"{name}: {inspect.getdoc(kind)[:20]}" in out
        assert all(field.name in out for field in fields(kind))
    assert "threshold=0.9" in out
