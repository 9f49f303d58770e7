"""The commands in docs/choosing.md run, and print what the page says."""

import json
import re
import shlex
from pathlib import Path

import pytest
from files import read_lines

GUIDE = Path(__file__).parents[2] / "docs" / "choosing.md"


@pytest.mark.slow
def test_the_guide_runs_as_written(cli, tmp_path, monkeypatch):
    # The section on tune needs more rows than the sheet has.
    steps = GUIDE.read_text().partition("## Let `tune` search")[0]
    blocks = re.findall(r"```(\w+)\n(.*?)```", steps, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("questions.csv").write_text(dict(blocks)["csv"])
    commands = [text.replace("\\\n", "") for _, text in blocks if text.startswith("counterpoint")]
    compared, answered = (cli(*shlex.split(command)[1:]) for command in commands)
    assert (compared.status, answered.status) == (0, 0)
    # The guide shows the verdict on a larger file than its own three rows.
    assert compared.out.startswith(dict(blocks)["text"].partition(" +")[0])
    results = json.loads(Path("results/results.json").read_text())["results"]
    assert [entry["system"] for entry in results] == ["plain", "auto", "adacad"]
    assert "no clear difference" in Path("results/report.html").read_text()
    assert "Raman" in read_lines(Path("answers.jsonl"))[0]["text"]
