import pytest
from files import read_lines, write_lines

from counterpoint import LLM, Completion, Usage
from counterpoint.datasets.source import Reading, Source
from counterpoint.evaluation.config import DataSettings
from counterpoint.evaluation.loading import load_task
from counterpoint.prompts.context import RequestContext

ROWS = [
    {
        "question": "Who wrote it?",
        "context": "Ann  Lee wrote it. Annex, said ann lee.",
        "answers": ["Lee", "Ann Lee"],
    },
    {"question": "Who sang?", "context": "Bob \\1 Ray sang.", "answers": ["Bob \\1 Ray"], "note": "kept"},
    {"question": "When?", "context": "In 1999, not 19999.", "answers": ["1999"]},
    {"question": "What year?", "context": "It was 1850.", "answers": ["1850"]},
    {"question": "How many?", "context": "Of 15 or 5.2, 5.", "answers": ["5"]},
    {"question": "Who?", "context": "Nobody.", "answers": ["Cyd"]},
]


@pytest.fixture
def build(cli, tmp_path):
    def run(command, *flags, rows=ROWS):
        (out := tmp_path / "out.jsonl").unlink(missing_ok=True)
        result = cli("build", command, write_lines(tmp_path / "in.jsonl", rows), "--output", out, *flags)
        assert result.status == 0, result.err
        return read_lines(out), result.err

    return run


def test_swap_takes_another_answer_of_the_same_kind(build):
    lines, err = build("swap")
    assert [(line["context"], line["answers"], line["kind"]) for line in lines] == [
        ("Bob \\1 Ray wrote it. Annex, said Bob \\1 Ray.", ["Bob \\1 Ray"], "person"),
        ("Ann Lee sang.", ["Ann Lee"], "person"),
        ("In 1850, not 19999.", ["1850"], "year"),
        ("It was 1999.", ["1999"], "year"),
    ]
    assert (lines[1]["original_answers"], lines[1]["note"]) == (["Bob \\1 Ray"], "kept")
    assert "no other row has an answer of their kind. The first is in.jsonl, line 5" in err
    assert "does not stand in their context. The first is in.jsonl, line 6" in err


def test_irrelevant_takes_another_context_that_lacks_the_answer(build):
    rows = [
        {"question": "Who wrote it?", "context": "Ann wrote it.", "answers": ["Ann"]},
        {"question": "Who sang?", "context": "Bob sang to ann.", "answers": ["Bob"]},
        {"question": "To whom?", "context": "Cyd wrote to Ann.", "answers": ["Ann"]},
    ]
    (line,), err = build("irrelevant", rows=rows)
    assert (line["answers"], line["original_context"]) == (["Bob"], "Bob sang to ann.")
    assert line["context"] in ("Ann wrote it.", "Cyd wrote to Ann.")
    assert "no other row has a context without their answer" in err


def test_swap_by_the_users_kinds(build):
    lines, _ = build(
        "swap",
        "--kind-column",
        "type",
        rows=[ROWS[3] | {"type": "n"}, ROWS[4] | {"type": "n"}, ROWS[2] | {"type": "n"}],
    )
    assert lines[1]["context"] == "Of 15 or 5.2, 1999."


def test_agree_puts_in_the_answer_given_without_context(build, kit, monkeypatch):
    asked = []

    def answer(llm, requests, **options):
        for request in requests:
            asked.append(request)
            yield Completion(" Zed.", [], "length" if len(asked) == 2 else "stop", "plain", Usage())

    monkeypatch.setattr(LLM, "generate_each", answer)
    lines, err = build("agree", "--model", kit.folder)
    assert [line["id"] for line in lines] == [1, 3, 4, 5]
    assert (lines[0]["context"], lines[0]["answers"]) == ("Zed wrote it. Annex, said Zed.", ["Zed"])
    assert not any(RequestContext(request).has_context for request in asked)
    assert "1 rows are left out because the model gave no answer" in err


def test_retrieve_ranks_passages_by_bm25(build, tmp_path):
    texts = [
        "cats purr and cats sleep",
        "dogs bark at cats",
        "北京是首都",
        "one two three four five owls hoot",
    ]
    corpus = write_lines(tmp_path / "corpus.jsonl", [{"text": text} for text in texts])
    rows = [
        {"question": question}
        for question in ("Cats?", "Why do dogs chase cats?", "首都在哪", "Owls?", "Zebras?")
    ]
    lines, err = build("retrieve", "--corpus", corpus, "--passage-words", 5, rows=rows)
    assert [line["context"] for line in lines] == [*texts[:3], "owls hoot"]
    assert "no passage shares a word" in err
    (tmp_path / "docs").mkdir()
    for name, text in zip("xy", texts, strict=False):
        (tmp_path / "docs" / f"{name}.md").write_text(text)
    lines, _ = build("retrieve", "--corpus", tmp_path / "docs", "--passages", 2, rows=rows[:1])
    assert lines[0]["context"] == [f"x\n{texts[0]}", f"y\n{texts[1]}"]


def test_hidden_files_are_no_part_of_a_corpus(build, tmp_path):
    corpus = tmp_path / ".shown"
    for name in ("a.md", ".b.md", ".private/c.txt", "sub/.git/d.txt", "__MACOSX/e.txt", "f.pdf"):
        (corpus / name).parent.mkdir(parents=True, exist_ok=True)
        (corpus / name).write_text(f"cats {name}")
    (line,), err = build("retrieve", "--corpus", corpus, "--passages", 9, rows=[{"question": "Cats?"}])
    assert line["context"] == ["a\ncats a.md"]
    assert "f.pdf cannot be read" in err


def test_the_questions_and_the_corpus_each_have_their_encoding(cli, tmp_path):
    (tmp_path / "in.csv").write_text("question\nJosé?\n", encoding="cp1252")
    command = [
        "build",
        "retrieve",
        tmp_path / "in.csv",
        "--encoding",
        "cp1252",
        "--corpus",
        tmp_path / "a.txt",
    ]
    for encoding, flags in (("utf-8", []), ("cp850", ["--corpus-encoding", "cp850"])):
        (tmp_path / "a.txt").write_text("José sang.", encoding=encoding)
        assert cli(*command, *flags, "--output", tmp_path / f"{encoding}.jsonl").status == 0
        assert read_lines(tmp_path / f"{encoding}.jsonl")[0]["context"] == "José sang."
    assert "--corpus-encoding" in cli(*command, "--output", tmp_path / "out.jsonl").err


def test_a_built_row_reads_back_with_the_same_gold(build, tmp_path):
    corpus = write_lines(tmp_path / "corpus.jsonl", [{"text": "cats purr", "tools": "none"}])
    golds = [
        {"tools": "hammer"},
        {"answers": []},
        {"option_1": "purr", "option_2": "bark", "answer": 1},
        {"answer": "They bark.", "ground_truth": "They purr."},
    ]
    build("retrieve", "--corpus", corpus, rows=[{"question": "Cats?", **gold} for gold in golds])
    rows = Source(tmp_path / "out.jsonl", Reading({"tools": ""}))
    assert [(row.answers, row.unanswerable, row.choice_labels) for row in rows] == [
        ((), False, ()),
        ((), True, ()),
        (("1",), False, ("1", "2")),
        (("They purr.",), False, ()),
    ]


def test_other_columns_never_replace_the_chosen_ones(build, tmp_path):
    corpus = write_lines(tmp_path / "corpus.jsonl", [{"text": "Katzen schnurren"}])
    row = {"id": "same", "question": "Cats?", "input": "x", "de": {"frage": "Katzen?", "level": 2}}
    flags = "--corpus", corpus, "--column", "question=de.frage", "--column", "id="
    lines, _ = build("retrieve", *flags, rows=[row, row])
    assert [(line["id"], line["question"]) for line in lines] == [(1, "Katzen?"), (2, "Katzen?")]
    assert (lines[0]["other_question"], lines[0]["other_input"], lines[0]["de"]) == ("Cats?", "x", row["de"])


def test_multiple_choice_stays_multiple_choice(build, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "CATS.TXT").write_text("cats purr")
    row = {"question": "Cats?", "choices": ["bark", "purr"], "answer": 1}
    build("retrieve", "--corpus", tmp_path / "docs", rows=[row])
    task = load_task(DataSettings(path=str(tmp_path / "out.jsonl")))
    assert (task.dataset.task, task.dataset.rows[0].answer) == ("choice", 1)
    row |= {"context": "Of 1 cat."}
    lines, err = build("swap", rows=[*ROWS, row])
    assert (len(lines), "is not among their choices. The first is in.jsonl, line 7" in err) == (4, True)
