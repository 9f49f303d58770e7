"""Systems that share their work, differences from further systems, and the summary."""

import json

import pytest
from evaluating import by_system, saved_predictions, script_answers
from files import questions, write_lines

from counterpoint import LLM
from counterpoint.evaluation.config import DataSettings
from counterpoint.evaluation.loading import load_task

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("task", ["qa", "choice", "likelihood"])
def test_together_gives_the_same_predictions_for_less_work(cli, kit, tmp_path, monkeypatch, task):
    rows = {
        "qa": questions(3),
        "choice": [{"question": f"Is it {n}?", "choices": ["yes", "not so"], "answer": 0} for n in range(3)],
        "likelihood": [{"text": f"Some text, number {n}."} for n in range(3)],
    }[task]
    config, fed = tmp_path / "systems.yaml", []
    spec = kit.spec("lgcd:adapter={adapter},candidates=3")
    floored = {"name": "floored", "method": spec, "mask_floor": -20}
    config.write_text(json.dumps(["plain", {"name": "twin"}, spec, floored]))
    close = LLM.close
    monkeypatch.setattr(LLM, "close", lambda llm: fed.append(llm.stats.tokens_fed) or close(llm))
    data = write_lines(tmp_path / "rows.jsonl", rows)
    for name, flags in (("apart", []), ("together", ["--together"])):
        done = cli(
            "eval", data, "--model", kit.folder, "--config", config, "--output", tmp_path / name, *flags
        )
        assert done.status == 0, done.err

    apart, together = fed
    assert together < apart / 2
    for system, entry in by_system(tmp_path / "together").items():
        assert entry["tokens_per_second"] is None
        ours, theirs = (saved_predictions(tmp_path / name, system) for name in ("together", "apart"))
        for one, other in zip(ours, theirs, strict=True):
            assert one.get("token_ids") == other.get("token_ids")
            assert one.get("scores", []) == pytest.approx(other.get("scores", []), abs=1e-3)


def test_differences_from_a_further_system(cli, kit, tmp_path, out, monkeypatch):
    answers = {"plain": ["a", "b", "b", "b"], "cad": ["x", "b", "b", "b"], "adacad": ["x", "x", "x", "b"]}
    script_answers(monkeypatch, answers)
    rows = [{"question": f"Secret {n}?", "context": "c", "answers": ["x"]} for n in range(4)]
    files = [write_lines(tmp_path / f"{name}.jsonl", rows) for name in ("one", "two")]
    command = [
        "eval",
        *files,
        "--model",
        kit.folder,
        "--output",
        out,
        *(f"--method={item}" for item in answers),
    ]
    assert cli(*command, "--also-against", "cad").status == 0

    found = by_system(out, "one")
    assert found["adacad"]["differences"]["match"]["value"] == 0.75
    assert found["adacad"]["also_against"]["cad"]["match"]["value"] == 0.5
    assert found["plain"]["also_against"]["cad"]["match"]["value"] == -0.25
    assert found["cad"]["also_against"] == {}
    averages = json.loads((out / "results.json").read_text())["averages"]
    assert averages[2]["also_against"]["cad"]["match"]["value"] == 0.5
    summary = (out / "summary.md").read_text()
    assert "less cad" in summary
    assert "+50.0 (" in summary
    assert "Secret" not in summary
    assert "'nobody' is not among the systems" in cli(*command, "--also-against", "nobody").err


def test_the_divergence_by_step_is_the_mean_of_the_traces(evaluate, out):
    evaluate("--task", "long", "--measure", "match", "--max-tokens", 3, "--ignore-eos")
    traces = [item["trace"] for item in saved_predictions(out, "cad")]
    means = [sum(trace[step]["divergence"] for trace in traces) / 4 for step in range(3)]
    assert [item["value"] for item in by_system(out)["cad"]["divergence_by_step"]] == pytest.approx(means)
    assert by_system(out)["plain"]["divergence_by_step"] == []
    assert f"{means[0]:.3f} (" in (out / "summary.md").read_text().partition("by step")[2]


def test_text_chars_scores_only_the_beginning(cli, kit, tmp_path, evaluate):
    def bits(name, text, *flags):
        data = write_lines(tmp_path / f"{name}.jsonl", [{"text": text}])
        cli("eval", data, "--model", kit.folder, "--method", "plain", "--output", tmp_path / name, *flags)
        return by_system(tmp_path / name)["plain"]["metrics"]["bits_per_byte"]

    assert bits("long", "Größe und Gewicht", "--text-chars", 5) == bits("short", "Größe")
    assert "--text-chars is for likelihood" in evaluate("--text-chars", 5, status=2).err


def test_shuffle_samples_a_sorted_file_and_its_translation_alike(tmp_path):
    def ids(rows, **settings):
        path = str(write_lines(tmp_path / "rows.jsonl", rows))
        return [row.id for row in load_task(DataSettings(path=path, shuffle=True, **settings)).dataset.rows]

    rows = [{"id": number, "question": "Why?", "answers": ["So."]} for number in range(100)]
    first, rest = ids(rows, limit=40), ids(rows, skip=40)
    assert sorted(first + rest) == list(range(100))
    assert 12 < sum(number >= 50 for number in first) < 28
    assert ids([row | {"question": "Warum?"} for row in reversed(rows)], limit=40) == first
