"""The examples in the README and in three pages of the docs print what those pages show.

A `console` block holds commands after `$ `, each followed by its stdout. A `text` block that directly follows
a `python` block is that block's output. `sh` blocks install or serve, and are not run.
"""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```(console|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
DECIMAL = re.compile(r"\d+\.\d+")


def assert_shows(shown, printed):
    """Decimal figures may differ a little between processors."""
    assert DECIMAL.sub("#", printed).strip() == DECIMAL.sub("#", shown).strip(), printed
    figures, expected = (list(map(float, DECIMAL.findall(text))) for text in (printed, shown))
    assert figures == pytest.approx(expected, abs=0.2)


def run_command(cli, command):
    program, *arguments = shlex.split(command)
    if program == "echo":
        text, _, name = arguments
        Path(name).write_text(f"{text}\n")
        return ""
    assert program == "counterpoint"
    result = cli(*arguments)
    assert result.status == 0, result.err
    return result.out


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/walkthrough.md", "docs/usage.md", "docs/checking.md"])
def test_the_examples_print_what_the_page_shows(page, cli, capsys, tmp_path, monkeypatch):
    examples = EXAMPLE.findall((ROOT / page).read_text(encoding="utf-8"))
    assert len(examples) > 1
    monkeypatch.chdir(tmp_path)
    variables = {}
    for language, source, shown in examples:
        if language == "python":
            exec(source, variables)
            printed = capsys.readouterr().out
            if shown:
                assert_shows(shown, printed)
        else:
            for step in re.split(r"^\$ ", source.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                command, _, output = step.partition("\n")
                assert_shows(output, run_command(cli, command))
