import itertools

import lm_eval
import pytest
import tiny
import torch
import yaml
from evaluating import by_system, saved_predictions
from files import questions, write_lines
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tokenizers.processors import TemplateProcessing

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
    parts = []
    for name in names:
        for sample in outcome["samples"].get(name, []):
            for response in sample["filtered_resps"]:
                parts += response if isinstance(response, tuple) else [response]
    return parts, outcome["results"]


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
    for response, expected in zip(ours, theirs, strict=True):
        if isinstance(response, str):
            assert response.rstrip("\ufffd") == expected.rstrip("\ufffd")
        else:
            assert response == pytest.approx(expected, rel=1e-5, abs=1e-3)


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
    _, figures = responses(CounterpointLM(llm), tasks, ["choice"])
    assert found["plain"]["metrics"] == pytest.approx(
        {name: figures["choice"][f"{name},none"] for name in ("acc", "acc_norm")}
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
    _, figures = responses(CounterpointLM(llm), tasks, ["rolling"])
    assert by_system(tmp_path, "rolling")["plain"]["metrics"] == pytest.approx(
        {"bits_per_byte": figures["rolling"]["bits_per_byte,none"]}
    )
    assert list(by_system(tmp_path, "write")["plain"]["metrics"]) == ["exact_match"]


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


def ask(model, *prompts, **settings):
    return model.generate_until([Instance("generate_until", {}, (text, settings), 0) for text in prompts])


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Goes from each word to the next of a fixed text, whatever came before."""
    words = ["?", "<think>", "maybe", ";", "Bob", "</think>", "Ann", ".", "more", "</s>"]
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([word for word in words if len(word) > 1])
    ids = tokenizer.convert_tokens_to_ids(words)
    model = tiny.random_model("llama", vocab_size=len(tokenizer), tie_word_embeddings=False)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        for place, (word, following) in enumerate(itertools.pairwise(ids)):
            model.model.embed_tokens.weight[word, place] = model.lm_head.weight[following, place] = 1
    return tiny.save(tmp_path_factory.mktemp("thinker"), model, tokenizer)


@pytest.mark.parametrize("prompt", ["Who?", "Who?<think>"])
def test_only_what_follows_the_reasoning_is_graded(thinker, prompt):
    ours, theirs = CounterpointLM(LLM(thinker)), HFLM(thinker, device="cpu", think_end_token="</think>")
    assert ask(ours, prompt, until=["."]) == ask(theirs, prompt, until=["."]) == ["Ann"]
    assert ask(ours, prompt, until=[";", "."]) == ["Ann"]
    assert ask(ours, prompt, until=[]) == ["Ann.more"]
    with pytest.warns(UserWarning, match="still reasoning"):
        assert ask(ours, prompt, until=["."], max_gen_toks=3) == [""]


def test_repeats_are_different_samples_and_a_seed_repeats_them(llm):
    def samples(**options):
        return ask(CounterpointLM(llm, **options), *["Go"] * 8, temperature=2.0, max_gen_toks=8, until=[])

    assert len(set(samples(seed=1))) == 8
    assert samples(seed=1) == samples(seed=1) != samples(seed=2)
    torch.manual_seed(0)
    first = samples()
    torch.manual_seed(0)
    assert samples() == first != samples()


@pytest.mark.filterwarnings("ignore:.*lost their start")
@pytest.mark.parametrize("size", [19, 20, 30, 90])
def test_a_nearly_full_prompt_loses_its_start_and_not_its_answer(kit, size):
    llm, prompt = LLM(kit.folder, max_model_len=32), "<c>" + "0123456789" * 9
    prompt = prompt[: size - 4] + "</c>"
    expected = ask(HFLM(kit.folder, max_length=32, device="cpu"), prompt, max_gen_toks=12, until=[])
    unweighted = CounterpointLM(llm, "cad:alpha=0", context_between=[("<c>", "</c>")])
    for model in (CounterpointLM(llm), unweighted):
        answers = ask(model, prompt, max_gen_toks=12, until=[])
        assert answers[0].rstrip("\ufffd") == expected[0].rstrip("\ufffd")
    ((logprob, _),) = unweighted.loglikelihood([Instance("loglikelihood", {}, (prompt, " Ann"), 0)])
    assert -100 < logprob < 0


@pytest.fixture
def scripted(cli, kit, tmp_path):
    """Writes tasks whose rows hold their scores, and gives our figures beside lm-eval's."""
    (tmp_path / "scores.py").write_text("def given(doc, results):\n    return doc['scores']\n")

    def write(name, metric, values, **settings):
        rows = write_lines(tmp_path / f"{name}.jsonl", [{"scores": {metric: value}} for value in values])
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(rows)}, "cache_dir": str(tmp_path / "data")},
            "test_split": "test",
            "output_type": "generate_until",
            "doc_to_text": "Go",
            "doc_to_target": "on",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 1},
            "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
        }
        text = yaml.safe_dump(task | settings) + "process_results: !function scores.given\n"
        (tmp_path / f"{name}.yaml").write_text(text)

    def run(name):
        flags = "--model", kit.folder, "--method", "plain"
        return cli("harness", tmp_path / f"{name}.yaml", *flags, "--output", tmp_path / "out")

    return write, run


@pytest.mark.parametrize("metric", ["f1", "exact_match", "score"])
@pytest.mark.parametrize("values", [[100, 100, 100, 0], [100.0, 100.0, 100.0, 0.0, 100.0]])
def test_metrics_from_0_to_100_keep_their_scale(scripted, tmp_path, metric, values):
    write, run = scripted
    write("one", metric, values)
    assert run("one").status == 0
    interval = by_system(tmp_path / "out")["plain"]["intervals"][metric]
    assert 0 <= interval["low"] < interval["value"] == sum(values) / len(values) < interval["high"] <= 100


@pytest.mark.parametrize(("by_size", "expected"), [(False, 0.5), (True, 0.2)])
def test_a_group_is_weighted_as_it_asks(scripted, llm, tmp_path, by_size, expected):
    write, run = scripted
    write("small", "acc", [1, 1])
    write("large", "acc", [0] * 8)
    rule = {"metric": "acc", "weight_by_size": by_size}
    group = {"group": "both", "task": ["small", "large"], "aggregate_metric_list": [rule]}
    (tmp_path / "both.yaml").write_text(yaml.safe_dump(group))
    result = run("both")
    assert result.status == 0, result.err
    interval = by_system(tmp_path / "out")["plain"]["intervals"]["acc"]
    _, figures = responses(CounterpointLM(llm), tmp_path, ["both"])
    assert interval["value"] == pytest.approx(expected) == figures["both"]["acc,none"]
    assert 0 <= interval["low"] < expected < interval["high"] <= 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unsafe_code": True}, "marked unsafe_code"),
        ({"doc_to_text": "{{ scores.acc / 0 }}"}, "ZeroDivisionError"),
        ({"generation_kwargs": {"until": ["."], "max_gen_toks": 5000}}, "Set max_tokens lower"),
    ],
)
def test_a_task_that_cannot_run_gets_a_message(scripted, settings, message):
    write, run = scripted
    write("one", "acc", [1], **settings)
    result = run("one")
    assert (result.status, message in result.err) == (2, True)


def test_a_tokenizer_that_appends_eos_scores_as_one_that_does_not(kit, llm):
    tokenizer = tiny.byte_tokenizer()
    ends = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    requests = [Instance("loglikelihood", {}, ("Answer:", choice), 0) for choice in (" Y", " N")]
    scores = [CounterpointLM(model).loglikelihood(requests) for model in (LLM(kit.model, tokenizer), llm)]
    assert [score for score, _ in scores[0]] == pytest.approx([score for score, _ in scores[1]], abs=1e-4)
