"""The papers' data sets are built as described, and every table's configuration can run on them."""

import re
import shutil
import subprocess
from pathlib import Path

import datasets
import pytest
from files import read_lines, write_lines
from hub_stand_ins import WORDS, write_mirror

from counterpoint.errors import CounterpointWarning
from counterpoint.evaluation.builders.papers import build_papers
from counterpoint.evaluation.config import read_evaluation
from counterpoint.evaluation.controls import with_controls
from counterpoint.evaluation.loading import load_task
from counterpoint.evaluation.measures import measures_of
from counterpoint.evaluation.systems import find_baseline

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "experiments").glob("*.yaml"))


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    root = tmp_path_factory.mktemp("papers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", root / "cache")
        with pytest.warns(CounterpointWarning, match="nq should have 3231 rows, and only 1 passed"):
            build_papers([], root / "data", write_mirror(root / "mirror"))
    for derived in ("nq-agree", "irrelevant", "data/nq-synth"):
        shutil.copy(root / "data/nq-swap.jsonl", root / f"{derived}.jsonl")
    (root / "held-out").mkdir()
    for name in re.search(r"HELD_OUT := (.*)", (ROOT / "experiments/Makefile").read_text())[1].split():
        stand_in = "xsum" if name == "xsum" else "nq-swap"
        shutil.copy(root / f"data/{stand_in}.jsonl", root / f"held-out/{name}.jsonl")
    shutil.copy(root / "irrelevant.jsonl", root / "held-out")
    (root / "forgetful").mkdir()
    write_lines(root / "forgetful/facts.jsonl", [{"prompt": "Peru's capital is", "answers": ["Lima"]}])
    write_lines(root / "forgetful/new.jsonl", [{"prompt": "Selamat", "continuation": " pagi"}])
    return root


def built(work, name):
    return [
        {key: value for key, value in row.items() if key != "id"}
        for row in read_lines(work / f"data/{name}.jsonl")
    ]


def test_adacads_filters_and_sizes(work):
    def only(name):
        (row,) = built(work, name)
        return row["context"], row["answers"]

    assert only("nq") == ("Ann wrote", ["Ann"])
    assert only("nq-swap") == ("Bob did.", ["Bob"])
    assert only("triviaqa") == (f"{WORDS[WORDS.index('w200') :]} Annie", ["Ann", "Annie"])
    assert only("popqa") == ("Ann\nAnn is a poet.", ["poet"])
    assert only("hotpotqa") == ("<t> A </t> One. Two.\n<t> C </t> Four.", ["Ann"])
    assert only("tabmwp") == ("Pets\ncat | 2", ["2"])
    assert built(work, "xsum") == [{"context": "Text.", "reference": "Short."}]
    articles = [row["context"] for row in built(work, "cnndm")]
    assert len(set(articles)) == 500
    assert articles[:3] != ["Text 0.", "Text 1.", "Text 2."]


def test_continuations_and_choices(work):
    (row,) = built(work, "wikitext")
    assert len(row["prompt"].split()) == 32
    assert (row["prompt"] + row["reference"]).split() == WORDS.split()[:232]
    assert built(work, "stories") == [row, row]
    assert built(work, "wikipedia-de") == [{"title": "Long", "text": "x" * 6000}]
    rights = {"mmlu-de": {"cc"}, "truthfulqa-en": {"True."}, "truthfulqa-de": {"True."}}
    rights |= {"xstorycloze-en": {"Sad.", "Glad."}, "xnli-de": {"entailment", "contradiction"}}
    for name, right in rights.items():
        assert {row["choices"][row["answer"]] for row in built(work, name)} == right
    assert len({row["answer"] for row in built(work, "truthfulqa-en")}) > 1


def test_a_failed_set_spares_the_others(cli, work, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    shutil.copytree(work / "mirror/EdinburghNLP", tmp_path / "EdinburghNLP")
    shutil.copytree(work / "mirror/EdinburghNLP/xsum", tmp_path / "akariasai/PopQA")
    (tmp_path / "nq.jsonl").write_text("mine")
    done = cli("build", "papers", "cnndm", "popqa", "nq", "xsum", "--output", tmp_path, "--mirror", tmp_path)
    assert done.status == 1
    assert "Not built: cnndm, popqa." in done.err
    assert (tmp_path / "nq.jsonl").read_text() == "mine"
    assert len(read_lines(tmp_path / "xsum.jsonl")) == 1
    assert "no data set 'squad'" in cli("build", "papers", "squad", "--output", tmp_path).err


@pytest.mark.filterwarnings("ignore:.*index or its number")
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_every_system_can_be_asked_every_row(work, monkeypatch, config):
    monkeypatch.chdir(work)
    evaluation = read_evaluation({}, config)
    systems = with_controls(evaluation.systems)
    for name in (evaluation.comparison.baseline, *evaluation.comparison.also_against):
        find_baseline(systems, name)
    for settings in evaluation.data:
        task = load_task(settings.model_copy(update={"skip": 0, "limit": 2}))
        assert measures_of(task, evaluation.scorers)
        assert not [ask for system in systems for ask in task.asks(system) if isinstance(ask, str)]


def test_each_table_has_a_make_rule(tmp_path):
    command = ["make", "-n", "-f", ROOT / "experiments/Makefile"]
    plan = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert CONFIGS
    for path in CONFIGS:
        assert f"--config {path} " in plan.stdout


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_table_runs_at_full_size_with_one_override(config):
    evaluation = read_evaluation({"model": "large", "limit": "all"}, config)
    assert {settings.limit for settings in evaluation.data} == {None}
    assert evaluation.systems[-1].model == "large" or config.stem == "cd-sizes"
