"""`eval` from end to end: its tasks, its settings and its refusals."""

import csv
import gc
import json
import weakref

import pytest
import yaml
from evaluating import by_system, saved_predictions, script_answers
from filelock import FileLock
from files import questions, read_lines, write_lines
from internals import module_of

from counterpoint import LLM, InputError, Request
from counterpoint.evaluation import plots, report, systems
from counterpoint.evaluation.config import DataSettings, read_evaluation
from counterpoint.evaluation.loading import load_task
from counterpoint.evaluation.measures.scorer_models import other_languages

CUSTOM_METHODS = """
from counterpoint.methods import ContextContrast, Ruling

WEIGHT = 1.0

class First(ContextContrast):
    name = "eval-first"
    def rule(self, step):
        return Ruling(step.logprobs[0] - WEIGHT * step.logprobs[1])

class Second(ContextContrast):
    name = "eval-second"
    def rule(self, step):
        return Ruling(step.logprobs[0] - 0.5 * step.logprobs[1])
"""


def test_question_answering_from_end_to_end(evaluate, kit, out, llm):
    result = evaluate("--limit", 3, methods=["adacad: floor=0.1", "plain"])
    found = by_system(out)
    entry = found["adacad: floor=0.1"]
    assert {key: entry[key] for key in ("dataset", "model", "method", "rows", "failed")} == {
        "dataset": "data",
        "model": kit.folder,
        "method": "adacad: floor=0.1",
        "rows": 3,
        "failed": 0,
    }
    assert list(entry["metrics"]) == ["match", "exact", "f1"]
    assert entry["tokens_per_second"] > 0
    assert found["plain"]["differences"] == {}
    assert "no clear difference" in result.out

    requests = [Request(row["question"], context=row["context"]) for row in questions(3)]
    expected = llm.generate(requests, method="adacad:floor=0.1", max_tokens=32, first_line=True, trace=True)
    assert [line["token_ids"] for line in saved_predictions(out, "adacad: floor=0.1")] == [
        item.token_ids for item in expected
    ]
    largest = sum(max(step.weight for step in item.trace) for item in expected) / 3
    assert entry["diagnostics"]["max_weight"] == pytest.approx(largest, abs=1e-4)
    assert entry["intervals"].keys() == entry["metrics"].keys() | entry["diagnostics"].keys()


def test_figures_differences_groups_and_averages(evaluate, data, out, tmp_path, monkeypatch):
    rows = [
        {"question": "Q", "context": "C", "answers": ["new"], "original_answers": ["old"], "half": i // 10}
        for i in range(20)
    ]
    write_lines(data, rows)
    other = write_lines(tmp_path / "other.jsonl", rows[:10])
    script_answers(
        monkeypatch, {"plain": ["new"] * 5 + ["old one"] * 15, "cad": ["new"] * 10 + ["a new one"] * 10}
    )
    result = evaluate(other, "--group-by", "Half", "--format", "markdown")
    plain, cad = by_system(out, "data").values()
    assert plain["metrics"] == {"match": 0.25, "exact": 0.25, "f1": 0.25}
    assert cad["metrics"] == pytest.approx({"match": 1, "exact": 0.5, "f1": 5 / 6})
    assert (plain["diagnostics"]["kept_original"], cad["diagnostics"]["kept_original"]) == (0.75, 0)
    assert (cad["differences"]["match"]["value"], cad["differences"]["match"]["verdict"]) == (0.75, "better")
    assert [(group["value"], group["differences"]["match"]["value"]) for group in cad["groups"]] == [
        ("0", 0.5),
        ("1", 1),
    ]
    averages = json.loads((out / "results.json").read_text())["averages"]
    assert [item["metrics"]["match"] for item in averages] == [0.375, 1]
    assert result.out == (out / "table.md").read_text()
    assert "25.0 (11.2 to 46.9)" in result.out
    assert r"match, \%" in (out / "table.tex").read_text()
    first = next(csv.DictReader((out / "table.csv").open(encoding="utf-8-sig")))
    assert (first["system"], first["data"], first["average"]) == ("plain", "0.25", "0.375")

    evaluate("--baseline", "cad")
    assert by_system(out)["plain"]["differences"]["match"]["verdict"] == "worse"


def test_every_system_is_scored_on_the_same_rows(evaluate, data, out, monkeypatch):
    write_lines(data, [*({"question": f"{n}?", "context": "c", "answers": ["x"]} for n in range(6)), "{"])
    failure = {"error": "too long"}
    answers = {"plain": ["x"] + ["y"] * 5, "cad": ["x", "y"] + [failure] * 4, "arr": [failure] * 6}
    script_answers(monkeypatch, answers)
    result = evaluate(methods=answers, status=1)
    plain, cad, arr = by_system(out).values()
    assert (plain["metrics"]["match"], cad["metrics"]["match"], arr["metrics"]) == (0.5, 0.5, {})
    assert (plain["rows"], plain["failed"], cad["failed"], cad["differences"]["f1"]["rows"]) == (7, 1, 5, 2)
    assert "5 rows of cad on data failed" in result.err
    assert "data (qa, 2 of 7 rows)" in result.out


def test_a_row_that_a_metric_leaves_out_for_one_system_is_left_out_for_all(
    evaluate, out, tmp_path, monkeypatch
):
    script_answers(monkeypatch, {"plain": ["aa", "aa", "aaaaaa", "aaaaaa"], "cad": ["aaa", "aaa", "", ""]})
    (code := tmp_path / "m.py").write_text("def size(example):\n    return len(example.text) or None\n")
    evaluate("--metric", f"{code}:size")
    assert [entry["metrics"]["size"] for entry in by_system(out).values()] == [2, 3]


@pytest.mark.parametrize("fields", [{"answers": ["x"]}, {"choices": ["x", "y"], "answer": 0}])
def test_a_blank_context_runs_without_the_context_method(evaluate, kit, data, out, fields):
    write_lines(data, [{"question": "Why?", "context": context, **fields} for context in ("Because.", " ")])
    recall = kit.spec("lgcd:adapter={adapter}")
    result = evaluate("--max-tokens", 4, methods=["plain", "cad", recall, f"cad + {recall}"])
    assert "1 of 2 rows have no context" in result.out

    def second_answer(system):
        prediction = saved_predictions(out, system)[1]
        return prediction.get("token_ids") or prediction["scores"]

    assert second_answer("cad") == pytest.approx(second_answer("plain"), abs=1e-4)
    assert second_answer(f"cad + {recall}") == pytest.approx(second_answer(recall), abs=1e-4)
    assert second_answer(recall) != second_answer("plain")


def test_a_row_with_no_answer_is_scored_on_declining(evaluate, data, out, monkeypatch):
    golds = [["Ann"], ["Bob"], [], []]
    write_lines(data, [{"question": "Who?", "context": "C", "answers": gold} for gold in golds])
    unsure = "The text does not say."
    script_answers(
        monkeypatch, {"plain": ["Ann", "Bob", "Cyd", "Dan"], "cad": ["Ann", unsure, unsure, unsure]}
    )
    evaluate()
    plain, cad = by_system(out).values()
    assert list(plain["metrics"]) == ["match", "exact", "f1", "answered_wrongly", "declined_wrongly"]
    assert list(plain["metrics"].values()) == [0.5, 0.5, 0.5, 1, 0]
    assert list(cad["metrics"].values()) == [0.75, 0.75, 0.75, 0, 0.5]


def test_empty_answers_mark_the_task_only_for_questions_in_todays_folders(data):
    def task(row, **more):
        write_lines(data, [row | {"context": "C", "answers": []}])
        return load_task(DataSettings(path=str(data)), **more).dataset.task

    asked = {"question": "Who?"}
    assert [task(asked), task(asked, released_defaults=True), task({})] == ["qa", "long", "summary"]


def test_the_papers_measures_have_names_of_their_own(evaluate, data, out, monkeypatch):
    write_lines(data, [{"question": "Dose?", "answers": ["2.5 mg"]}])
    script_answers(monkeypatch, {"plain": ["25 mg"]})
    evaluate("--measure", "match,substring", methods=["plain"])
    assert by_system(out)["plain"]["metrics"] == {
        "match": 0, "exact": 0, "f1": 0.5, "substring": 1, "squad_exact": 1, "squad_f1": 1,
    }  # fmt: skip


@pytest.mark.parametrize("gold", ["reference", "ground_truth", "expected_output"])
def test_another_tools_file_is_graded_against_its_gold(evaluate, data, out, monkeypatch, gold):
    write_lines(data, [{"question": "Who?", "contexts": ["C"], "answer": "Bob", gold: "Ann"}])
    script_answers(monkeypatch, {"plain": ["Bob"], "cad": ["Ann"]})
    evaluate()
    assert [entry["metrics"]["exact"] for entry in by_system(out).values()] == [0, 1]


@pytest.mark.parametrize("measure", ["match", "substring", "rouge", "language"])
def test_a_named_measure_that_scores_no_row_is_an_error(evaluate, data, monkeypatch, measure):
    write_lines(data, [{"question": "Who?", "context": "C"}])
    script_answers(monkeypatch, {"plain": ["Bob"], "cad": ["Ann"]})
    assert f"The measure {measure} scores no row" in evaluate("--measure", measure, status=2).err


@pytest.mark.parametrize(
    "odd",
    [
        {"question": "Why?", "context": "C", "reference": "Because of many things, told at length."},
        {"question": "Which?", "context": "C", "choices": ["x", "y"], "answer": "B"},
        {"context": "C", "summary": "In short."},
    ],
)
@pytest.mark.parametrize("short_answers", [1, 3])
def test_a_file_of_two_tasks_is_refused(evaluate, data, odd, short_answers):
    write_lines(data, [*questions(short_answers), odd])
    assert f"line {short_answers + 1} is" in evaluate(status=2).err


def test_answers_that_may_be_a_list_are_refused(tmp_path):
    def answers(cell, column="answers", **settings):
        (path := tmp_path / "a.csv").write_text(f"question,{column}\nWho?,{cell}\n")
        return load_task(DataSettings(path=str(path), **settings)).dataset.rows[0].answers

    with pytest.raises(InputError, match="one answer or several"):
        answers("Ann; Annie")
    assert answers("Ann; Annie", list_separator=";") == ("Ann", "Annie")
    assert answers("Ann; Annie", list_separator="|") == answers("Ann; Annie", "answer") == ("Ann; Annie",)
    assert answers("['Ann; Annie']") == ("Ann; Annie",)


def test_a_chat_answer_gets_room_to_finish(evaluate, chat_folder, out):
    def length(*flags):
        result = evaluate("--limit", 1, "--ignore-eos", *flags, methods=["plain"])
        assert "data: 1 of 1 answers of plain" in result.out
        assert "were cut off" in result.out.splitlines()[0]
        return by_system(out)["plain"]["diagnostics"]["answer_tokens"]

    chat = "--model", chat_folder, "--max-model-len", 256
    assert length(*chat) > 100
    assert length(*chat, "--truncate") == 64
    assert length(*chat, "--max-tokens", 5) == 5
    assert length(*chat, "--no-chat", "--task", "summary", "--measure", "match") == 100
    page = (out / "report.html").read_text()
    assert page.index("were cut off") < page.index("Each difference")


def test_the_report_shows_the_whole_conversation(evaluate, chat_folder, data, out, monkeypatch):
    turns = [("user", "Call me Mira."), ("assistant", "Gladly."), ("user", "Who am I?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    write_lines(data, [{"messages": messages, "context": "C", "answers": ["Mira"]}])
    script_answers(monkeypatch, {"plain": ["Bob"], "cad": ["Mira"]})
    evaluate("--model", chat_folder)
    for shown in (read_lines(out / "rows.jsonl")[0]["question"], (out / "report.html").read_text()):
        assert all(text in shown for _, text in turns)


def test_no_secret_is_stored(evaluate, out, monkeypatch):
    script_answers(monkeypatch, {"plain": ["a"] * 4})
    monkeypatch.setattr(systems, "loading_for", lambda methods, loading: {})
    flags = "--judge-url", "http://name:hunter2@127.0.0.1:1/v1", "--engine-arg", "hf_token=hunter2"
    result = evaluate(*flags, "--measure", "match", methods=["plain"])
    written = "".join(path.read_text() for path in out.rglob("*") if path.is_file())
    assert "hf_token" in written
    assert "hunter2" not in written + result.out + result.err


def test_limit_all_lifts_every_limit_of_a_yaml_file(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "model: m\nlimit: 5\ndata: [a, {path: b, limit: 2}]\nsystems: [cad]"
    )
    limits = [[data.limit for data in read_evaluation({"limit": n}, path).data] for n in (None, "3", "all")]
    assert limits == [[5, 2], [3, 2], [None, None]]


def test_no_context_asks_the_bare_question(evaluate, out, llm):
    evaluate("--no-context", "--max-tokens", 5, methods=["plain"])
    assert (
        saved_predictions(out, "plain")[0]["token_ids"]
        == llm.generate("Who is number 0?", max_tokens=5, first_line=True).token_ids
    )


def test_only_what_changed_is_generated_again(evaluate, data, out, tmp_path, monkeypatch):
    asked = []
    generate = LLM.generate_each
    monkeypatch.setattr(
        LLM,
        "generate_each",
        lambda llm, requests, **more: (
            asked.append((requests[0].method, len(requests))) or generate(llm, requests, **more)
        ),
    )
    (code := tmp_path / "mine.py").write_text(CUSTOM_METHODS)

    def rerun(*flags, methods=("plain", "eval-first", "eval-second")):
        asked.clear()
        evaluate("--method-file", code, "--max-tokens", 3, *flags, methods=methods)
        return asked

    assert rerun("--limit", 3, methods=["plain"]) == [("plain", 3)]
    assert rerun() == [("plain", 1), ("eval-first", 4), ("eval-second", 4)]
    code.write_text(CUSTOM_METHODS.replace("0.5", "0.7") + "# A comment\n")
    assert rerun() == [("eval-second", 4)]
    file = out / by_system(out)["plain"]["predictions"]
    file.write_bytes(file.read_bytes()[:-20])
    assert rerun() == [("plain", 1)]
    assert len(read_lines(file)) == 4

    texts = [line["text"] for line in read_lines(file)]
    write_lines(
        data,
        [row | {"answers": [text.strip() or "x"]} for row, text in zip(questions(4), texts, strict=True)],
    )
    monkeypatch.setattr(systems, "LLM", None)
    assert rerun() == []
    assert by_system(out)["plain"]["metrics"]["exact"] > 0.5


def test_yaml_systems_hold_one_model_at_a_time(cli, kit, data, out, tmp_path, monkeypatch):
    loaded = []

    def load(*arguments, **more):
        assert not any(model() for model in loaded)
        llm = LLM(*arguments, **more)
        loaded.append(weakref.ref(module_of(llm)))
        return llm

    monkeypatch.setattr(systems, "LLM", load)
    config = {
        "model": kit.folder,
        "max-tokens": 4,
        "data": [{"path": str(data), "name": "mine", "limit": 2}],
        "systems": [
            {"name": "tuned", "temperature": 0.7, "ignore_eos": True},
            {"name": 2026, "model": kit.base_folder, "max_tokens": 2, "ignore_eos": True},
            {"name": "recall", "method": f"lgcd:adapter={kit.adapter_folder},threshold=0.5"},
        ],
    }
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
    gc.collect()
    assert cli("eval", "--config", tmp_path / "a.yaml", "--output", out).status == 0
    found = by_system(out, "mine")
    assert (list(found), len(loaded)) == (["tuned", "2026", "recall", "recall control"], 2)
    assert found["recall control"]["method"] == "lgcd:base=self,threshold=0.5"
    assert [found[name]["diagnostics"]["answer_tokens"] for name in ("tuned", "2026")] == [4, 2]


def test_sampled_rows_get_their_own_repeatable_noise(evaluate, data, out, tmp_path):
    write_lines(data, [{"prompt": "Once"}] * 3)
    flags = "--temperature", 1, "--max-tokens", 8, "--measure", "diversity"
    texts = []
    for folder in (out, tmp_path / "again"):
        evaluate(*flags, "--output", folder, methods=["plain"])
        texts.append([line["text"] for line in saved_predictions(folder, "plain")])
    assert texts[0] == texts[1]
    assert len(set(texts[0])) == 3


def test_sensitivity_is_the_gap_in_rank_correlation(evaluate, out, tmp_path):
    other = write_lines(tmp_path / "other.jsonl", questions(8)[4:])
    evaluate(other, "--max-tokens", 3, "--conflicting", "data", "--agreeing", "other")
    (gap,) = json.loads((out / "results.json").read_text())["sensitivity"]
    rhos = [by_system(out, name)["cad"]["diagnostics"]["rho"] for name in ("other", "data")]
    assert (gap["system"], gap["value"]) == ("cad", pytest.approx(rhos[0] - rhos[1]))


def test_a_metric_of_ones_own(evaluate, out, tmp_path, monkeypatch):
    script_answers(monkeypatch, {"plain": ["a"] * 4, "cad": ["abc"] * 4})
    (code := tmp_path / "m.py").write_text(
        "def size(example):\n    return len(example.text) + len(example.row['id'])\n"
    )
    evaluate("--metric", f"{code}:size")
    assert (
        by_system(out)["cad"]["metrics"]["size"],
        by_system(out)["cad"]["differences"]["size"]["value"],
    ) == (5, 2)
    code.write_text("def size(example):\n    return len(example.text) > 1\n")
    evaluate("--metric", f"{code}:size", "--limit", 2)
    change = by_system(out)["cad"]["differences"]["size"]
    assert (change["value"], change["high"], change["verdict"]) == (1, 1, "no clear difference")
    code.write_text("def size(example):\n    pass\n")
    assert "size scored no row" in evaluate("--metric", f"{code}:size", status=2).err
    code.write_text("def size(example):\n    return 1 / 0\n")
    assert (
        "size failed on data.jsonl, line 1: ZeroDivisionError"
        in evaluate("--metric", f"{code}:size", status=2).err
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--no-context"], "cad can run no row of data"),
        (["--method", "plain"], "Two systems are named 'plain'"),
        (["--baseline", "nobody"], "not among the systems"),
        (["--group-by", "colour"], "no column 'colour'"),
        (["--measure", "bleu"], "has no measure 'bleu'"),
        (["--measure", "facts"], "need an endpoint"),
        (["--measure", "entailment", "--entailment-model", "./absent"], "no model folder"),
        (["--metric", "absent.py:f"], "not a Python file"),
        (["--shots", "2"], "--shots needs"),
        (["--task", "choice", "--method", "contrastive-search"], "two choices or more"),
        (["--conflicting", "data"], "each name one of the data sets"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(evaluate, monkeypatch, flags, cause):
    monkeypatch.setattr(systems, "LLM", None)
    assert cause in evaluate(*flags, status=2).err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("systems: [{metod: cad}]", "unknown key 'metod'"),
        ("limit: 1\nlimit: 2", "the key limit is repeated"),
        ("systems: [cad]\nlimit: few", "limit cannot be 'few'"),
        ("systems:\n\t- cad", "not valid YAML"),
        ("systems:\n- name: cad\n  method:", "line 3 is not valid YAML: method has no value"),
        ("sytems: [cad]", "unknown key 'sytems'"),
        ("systems: [cad]\nmax_batch: many", "max_batch cannot be 'many'"),
        pytest.param("data: " + "[" * 600, "not valid YAML", id="nested"),
        ("systems: [cad]\nseed: 2026-13-45", "not valid YAML"),
    ],
)
def test_mistakes_in_yaml(evaluate, tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    assert cause in evaluate("--config", tmp_path / "a.yaml", methods=[], status=2).err


def test_one_stem_twice_and_one_folder_twice_are_refused(evaluate, out, tmp_path):
    (twin := tmp_path / "Data.csv").write_text("question,context,answers\na,b,c\n")
    assert "would both be named" in evaluate(twin, status=2).err
    with FileLock(out / ".lock"):
        assert "Another run is writing" in evaluate(status=2).err
    (tmp_path / "report.html").write_text("mine")
    assert "no evaluation wrote" in evaluate("--output", tmp_path, status=2).err


def test_yaml_values_mean_what_was_typed(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        'model: m\ntrust_remote_code: "false"\nmax_model_len: "512"\nrevision: 0123456\nbaseline: 1.10\n'
        "data: [{path: a.csv, name: 2026-01-02, columns: {seed: , id: no}}]\n"
        "systems: [{name: 1.10, stop: [007, no]}, {name: no, chat: no}]\n"
    )
    found = read_evaluation({}, path)
    assert [system.name for system in found.systems] == ["1.10", "no"]
    first, second = found.systems
    assert first.loading == {"trust_remote_code": False, "max_model_len": 512, "revision": "0123456"}
    assert (list(first.options["stop"]), second.chat) == (["007", "no"], False)
    assert (found.comparison.baseline, found.data[0].name) == ("1.10", "2026-01-02")
    assert found.data[0].columns == {"seed": "", "id": "no"}


def test_a_limit_that_leaves_only_bad_rows_says_why(evaluate, data):
    write_lines(data, ["{", *questions(2)])
    assert "line 1: not JSON" in evaluate("--limit", 1, status=2).err


def test_columns_of_options_are_ignored(evaluate, data, out):
    write_lines(data, [row | {"tools": "hammer", "method": ["mail"]} for row in questions(2)])
    evaluate("--max-tokens", 1, "--group-by", "tools")
    assert [group["value"] for group in by_system(out)["cad"]["groups"]] == ["hammer"]


def test_a_malformed_conversation_fails_alone(evaluate, chat_folder, data, out):
    good = {"messages": [{"role": "user", "content": "Hi"}]}
    write_lines(data, [good, {"messages": [{"from": "human", "value": "Hi"}]}])
    evaluate("--model", chat_folder, "--max-tokens", 2, "--measure", "diversity", methods=["plain"], status=1)
    assert by_system(out)["plain"]["failed"] == 1
    assert other_languages(load_task(DataSettings(path=str(data))).dataset) == []


@pytest.mark.parametrize("beams", [1, 2])
def test_every_kind_of_method_is_reported_with_its_own_answers(evaluate, kit, llm, out, beams, monkeypatch):
    monkeypatch.setattr(report, "draw_all", plots.draw_all)
    lgcd = kit.spec("lgcd:adapter={adapter},threshold=0.02")
    methods = ["coiecd", "dola", kit.spec("cd:amateur={amateur}"), lgcd]
    methods += ["contrastive-search"] if beams == 1 else []
    evaluate("--max-tokens", 3, "--beams", beams, methods=methods)

    found, rows = by_system(out), read_lines(out / "rows.jsonl")
    assert list(found) == [*methods, "lgcd:base=self,threshold=0.02"]
    assert "How often the gate would open" in (out / "report.html").read_text()
    requests = [Request(row["question"], context=row["context"]) for row in questions(4)]
    for method, entry in found.items():
        expected = llm.generate(requests, method=method, max_tokens=3, beams=beams, first_line=True)
        assert [row["systems"][method]["answer"] for row in rows] == [answer.text for answer in expected]
        assert entry["diagnostics"]["answer_tokens"] == sum(len(answer.token_ids) for answer in expected) / 4
        assert ("f1" in entry["differences"]) == (method != "coiecd")
        assert method in (out / "report.html").read_text()
        if method == lgcd:
            gate_rate = sum(answer.gate_rate for answer in expected) / 4
            assert entry["diagnostics"]["gate_rate"] == pytest.approx(gate_rate)


def test_a_template_is_refused_for_verbatim_prompts(cli, kit, tmp_path):
    data = write_lines(tmp_path / "qa.jsonl", [{"prompt": "Sky:", "answer": "blue"}])
    flags = "--method", "plain", "--template", "qa", "--output", tmp_path / "out"
    result = cli("eval", data, "--model", kit.folder, *flags)
    assert (result.status, "a template cannot apply" in result.err) == (2, True)


def test_mostly_empty_answers_get_a_warning(evaluate, out, monkeypatch):
    script_answers(monkeypatch, {"plain": ["", " ", "\n", "a"], "cad": ["", "", "a", "a"]})
    evaluate()
    warnings = json.loads((out / "results.json").read_text())["warnings"]
    assert [item.split(",")[0] for item in warnings] == ["3 of 4 answers of plain on data are empty"]


def test_a_row_with_no_reference_is_not_graded_against_a_systems_output(data):
    write_lines(data, [{"question": "Q", "answer": "Rome", "reference": gold} for gold in ("", "Paris")])
    without_gold, with_gold = load_task(DataSettings(path=str(data))).dataset.rows
    assert "--column answer=answer" in without_gold.error
    assert (with_gold.error, with_gold.answers) == (None, ("Paris",))


def test_a_long_text_beside_a_question_is_not_left_unread(data):
    write_lines(data, [{"question": "Q", "answer": "Rome", "text": "A long text. " * 10}])
    with pytest.raises(InputError, match="context=text"):
        load_task(DataSettings(path=str(data)))
    assert load_task(DataSettings(path=str(data)), released_defaults=True).dataset.task == "qa"
