"""Every format, saved as people and their programs save it, reads as the clean file does."""

import csv
import datetime
import io
import json
import re
import unicodedata
import zipfile
from types import SimpleNamespace

import pandas as pd
import pytest
from files import write_lines
from openpyxl import Workbook, load_workbook

from counterpoint import InputError
from counterpoint.datasets.source import Reading, Source

HEADER = ["id", "question", "context", "answer"]
TABLE = [
    ["007", "Où est-il; et quand?", 'He said "no", twice.\nThen left.', "NA"],
    ["1e3", "How many?", "Count: 1,5", "1.50"],
    ["null", "=1+1", "한국어 text", "None"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in TABLE]
CLEAN = [(id, question, (context,), (answer,)) for id, question, context, answer in TABLE]


def read(path, **reading):
    rows = Source(path, Reading(**reading)).checked()
    return [row.error or (row.id, row.question, row.context, row.answers) for row in rows]


def as_csv(rows=(HEADER, *TABLE), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def workbook(path, **sheets):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for number, row in enumerate(rows, 1):
            for column, value in enumerate(row, 1):
                cell = sheet.cell(number, column, value[0] if isinstance(value, tuple) else value)
                if isinstance(value, tuple):
                    cell.number_format = value[1]
                elif value == "=1+1":
                    cell.data_type = "s"
    book.save(path)
    return path


LINES = "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in RECORDS)
TEXTS = {
    "clean.csv": as_csv(),
    "semicolons.csv": as_csv(delimiter=";"),
    "tabs.tsv": as_csv(delimiter="\t"),
    "tabs.csv": as_csv(delimiter="\t"),
    "excel.csv": "\ufeffsep=;\r\n" + as_csv(delimiter=";", lineterminator="\r\n"),
    "mac.csv": as_csv().replace("\n", "\r"),
    "title.csv": as_csv([["Questions, 2026", "", "", ""], [], HEADER, *TABLE]),
    "empty-rows.csv": as_csv([HEADER, [], TABLE[0], [""] * 4, ["  "], *TABLE[1:], [""] * 4]),
    "case.CSV": as_csv([["ID ", "Question", "CONTEXT", "Gold Answer"], *TABLE]),
    "aliases.csv": as_csv([["uid", "query", "passage", "ground_truth"], *TABLE]),
    "spaces.csv": as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "more-columns.csv": as_csv([["", *HEADER, "note", ""], *(["0", *row, "x", ""] for row in TABLE)]),
    "joined.csv": as_csv([HEADER, TABLE[0], HEADER, *TABLE[1:]]),
    "decomposed.csv": unicodedata.normalize("NFD", as_csv()),
    "clean.jsonl": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("}\n", "}\r\n\r\n").rstrip(),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "lines.json": LINES,
    "array.json": "\ufeff" + json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}),
    "columns.json": pd.DataFrame(RECORDS).to_json(),
    "index.json": pd.DataFrame(RECORDS).to_json(orient="index"),
    "split.json": pd.DataFrame(RECORDS).to_json(orient="split"),
    "table.json": pd.DataFrame(RECORDS).to_json(orient="table"),
    "lists.json": json.dumps(pd.DataFrame(RECORDS).to_dict(orient="list")),
    "upper.json": json.dumps([{key.upper(): value for key, value in record.items()} for record in RECORDS]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_files(tmp_path, name):
    assert read(saved(tmp_path, name, TEXTS[name])) == CLEAN


@pytest.mark.parametrize("name", ["clean.csv", "clean.jsonl", "array.json"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "gb18030"])
def test_other_encodings_are_named_by_the_user(tmp_path, name, encoding):
    path = saved(tmp_path, name, TEXTS["lines.json" if name == "array.json" else name], encoding)
    with pytest.raises(InputError, match="--encoding"):
        read(path)
    assert read(path, encoding=encoding) == CLEAN


@pytest.mark.parametrize("name", ["clean.csv", "clean.jsonl", "lines.json"])
@pytest.mark.parametrize(("encoding", "named"), [("utf-16", "utf-8"), ("utf-8-sig", "cp1252")])
def test_a_byte_order_mark_wins_over_the_named_encoding(tmp_path, name, encoding, named):
    assert read(saved(tmp_path, name, TEXTS[name], encoding), encoding=named) == CLEAN


def test_workbooks(tmp_path):
    offset = [
        [],
        ["", "My questions"],
        ["", *HEADER],
        ["", *TABLE[0]],
        [],
        *(["", *row] for row in TABLE[1:]),
    ]
    assert read(workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=offset)) == CLEAN
    two = workbook(tmp_path / "b.xlsx", old=[HEADER, TABLE[0]], new=[HEADER, *TABLE])
    with pytest.raises(InputError, match=r"sheets old, new. Choose one with --sheet"):
        read(two)
    assert read(two, sheet="new") == CLEAN


def test_a_workbooks_numbers_read_as_they_are_shown(tmp_path):
    values = [23, 2.5, (1.5, "0.00"), (0.5, "0%"), True, datetime.date(2026, 11, 2), "=A1", "#N/A"]
    rows = [
        [(number, "000"), "Why?", value, datetime.date(2026, 1, 1)] for number, value in enumerate(values)
    ]
    found = read(workbook(tmp_path / "a.xlsx", data=[["id", "question", "answer", "added"], *rows]))
    shown = ["23", "2.5", "1.50", "50%", "TRUE"]
    assert found[:5] == [(f"00{number}", "Why?", (), (text,)) for number, text in enumerate(shown)]
    for error, cause in zip(
        found[5:], ["row 7: its answer is a date", "no saved result", "#N/A"], strict=True
    ):
        assert cause in error


def test_excels_number_formats(tmp_path):
    shown = {
        (0.075, "#,##0.0%"): "7.5%",
        (2.5, "0"): "3",
        (0.25, "0 %"): "25 %",
        (1.005, "0.00"): "1.01",
        (1234.5, '#,##0.00 "€"'): "1,234.50 €",
        (2.5, '0.0" mg"'): "2.5 mg",
        (-1234.5, "$#,##0.00"): "-$1,234.50",
        (-1234, '_(* #,##0_);_(* (#,##0);_(* "-"_);_(@_)'): "(1,234)",
        (-2.5, r"0\ [$€-407];[Red]\-0\ [$€-407]"): "-3 €",
        (-5, "0;[Red]0"): "-5",
        (-0.001, "0.00"): "0.00",
        (2.5, "0.0#"): "2.5",
        (5, '0"%"'): "5%",
    }
    others = [";;;", "000-0000", "# ?/?", "0.00E+00", '0.0,,"M"', "[>=100]0;0.0", "[DBNum1]0"]
    cells = [*shown, *((3, other) for other in others)]
    found = read(
        workbook(tmp_path / "a.xlsx", data=[["question", "answer"], *(["Q", cell] for cell in cells)])
    )
    assert [row[3] for row in found[: len(shown)]] == [(text,) for text in shown.values()]
    for error, other in zip(found[len(shown) :], others, strict=True):
        assert f"its answer is 3 in the format {other!r}" in error


def test_strict_open_xml(tmp_path):
    usual = workbook(tmp_path / "a.xlsx", data=[HEADER, *TABLE])
    namespace = re.compile(
        rb"http://schemas.openxmlformats.org/(spreadsheetml|officeDocument|drawingml)/2006/"
    )
    with zipfile.ZipFile(usual) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            part = old.read(name).replace(b"<workbook ", b'<workbook conformance="strict" ')
            new.writestr(name, namespace.sub(rb"http://purl.oclc.org/ooxml/\1/", part))
    assert read(tmp_path / "b.xlsx") == CLEAN


@pytest.mark.parametrize("name", ["test.csv", "test.jsonl", "test.csv.gz"])
def test_a_data_set_folder_gives_what_its_file_gives_alone(tmp_path, name):
    rows = [["007", "When?", "2026-01-02", "NA"], ["008", "True?", "2026-01-03", "1.50"]]
    frame = pd.DataFrame(rows, columns=HEADER)
    (folder := tmp_path / "set").mkdir()
    if "csv" in name:
        frame.to_csv(folder / name, index=False)
    else:
        frame.to_json(folder / name, orient="records", lines=True)
    assert read(folder) == [(id, question, (context,), (answer,)) for id, question, context, answer in rows]


def test_arrows_types_give_back_what_was_written(tmp_path):
    from datasets import ClassLabel, Dataset, Features, List, Value

    features = {
        "question": Value("string"),
        "context": Value("float32"),
        "label": ClassLabel(names=["no", "yes"]),
        "original_answers": {"text": List(Value("string"))},
        "choices": List(Value("float32")),
    }
    record = {"question": "Q", "context": 0.1, "label": 1, "choices": [0.1, 2.7, 3]}
    record["original_answers"] = {"text": ["Ann", "Annie"]}
    dataset = Dataset.from_list([record, record | {"label": -1}], Features(features))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.with_format("numpy", columns=["label"]).save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        row, unlabelled = Source(tmp_path / name)
        assert (row.context, row.answers, row.choices) == (("0.1",), ("yes",), ("0.1", "2.7", "3"))
        assert (row.original_answers, unlabelled.answers) == (("Ann", "Annie"), ())


def test_parquet_and_data_set_folders(tmp_path):
    frame = pd.DataFrame(RECORDS)
    frame.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == CLEAN
    (tmp_path / "set").mkdir()
    frame.to_parquet(tmp_path / "set" / "test.parquet")
    frame[:1].to_parquet(tmp_path / "set" / "train.parquet")
    with pytest.raises(InputError, match=r"splits train, test. Choose one with --split"):
        read(tmp_path / "set")
    assert read(tmp_path / "set", split="test") == CLEAN


def test_a_name_goes_to_the_datasets_library(monkeypatch):
    import datasets

    asked = []
    builder = SimpleNamespace(name="parquet", config=SimpleNamespace(data_files={}))
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *names: builder)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *names, split: asked.append((*names, split)) or datasets.Dataset.from_list(RECORDS),
    )
    assert read("owner/set.v2", subset="de", split="test") == CLEAN
    assert asked == [("owner/set.v2", "de", "test")]


@pytest.mark.parametrize("cell", ['["a b", "it\'s"]', "['a b', \"it's\"]", "['a b' \"it's\"]", "a b | it's"])
def test_lists_in_one_cell(tmp_path, cell):
    assert read(saved(tmp_path, "a.csv", as_csv([["question", "answers"], ["Why?", cell]])))[0][3] == (
        "a b",
        "it's",
    )


def test_nested_values_and_mapped_columns(tmp_path):
    record = {
        "Frage": "Why?",
        "meta": {"key": 7},
        "ctxs": [{"title": "T", "text": "one"}, {"page_content": "[1] two"}],
        "answers": {"text": ["a", 5], "answer_start": [0, 1]},
    }
    path = write_lines(tmp_path / "a.jsonl", [record])
    assert read(path, columns={"question": "frage", "id": "meta.key"}) == [
        (7, "Why?", ("T\none", "[1] two"), ("a", "5"))
    ]


def test_one_column_may_hold_separators(tmp_path):
    assert [row[1] for row in read(saved(tmp_path, "a.csv", "question\nWho, me?\nA; B?\n"))] == [
        "Who, me?",
        "A; B?",
    ]


@pytest.mark.parametrize("separator", ["\t", ","])
def test_a_file_with_no_quoting_keeps_its_quotation_marks(tmp_path, separator):
    contexts = ['"Salt Road" is a novel.', '"Yes."', 'A 5" nail']
    text = f"question{separator}context\n" + "".join(f"Q{separator}{context}\n" for context in contexts)
    assert [row[2] for row in read(saved(tmp_path, "a.tsv", text))] == [(context,) for context in contexts]


def test_an_empty_last_cell_does_not_hide_a_stray_separator(tmp_path):
    _, shifted = read(saved(tmp_path, "a.csv", "question,context,answer\nA,b,\nWho, me?,b,\n"))
    assert "line 3: it has 4 cells, and the header 3" in shifted


def test_a_file_that_is_saved_while_it_is_read_is_refused(tmp_path):
    rows = iter(Source(saved(tmp_path, "a.csv", as_csv())))
    next(rows)
    saved(tmp_path, "a.csv", as_csv([HEADER, TABLE[2]]))
    with pytest.raises(InputError, match="saved again while it was being read"):
        next(rows)


def test_a_row_with_too_many_or_too_few_cells_fails_alone(tmp_path):
    good, long, short = read(saved(tmp_path, "a.csv", "question,context\nA,b\nWho, me?,b\nC\n"))
    assert good == (1, "A", ("b",), ())
    assert "line 3: it has 3 cells, and the header 2" in long
    assert "line 4: its context is missing" in short


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "Frage,Antwort\na,b\n", "begins 'Frage,Antwort', and has no header"),
        ("a.csv", "question,context\n", "has no rows"),
        ("a.csv", 'question,context\nA,b\n"B,c\nD,e\n', "line 3: a quotation mark"),
        ("a.csv", "question,question\na,b\n", "could each be the question"),
        ("a.csv", "question,gold_answer,ground_truth\na,b,c\n", "--column 'answer=gold_answer'"),
        ("a.json", '[{"question": "a"},]', "not valid JSON"),
        ("a.json", '{"train": [{"question": "a"}], "test": [{"question": "b"}]}', "under 'train' and 'test'"),
        ("a.xlsx", "question\na\n", "not an xlsx workbook"),
        ("a.parquet", "question\na\n", "not a whole Parquet file"),
        ("a.xls", "", "format of .* is unknown"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(saved(tmp_path, name, text))


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("counterpoint.datasets.records.MAX_LINE_CHARACTERS", 100)
    with pytest.raises(InputError, match="line 2 is over the limit of 100"):
        read(write_lines(tmp_path / "a.jsonl", [{"question": "a"}, {"question": "a" * 200}]))


@pytest.mark.parametrize("header", [["question", "team"], ["question"]])
def test_a_title_that_is_a_columns_name_is_no_header(tmp_path, header):
    rows = [["Questions"], [], header, ["Who?", "finance"][: len(header)]]
    for path in (saved(tmp_path, "a.csv", as_csv(rows)), workbook(tmp_path / "a.xlsx", data=rows)):
        assert read(path) == [(1, "Who?", (), ())]


def test_a_row_of_columns_names_is_no_header(tmp_path):
    rows = [["question", "A", "B", "C"], ["Who?", "x", "y", "z"], ["Which field?", "text", "label", "seed"]]
    for path in (saved(tmp_path, "a.csv", as_csv(rows)), workbook(tmp_path / "a.xlsx", data=rows)):
        assert [row[1] for row in read(path)] == ["Who?", "Which field?"]


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    rows = [["question", "context"], ["A", "one"], ["B"], ["C", "two"], [], ["D"]]
    book = load_workbook(path := workbook(tmp_path / "a.xlsx", data=rows))
    for cells in ("B2:B3", "A4:A5", "B4:B5"):
        book.active.merge_cells(cells)
    book.save(path)
    assert [row[1:3] for row in read(path)] == [("A", ("one",)), ("B", ("one",)), ("C", ("two",)), ("D", ())]


def test_a_damaged_sheet_says_so(tmp_path):
    whole = workbook(tmp_path / "a.xlsx", data=[HEADER, *TABLE])
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: -200 if name.endswith("sheet1.xml") else None])
    with pytest.raises(InputError, match="not an xlsx workbook"):
        read(tmp_path / "b.xlsx")


def test_choices_keep_their_places(tmp_path):
    def choices(path):
        return next(iter(Source(path))).choices

    assert choices(saved(tmp_path, "a.csv", "question,A,B,C,D\nQ,x,,z,\n")) == ("x", "", "z")
    listed = {"question": "Q", "choices": ["x", None, "z"]}
    assert choices(write_lines(tmp_path / "a.jsonl", [listed])) == ("x", "", "z")
    many = {"question": "Q"} | {f"option_{number}": f"o{number}" for number in range(1, 12)}
    assert choices(write_lines(tmp_path / "a.jsonl", [many])) == tuple(f"o{n}" for n in range(1, 12))


def test_prompts_are_verbatim(tmp_path):
    (row,) = Source(write_lines(tmp_path / "a.jsonl", [{"prompt": "a\r\nb", "contrast_prompt": "\n"}]))
    assert (row.prompt, row.contrast_prompt) == ("a\r\nb", "\n")


def test_labels_are_text_that_a_person_would_write(tmp_path):
    rows = [["question", "day", "team"], ["Q", datetime.date(2026, 1, 2), "cafe\u0301"]]
    (row,) = Source(workbook(tmp_path / "a.xlsx", data=rows))
    assert (row.label("day"), row.label("team")) == ("2026-01-02", "caf\xe9")
    (row,) = Source(saved(tmp_path, "a.csv", "question,team\nQ\n"))
    assert row.label("team") == ""
    frame = pd.DataFrame({"question": ["Q"], "days": [[datetime.date(2026, 1, 2)]], "tags": [["한"]]})
    frame.to_parquet(tmp_path / "a.parquet")
    (row,) = Source(tmp_path / "a.parquet")
    assert (row.label("days"), row.label("tags")) == ('["2026-01-02"]', '["한"]')


@pytest.mark.parametrize(("names", "answer"), [(["0", "1"], 1), (["first", "second"], 1), (["y", "x"], "x")])
def test_a_class_label_beside_choices_still_points_at_its_choice(tmp_path, names, answer):
    from datasets import ClassLabel, Dataset

    dataset = Dataset.from_list([{"question": "Q", "choices": ["x", "y"], "label": 1}])
    dataset.cast_column("label", ClassLabel(names=names)).to_parquet(tmp_path / "a.parquet")
    assert [row.answer for row in Source(tmp_path / "a.parquet")] == [answer]


def test_a_map_in_parquet_is_an_object(tmp_path):
    import pyarrow as pa
    from pyarrow.parquet import write_table

    context = pa.array([[("title", "T"), ("text", "x")]], pa.map_(pa.string(), pa.string()))
    write_table(pa.table({"question": ["Q"], "context": context}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [(1, "Q", ("T\nx",), ())]


def test_a_slice_of_a_folder_of_text_files_is_not_read_with_guessed_types(tmp_path):
    saved(tmp_path, "test.csv", "question,answer\nQ,007\n")
    with pytest.raises(InputError, match="has the splits test"):
        read(tmp_path, split="test[:1]")


def test_two_stray_quotation_marks_do_not_join_rows(tmp_path):
    text = 'question\tcontext\nA\t"Salt Road is long.\nB\tIt measures 5"\n'
    contexts = [row[2] for row in read(saved(tmp_path, "a.tsv", text))]
    assert contexts == [('"Salt Road is long.',), ('It measures 5"',)]
    quoted = 'question\tcontext\nA\t"One\ttwo\nthree"\n'
    assert read(saved(tmp_path, "b.tsv", quoted)) == [(1, "A", ("One\ttwo\nthree",), ())]
