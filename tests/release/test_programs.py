"""The programs in the user docs of commit 927721e still run, with tiny models in place of the real ones."""

import re
import shlex
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
import yaml
from files import write_lines

import counterpoint
from counterpoint.cli.app import app
from counterpoint.methods import registry

DOCUMENT = "Hamlet is a tragedy written by Maria Okafor in 1987."
TINY_MODELS = {
    r"HuggingFaceTB/SmolLM2-\d+M-Instruct|openai-community/gpt2-large|\./my-fine-tune": "./model",
    r"HuggingFaceTB/SmolLM2-135M|openai-community/gpt2|\bSMALL_MODEL\b|\bBASE\b": "./base",
    r"\b(MODEL|FINE-TUNE|M)\b": "./model",
}


def read_programs():
    """{page: {language: [code block]}}"""
    text = (Path(__file__).parent / "927721e" / "programs.txt").read_text()
    for real, tiny in TINY_MODELS.items():
        text = re.sub(real, tiny, text)
    programs = defaultdict(lambda: defaultdict(list))
    for section in text.split("\n## ")[1:]:
        for language, code in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
            programs[section.split()[0]][language].append(code)
    return programs


PROGRAMS = read_programs()


def commands(page):
    lines = "".join(PROGRAMS[page]["sh"]).replace("\\\n", "").splitlines()
    words = [shlex.split(line, comments=True) for line in lines]
    return [line[1:] for line in words if line and Path(line[0]).name == "counterpoint"]


def run_python(code, **names):
    exec(compile(code, "released docs", "exec"), names)
    return SimpleNamespace(**names)


@pytest.fixture
def users_files(stored, monkeypatch):
    """The files that the programs take for granted."""
    for table in ("_registered", "_sources"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    Path("questions.csv").write_text(PROGRAMS["guide"]["csv"][0])
    Path("boost.py").write_text(PROGRAMS["own-methods"]["python"][0])
    Path("notes.txt").write_text(DOCUMENT)
    Path("english.txt").write_text(DOCUMENT * 20)
    rows = [{"question": f"Who wrote act {act}?", "context": DOCUMENT, "answers": ["Okafor"]} for act in "12"]
    for name in ("nq", "popqa"):
        write_lines(Path(f"{name}.jsonl"), rows)


@pytest.mark.parametrize(
    "words", [words for page in list(PROGRAMS) for words in commands(page)], ids=" ".join
)
def test_every_command_takes_its_flags(words):
    command, name = typer.main.get_command(app), "counterpoint"
    while hasattr(command, "commands"):
        name, *words = words
        command = command.commands[name]
    assert command.make_context(name, list(words)).params


@pytest.mark.parametrize(
    ("page", "numbers"),
    [
        pytest.param("README", [0, 1], marks=pytest.mark.slow),
        ("citations", [0]),
        pytest.param("evaluation", [0, 1], marks=pytest.mark.slow),
        ("extraction", [0, 1]),
        ("extraction", [2]),
        pytest.param("guide", [0, 1], marks=pytest.mark.slow),
        ("methods", [0]),
        ("own-methods", [0, 1]),
    ],
)
def test_commands_run(cli, users_files, page, numbers):
    for number in numbers:
        result = cli(*commands(page)[number])
        assert result.status == 0, result.err


@pytest.mark.slow
def test_the_python_programs_run(users_files, capsys):
    run_python(PROGRAMS["README"]["python"][0])
    assert capsys.readouterr().out.strip()

    usage = run_python(PROGRAMS["usage"]["python"][0], document=DOCUMENT)
    assert usage.one.method == "adacad:floor=0.3"
    assert [completion.method for completion in usage.many] == ["plain", "cad"]
    assert len(usage.scores) == 2

    cited = run_python(PROGRAMS["citations"]["python"][0], llm=usage.llm, documents=[DOCUMENT, "It rained."])
    assert cited.answer.citations


def test_a_users_metric_and_config_file_run(cli, users_files):
    Path("mine.py").write_text(PROGRAMS["evaluation"]["python"][0])
    config = yaml.safe_load(PROGRAMS["evaluation"]["yaml"][0])
    config["systems"].pop()  # The merge, which has slow tests of its own.
    Path("config.yaml").write_text(yaml.safe_dump(config))
    rows = [{"question": "Is ice cold?", "choices": ["Yes", "No"], "answer": "Yes"}]
    for name in ("truthfulqa-en", "mmlu-de"):
        write_lines(Path(f"{name}.jsonl"), rows)

    configured = cli("eval", "--config", "config.yaml", "--output", "configured")
    assert configured.status == 0, configured.err
    flags = ["--model", "./model", "--method", "plain", "--max-tokens", 4, "--metric", "mine.py:brevity"]
    assert "brevity" in cli("eval", "nq.jsonl", *flags, "--output", "measured").out


@pytest.mark.parametrize(
    "name",
    [
        "LLM",
        "Request",
        "Completion",
        "Citation",
        "Template",
        "AdaCAD",
        "LGCD",
        "Combined",
        "InputError",
        "GenerationError",
        "extract",
        "tune",
    ],
)
def test_the_names_that_the_prose_shows(name):
    assert getattr(counterpoint, name).__name__ == name
