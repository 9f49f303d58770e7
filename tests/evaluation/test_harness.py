import lm_eval
import pytest
import torch
import yaml
from evaluating import by_system, saved_predictions
from files import questions, write_lines
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from safetensors.torch import load_file

from counterpoint import LLM, Request
from counterpoint.evaluation import systems
from counterpoint.evaluation.harness_model import CounterpointLM

pytestmark = pytest.mark.slow

WINDOW = 160
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
TASKS = {
    "choice": CHOICE | {"doc_to_text": "<c>{{context}}</c> {{question}} "},
    "empty": CHOICE | {"doc_to_text": "", "target_delimiter": ""},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{context * 14}}",
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{answers[0]}}",
        "generation_kwargs": {"until": ["\n", "e"], "max_gen_toks": 6, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [
        row | {"choices": ["Ann", "Bob", "the Cyd"], "label": at % 3} for at, row in enumerate(questions(6))
    ]
    data = {
        "data_files": {"test": str(write_lines(folder / "rows.jsonl", rows))},
        "cache_dir": str(folder / "cache"),
    }
    for name, task in TASKS.items():
        shared = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(shared | task))
    return folder


def responses(model, tasks, names, **settings):
    manager = TaskManager(include_path=tasks, include_defaults=False)
    outcome = lm_eval.simple_evaluate(
        model=model, tasks=names, task_manager=manager, bootstrap_iters=0, **settings
    )
    found = [own for name in names for sample in outcome["samples"][name] for own in sample["filtered_resps"]]
    return [part for own in found for part in (own if isinstance(own, tuple) else [own])], outcome["results"]


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (list(TASKS), {}),
        (["choice"], {"num_fewshot": 3}),
        (["choice", "write"], {"num_fewshot": 1, "apply_chat_template": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lost their start")
def test_plain_equals_lm_evals_own_class(tasks, chat_folder, names, settings):
    ours, _ = responses(CounterpointLM(LLM(chat_folder, max_model_len=WINDOW)), tasks, names, **settings)
    theirs, _ = responses(
        HFLM(chat_folder, max_length=WINDOW, device="cpu", dtype="float32"), tasks, names, **settings
    )
    for own, expected in zip(ours, theirs, strict=True):
        if isinstance(own, str):
            assert own.rstrip("\ufffd") == expected.rstrip("\ufffd")
        else:
            assert own == pytest.approx(expected, rel=1e-5, abs=1e-3)


def test_the_command_feeds_the_paired_report(cli, kit, llm, tasks, tmp_path, monkeypatch):
    out = tmp_path / "out"
    flags = (
        "harness",
        tasks / "choice.yaml",
        "--model",
        kit.folder,
        "--method",
        "plain",
        "--method",
        "cad",
        "--output",
        out,
    )
    assert "--context-between" in cli(*flags).err
    flags += "--context-between", "<c>...</c>", "--group-by", "label"
    assert cli(*flags).status == 0
    found = by_system(out)
    _, own = responses(CounterpointLM(llm), tasks, ["choice"])
    assert found["plain"]["metrics"] == pytest.approx(
        {name: own["choice"][f"{name},none"] for name in ("acc", "acc_norm")}
    )
    assert (found["cad"]["differences"]["acc"]["rows"], len(found["cad"]["groups"])) == (6, 3)
    request = Request(
        prompt="<c>Number 0 is Ann.</c> Who is number 0? ", contrast_prompt="<c></c> Who is number 0? "
    )
    expected = llm.score(request, [" Ann", " Bob", " the Cyd"], method="cad")
    assert saved_predictions(out, "cad")[0]["scores"] == pytest.approx(expected, abs=1e-3)
    monkeypatch.setattr(systems, "LLM", None)
    assert (cli(*flags).status, by_system(out)) == (0, found)


def test_the_command_on_written_answers_and_rolling_text(cli, kit, llm, tasks, tmp_path):
    files = [tasks / "write.yaml", tasks / "rolling.yaml"]
    assert (
        cli("harness", *files, "--model", kit.folder, "--method", "plain", "--output", tmp_path).status == 0
    )
    _, own = responses(CounterpointLM(llm), tasks, ["rolling"])
    assert by_system(tmp_path, "rolling")["plain"]["metrics"] == pytest.approx(
        {"bits_per_byte": own["rolling"]["bits_per_byte,none"]}
    )
    assert list(by_system(tmp_path, "write")["plain"]["metrics"]) == ["exact_match"]


def test_merges_are_systems(cli, kit, tmp_path):
    data, out = (
        write_lines(tmp_path / "a.jsonl", [{"text": "Some text."}, {"text": "More of it."}]),
        tmp_path / "out",
    )

    def compare(*merges):
        config = {"systems": ["plain", *({"merge": {"base": kit.base_folder} | merge} for merge in merges)]}
        (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
        return cli("eval", data, "--model", kit.folder, "--config", tmp_path / "a.yaml", "--output", out)

    result = compare({"method": "ties"}, {"method": "slerp"}, {"method": "linear", "weight": 0.25})
    assert result.status == 0, result.err
    found = by_system(out)
    assert list(found) == ["plain", "ties merge", "slerp merge", "linear merge"]
    assert len({entry["metrics"]["bits_per_byte"] for entry in found.values()}) == 4

    name = "model.layers.0.mlp.up_proj.weight"
    tuned, base = kit.model.state_dict()[name], kit.base.state_dict()[name]
    ties, linear = (
        load_file(next(out.glob(f"merges/{own}-*/*.safetensors")))[name] for own in ("ties", "linear")
    )
    torch.testing.assert_close(linear, 0.75 * tuned + 0.25 * base)
    change = base - tuned
    torch.testing.assert_close(ties, tuned + 0.5 * change * (change.abs() > change.abs().median()))

    assert "just returned" in compare({"method": "slerp", "parameters": {"t": 0}}).err
    assert "could not merge by blend" in compare({"method": "blend"}).err


def test_the_yaml_files_settings_reach_the_tasks(cli, kit, tasks, tmp_path):
    flags = "harness", tasks / "choice.yaml", "--config", tmp_path / "a.yaml", "--output", tmp_path / "out"
    config = {
        "model": kit.folder,
        "systems": ["cad"],
        "limit": 2,
        "shots": 1,
        "context_between": "<c>...</c>",
    }
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
    assert cli(*flags).status == 0
    assert [line["prompt"].count("<c>") for line in saved_predictions(tmp_path / "out", "cad")] == [2, 2]
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config | {"systems": [{"no_context": True}]}))
    assert "harness cannot apply no_context" in cli(*flags).err


def test_two_tasks_with_one_stem_are_refused(cli, kit, tasks, tmp_path):
    (twin := tmp_path / "choice.yaml").write_text((tasks / "write.yaml").read_text())
    flags = "--model", kit.folder, "--method", "plain", "--output", tmp_path / "out"
    assert "would both be named choice" in cli("harness", tasks / "choice.yaml", twin, *flags).err


def test_edited_examples_are_not_answered_from_disk(cli, kit, tasks, tmp_path):
    task = yaml.safe_load((tasks / "write.yaml").read_text()) | {"fewshot_split": "train", "num_fewshot": 1}
    task["dataset_kwargs"]["data_files"]["train"] = str(tmp_path / "train.jsonl")
    (tmp_path / "write.yaml").write_text(yaml.safe_dump(task))
    flags = "--model", kit.folder, "--method", "plain", "--output", tmp_path / "out", "--limit", 1
    for question in ("Old?", "Newer?"):
        row = questions(1)[0] | {"question": question, "choices": ["a"], "label": 0}
        write_lines(tmp_path / "train.jsonl", [row])
        assert cli("harness", tmp_path / "write.yaml", *flags).status == 0
        assert saved_predictions(tmp_path / "out", "plain")[0]["prompt"].startswith(question)
