"""What a row's cells mean: nested values, documents, golds and choices."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from files import write_lines

from counterpoint.datasets.source import Reading, Source


@pytest.fixture
def from_json(tmp_path):
    def read(reading=None, **cells):
        (row,) = Source(write_lines(tmp_path / "a.jsonl", [{"question": "Q", **cells}]), reading)
        return row

    return read


@pytest.fixture
def from_csv(tmp_path):
    def read(reading=None, **cells):
        pd.DataFrame([{"question": "Q", **cells}]).to_csv(tmp_path / "a.csv")
        (row,) = Source(tmp_path / "a.csv", reading)
        return row

    return read


def as_arrays(value):
    """A value as pandas holds it once it has come from Arrow."""
    if isinstance(value, dict):
        return {key: as_arrays(item) for key, item in value.items()}
    return np.array([as_arrays(item) for item in value]) if isinstance(value, list) else value


FERRY = {"title": "Ferry", "text": "Daily at 6.", "fare": "12 EUR"}
TURNS = [{"role": "system", "content": 'It\'s "late".\n'}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("column", "value", "field", "expected"),
    [
        ("answers", {"text": ["Mira Holt"], "answer_start": [0]}, "answers", ("Mira Holt",)),
        ("answers", {"text": [], "answer_start": []}, "unanswerable", True),
        ("answers", [], "unanswerable", True),
        ("answers", [{"text": "a|b", "answer_start": 3}, {"text": "it's"}], "answers", ("a|b", "it's")),
        ("answer", {"aliases": ["Annie"], "value": "Ann"}, "answers", ("Annie", "Ann")),
        ("choices", [1, -2, 30], "choices", ("1", "-2", "30")),
        ("choices", {"text": ["x", "y"], "label": ["1", "2"]}, "choice_labels", ("1", "2")),
        ("choices", [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}], "choices", ("x", "y")),
        ("choices", {"A": "x", "B": "y"}, "choice_labels", ("a", "b")),
        (
            "ctxs",
            [{"id": 7, "title": "T", "text": "a", "hasanswer": True, "score": 0.5}],
            "context",
            ("T\na",),
        ),
        ("context", [{"text": "a", "type": "text", "score": "80.6"}], "context", ("a",)),
        ("context", [{"text": "a", "type": "Ferry"}], "context", ("a\ntype: Ferry",)),
        ("context", [{"text": "a", "score": "3-1"}], "context", ("a\nscore: 3-1",)),
        ("context", [FERRY], "context", ("Ferry\nDaily at 6.\nfare: 12 EUR",)),
        ("context", {"title": ["T", "U"], "text": ["a", "b"]}, "context", ("T\na", "U\nb")),
        ("messages", TURNS, "messages", TURNS),
    ],
)
def test_nested_values_read_the_same_from_a_csv(from_json, from_csv, column, value, field, expected):
    assert getattr(from_json(**{column: value}), field) == expected
    for written in (json.dumps(value), str(value), str(as_arrays(value))):
        assert getattr(from_csv(**{column: written}), field) == expected


def test_a_dotted_path_reaches_into_a_cell_of_a_csv(from_csv):
    assert from_csv(Reading({"answers": "meta.names"}), meta={"names": ["a", "b"]}).answers == ("a", "b")


def test_a_list_that_numpy_shortened_fails_its_row(from_csv):
    assert "NumPy shortened" in from_csv(context=str(np.array(["a"] * 2000))).error


@pytest.mark.parametrize("text", ["P(A|B)", "a|b", "|x|", "[0, 1]", "[]", '{"text": "a"}'])
def test_a_json_string_is_one_answer(from_json, text):
    assert from_json(answer=text).answers == (text,)


def test_json_strings_are_lists_where_that_is_said(from_json):
    assert from_json(Reading(list_separator="|"), answer="a|b").answers == ("a", "b")
    assert from_json(possible_answers='["a", "b"]').answers == ("a", "b")
    assert from_json(answers="a|b").answers == ("a|b",)


@pytest.mark.parametrize(
    "text",
    [
        "P(A|B)",
        "|x| + 1",
        "{x | x > 0}",
        "{1, 2}",
        "[1,000]",
        "[1] [2]",
        "[sic]",
        '{"city": "Rome"}',
        "(1, 2)",
    ],
)
def test_a_cell_that_only_looks_like_a_list_is_one_answer(from_csv, text):
    assert from_csv(answer=text).answers == (text,)


@pytest.mark.parametrize(
    "text", ['[{"name": "Ferry", "fare": 12}]', "[1, 2]", '[["a", "b"]]', "[1] See [2]", '{"A": 1, "B": 2}']
)
def test_a_context_that_lists_no_documents_stays_text(from_json, from_csv, text):
    assert from_json(context=text).context == from_csv(context=text).context == (text,)


def test_a_string_in_json_loses_nothing_to_unpacking(from_json):
    text = json.dumps([FERRY | {"id": "F7"}])
    assert from_json(context=text).context == (text,)


@pytest.mark.parametrize("cells", [{}, {"answers": None}, {"answers": ""}, {"answers": [], "answer": "a"}])
def test_a_missing_gold_is_not_an_empty_one(from_json, cells):
    assert not from_json(**cells).unanswerable


@pytest.mark.parametrize(
    "name",
    ["reference", "ground_truth", "ground_truths", "expected_output", "gold", "golden_answers", "ideal"],
)
def test_an_answer_beside_the_gold_is_some_systems_output(from_json, from_csv, name):
    for read in (from_json, from_csv):
        assert read(answer="Rome", **{name: "Paris"}).answers == ("Paris",)


def test_when_answer_is_the_gold(from_json):
    assert from_json(answer="Rome", ground_truth=None).answers == ()
    assert from_json(answer="Rome", reference=None).answers == ("Rome",)
    assert from_json(answer=None, reference="A long text.").answers == ()
    assert from_json(answer="B", A="x", B="y", reference="Page 3").answers == ("B",)
    assert from_json(Reading({"answer": "answer"}), answer="Rome", reference="Page 3").answers == ("Rome",)


def test_deepevals_columns(from_json):
    row = from_json(actual_output="Rome", expected_output="Paris", context=None, retrieval_context=["a", "b"])
    assert (row.answers, row.context) == (("Paris",), ("a", "b"))
    assert from_json(context=["a"], retrieval_context=["a"]).context == ("a",)
    assert "could each be the context" in from_json(context=["a"], retrieval_context=["b"]).error


def test_alpacas_columns(tmp_path):
    records = [{"instruction": "Shorten.", "input": text, "output": "Short."} for text in ("Long.", "")]
    records.append({"instruction": "Shorten.", "output": "Short."})
    rows = Source(write_lines(tmp_path / "a.jsonl", records))
    assert [(row.question, row.context, row.reference) for row in rows] == [
        ("Shorten.", ("Long.",), "Short."),
        ("Shorten.", (), "Short."),
        ("Shorten.", (), "Short."),
    ]


@pytest.mark.parametrize(
    ("names", "answer", "labels", "gold"),
    [
        (["option_1", "option_2"], "1", ("1", "2"), "1"),
        (["choice0", "choice1"], "1", ("0", "1"), "1"),
        (["Option A", "Option B"], "Option B", ("a", "b"), "b"),
    ],
)
def test_columns_of_choices_label_them(from_csv, names, answer, labels, gold):
    row = from_csv(answer=answer, **dict(zip(names, "xy", strict=True)))
    assert (row.choices, row.choice_labels, row.answer) == (("x", "y"), labels, gold)


@pytest.mark.parametrize("value", [pd.Timestamp("2020-01-02"), datetime.date(2020, 1, 2), Decimal(1), {"x"}])
def test_an_object_in_a_cell_may_hold_pythons_other_values(from_csv, value):
    assert from_csv(answers={"text": ["Ann"], "noted": value}).answers == ("Ann",)


def test_answers_that_are_objects_with_no_text_fail_their_row(from_json, from_csv):
    for read in (from_json, from_csv):
        assert "--column answers=COLUMN.KEY" in read(answers=[{"name": "Ann"}]).error
