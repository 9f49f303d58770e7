"""The package as users get it: in a new environment, with no extras, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_wheel_and_a_git_url_both_answer_from_a_context(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Test", cwd=source
    )
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert "counterpoint/py.typed" in zipfile.ZipFile(wheel).namelist()

    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, command = tmp_path / "env/bin/pip", tmp_path / "env/bin/counterpoint"
    (tmp_path / "notes.txt").write_text("Hamlet is a tragedy written by Maria Okafor in 1987.")
    question = ["Who wrote Hamlet?", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    for target in (wheel, f"git+{source.as_uri()}"):
        run(pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", target, cwd=tmp_path)
        answer = run(
            command, "generate", *question, "--context-file", "notes.txt", "--max-tokens", 20, cwd=tmp_path
        )
        assert "Okafor" in answer
        run(pip, "uninstall", "--yes", "counterpoint", cwd=tmp_path)
        assert not command.exists()
