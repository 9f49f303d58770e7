import json
import re
import shlex
from pathlib import Path

import pytest
from files import read_lines

GUIDE = Path(__file__).parents[2] / "docs" / "guide.md"


@pytest.mark.slow
def test_the_guide_runs_as_written(cli, tmp_path, monkeypatch):
    blocks = re.findall(r"```(\w+)\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("questions.csv").write_text(dict(blocks)["csv"])
    commands = [text.replace("\\\n", "") for _, text in blocks if text.startswith("counterpoint")]
    assert [cli(*shlex.split(command)[1:]).status for command in commands] == [0, 0]
    results = json.loads(Path("results/results.json").read_text())["results"]
    assert [entry["system"] for entry in results] == ["plain", "adacad", "cad:alpha=0.5"]
    assert "no clear difference" in Path("results/report.html").read_text()
    assert "Raman" in read_lines(Path("answers.jsonl"))[0]["text"]
