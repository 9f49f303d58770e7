"""The tasks of `eval` that score given text."""

import json
import math

import pytest
import torch
from evaluating import by_system, saved_predictions
from files import read_lines, write_lines

from counterpoint import InputError
from counterpoint.evaluation.config import DataSettings
from counterpoint.evaluation.loading import load_task

CHOICES = [
    {
        "question": "Sky {topic}?",
        "choices": ["blue", "a very deep green", "red"],
        "answer": 0,
        "subject": "a",
    },
    {"question": "Grass?", "choices": ["on", "the green", "x"], "answer": 1, "subject": "b"},
    {"question": "Fire?", "choices": ["cold as ice", "wet", "hot"], "answer": 2, "subject": "b"},
]


def likelihood(kit, prompt, text):
    start = len(kit.tokenizer.encode(prompt))
    tokens = torch.tensor([kit.tokenizer.encode(prompt + text)])
    with torch.no_grad():
        return float(
            kit.model(tokens)
            .logits[0, start - 1 : -1]
            .log_softmax(-1)
            .gather(1, tokens[0, start:, None])
            .sum()
        )


def test_multiple_choice_by_text(evaluate, kit, data, out):
    write_lines(data, CHOICES)
    evaluate(methods=["plain"])
    scores = [
        [likelihood(kit, f"Question: {row['question']}\nAnswer:", f" {text}") for text in row["choices"]]
        for row in CHOICES
    ]
    assert [line["scores"] for line in saved_predictions(out, "plain")] == [
        pytest.approx(item, abs=1e-3) for item in scores
    ]

    def accuracy(size):
        picks = [
            max(range(3), key=lambda at: item[at] / size(row["choices"][at]))
            for item, row in zip(scores, CHOICES, strict=True)
        ]
        return sum(pick == row["answer"] for pick, row in zip(picks, CHOICES, strict=True)) / 3

    assert by_system(out)["plain"]["metrics"] == pytest.approx(
        {"accuracy": accuracy(lambda _: 1), "accuracy_norm": accuracy(len)}
    )


def test_multiple_choice_by_letter_with_examples_and_chat(evaluate, kit, chat_folder, data, out):
    write_lines(data, CHOICES)
    grass, fire = (
        "Grass?\nA. on\nB. the green\nC. x\nAnswer:",
        "Fire?\nA. cold as ice\nB. wet\nC. hot\nAnswer:",
    )
    flags = "--by-letter", "--examples", data, "--shots", 1
    evaluate(*flags, methods=["plain"])
    expected = [likelihood(kit, f"{grass} B\n\n{fire}", f" {letter}") for letter in "ABC"]
    assert saved_predictions(out, "plain")[2]["scores"] == pytest.approx(expected, abs=1e-3)
    evaluate(*flags, "--chat", "--model", chat_folder, methods=["plain"])
    prompt = (
        f"<|turn|>user\n{grass}<|end|><|turn|>assistant\nB<|end|><|turn|>user\n{fire}<|end|><|turn|>assistant"
    )
    expected = [likelihood(kit, prompt, f"\n{letter}") for letter in "ABC"]
    assert saved_predictions(out, "plain")[2]["scores"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("answers", [("0", "1", "2"), ("1", "2", "3"), ("A", "b", "(C)"), ("x", "y", "z")])
def test_the_right_choice_however_it_is_written(cli, kit, tmp_path, out, answers):
    (path := tmp_path / "a.csv").write_text(
        "Question,A,B,C,Answer\n" + "".join(f"Q,x,y,z,{item}\n" for item in answers)
    )
    assert cli("eval", path, "--model", kit.folder, "--method", "plain", "--output", out).status == 0
    assert [row["gold"] for row in read_lines(out / "rows.jsonl")] == [["x"], ["y"], ["z"]]


def test_bits_per_byte_covers_text_longer_than_the_window(evaluate, kit, data, out):
    texts = ["Größe über alles", "x" * 50]
    write_lines(data, [{"text": text} for text in texts])
    evaluate(methods=["plain"])
    bits = -sum(likelihood(kit, "", text) for text in texts) / math.log(2)
    assert by_system(out)["plain"]["metrics"] == pytest.approx({"bits_per_byte": bits / 69}, abs=1e-4)
    evaluate("--max-model-len", 16, methods=["plain"])
    assert saved_predictions(out, "plain")[1]["tokens"] == 50


def test_an_answer_that_could_be_an_index_or_a_text_is_refused(evaluate, data):
    write_lines(data, [{"question": "Q", "choices": ["1", "0"], "answer": "1"}])
    assert "line 1: the answer '1' could be" in evaluate(methods=["plain"], status=2).err
    evaluate("--answer-is", "text", methods=["plain"])


def test_choices_that_differ_only_in_case(evaluate, data, out):
    write_lines(data, [{"question": "Q", "choices": ["Polish", "polish"], "answer": "polish"}])
    evaluate(methods=["plain"])
    assert read_lines(out / "rows.jsonl")[0]["gold"] == ["polish"]


def test_letters_under_answers_are_multiple_choice(evaluate, data, out):
    write_lines(data, [{"question": "Q", "choices": ["red", "blue"], "answers": "B"}])
    evaluate(methods=["plain"])
    assert [(row["task"], row["gold"]) for row in read_lines(out / "rows.jsonl")] == [("choice", ["blue"])]


def right_choice(tmp_path, table):
    (path := tmp_path / "a.csv").write_text(table)
    row = load_task(DataSettings(path=str(path))).dataset.rows[0]
    return row.choices[row.answer]


@pytest.mark.parametrize(
    ("columns", "answer", "gold"),
    [
        ("option_1,option_2,option_3", "1", "x"),
        ("Choice 1,Choice 2,Choice 3", "2", "y"),
        ("option_1,option_2,option_3", "2.0", "y"),
        ("option_0,option_1,option_2", "1", "y"),
        ("option_1,option_2,option_3", "option_2", "y"),
        ("option_1,option_2,option_3", "C", "z"),
        ("option_a,option_b,option_c", "b", "y"),
    ],
)
def test_numbered_columns_say_how_the_answers_count(tmp_path, columns, answer, gold):
    assert right_choice(tmp_path, f"question,{columns},answer\nQ,x,y,z,{answer}\n") == gold


@pytest.mark.parametrize("table", ["choices,answer\nQ,x|y|z,1", "A,B,C,answer\nQ,x,y,z,2"])
def test_an_answer_that_could_count_from_0_or_from_1_is_refused(tmp_path, table):
    with pytest.raises(InputError, match="index or its number"):
        right_choice(tmp_path, f"question,{table}\n")


def test_scores_that_are_no_likelihood_get_no_verdict(evaluate, kit, data, out, tmp_path):
    texts = [{"text": f"Some text, number {number}."} for number in range(8)]
    other = write_lines(tmp_path / "other.jsonl", texts)
    write_lines(data, texts)
    methods = ["plain", "dola", kit.spec("lgcd:adapter={adapter}"), kit.spec("cd:amateur={amateur}")]
    result = evaluate(other, "--also-against", "dola", methods=methods)
    results = json.loads((out / "results.json").read_text())
    changes = [
        table["bits_per_byte"]
        for entry in results["results"] + results["averages"]
        for table in (entry["differences"], *entry["also_against"].values())
        if table
    ]
    assert {change["verdict"] for change in changes} == {"no verdict"}
    assert any(change["low"] > 0 for change in changes)
    assert "worse" not in result.out


def test_a_list_in_another_column_does_not_say_how_the_answers_count(data):
    write_lines(data, [{"question": "Q", "context": ["a", "b"], "A": "x", "B": "y", "answer": 1}])
    with pytest.raises(InputError, match="index or its number"):
        load_task(DataSettings(path=str(data)))
