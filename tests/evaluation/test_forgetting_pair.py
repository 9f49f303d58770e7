"""The command that makes a pair that forgot, on a tiny model."""

import importlib
from pathlib import Path

import pytest
import typer
from files import read_lines, write_lines

from counterpoint import LLM, Request


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    return importlib.import_module("forgetting_pair")


def test_the_folder_is_held_out_and_its_spec_runs_there(pair, kit, tmp_path, monkeypatch):
    for name in ("mmlu-id", "truthfulqa-id", "xstorycloze-id"):
        rows = [{"question": f"{name} {n} " + "ya " * 16, "choices": ["a"], "answer": 0} for n in range(70)]
        write_lines(tmp_path / f"{name}.jsonl", rows + rows[:5])
    # A random model knows no facts.
    monkeypatch.setattr(pair, "known_facts", lambda llm, facts: facts[::4])
    pair.make_pair(tmp_path, tmp_path / "pair", kit.folder, steps=2)
    monkeypatch.chdir(tmp_path / "pair")

    def prompts(name):
        return [row["prompt"] for folder in (".", "development") for row in read_lines(Path(folder, name))]

    assert len(set(prompts("new.jsonl"))) == 180
    assert len(set(prompts("facts.jsonl"))) == len(prompts("facts.jsonl")) > 200
    training = pair.split_passages(tmp_path).training
    assert not [text for text in training if text.startswith(tuple(prompts("new.jsonl")))]
    llm, spec = LLM("adapted", device="cpu"), Path("spec.txt").read_text().strip()
    plain, mixed = (llm.score(Request(prompt="ya"), [" ya"], method=method) for method in ("plain", spec))
    assert mixed < plain  # the base has not learnt the word


def test_a_missing_data_set_is_named(pair, tmp_path):
    with pytest.raises(typer.BadParameter, match=r"mmlu-id\.jsonl is missing"):
        pair.make_pair(tmp_path, tmp_path / "pair")
