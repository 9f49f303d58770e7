"""Documents in each form, files and folders, and `retrieve`."""

import io
import sys

import pytest
import tiny
from files import read_lines, write_lines
from office import pdf_bytes, write_word
from serving import say

from counterpoint import CounterpointWarning, Document, InputError, read_documents
from counterpoint.documents.retrieval import PASSAGE_CHARACTERS, pick_passages

FACT = "The mill closed in 1902."
TEXT = f"The sky is grey. {FACT}"


def best_source(llm, context, **options):
    return llm.check(FACT, context=context, **options).sentences[0].sources[0]


def names(source):
    return source.document, source.id, source.title, source.metadata


@pytest.mark.parametrize("kind", ["ours", "mapping", "langchain", "llamaindex", "node"])
def test_each_kind_of_document_keeps_its_names(llm, kind):
    from langchain_core.documents import Document as LangChain
    from llama_index.core.schema import Document as LlamaIndex
    from llama_index.core.schema import NodeWithScore, TextNode

    metadata = {"title": "History", "page": 3}
    document = {
        "ours": Document(TEXT, "History", "a7", metadata),
        "mapping": {"text": TEXT, "title": "History", "id": "a7", "metadata": metadata},
        "langchain": LangChain(TEXT, id="a7", metadata=metadata),
        "llamaindex": LlamaIndex(text=TEXT, id_="a7", metadata=metadata),
        "node": NodeWithScore(node=TextNode(text=TEXT, id_="a7", metadata=metadata), score=0.5),
    }[kind]
    source = best_source(llm, ["Cats purr.", document])
    assert names(source) == (1, "a7", "History", metadata)
    assert TEXT[source.start : source.end] == source.text == FACT

    cited = llm.generate("When?", context=[document], max_tokens=30, cite=True, cite_threshold=1e-9)
    assert cited.token_ids == llm.generate("When?", context=f"History\n{TEXT}", max_tokens=30).token_ids
    spans = [span for citation in cited.citations for span in (*citation.sources, *citation.evidence)]
    assert {(span.id, span.title) for span in spans} == {("a7", "History")}


@pytest.mark.parametrize(
    ("document", "cause"), [({"body": "x"}, "the key text"), (7, "holds 7"), ({"text": 7}, "not int")]
)
def test_a_document_of_no_known_form_is_refused(llm, document, cause):
    with pytest.raises(InputError, match=cause):
        llm.generate("When?", context=[document])


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "files"
    (root / "inner").mkdir(parents=True)
    (root / "a.PDF").write_bytes(pdf_bytes("The sky is grey.", FACT))
    write_word(root / "inner" / "b.docx", "Cats purr.")
    (root / "c.html").write_text("<title>x</title><script>var hidden;</script><p>Caf&eacute; <b>noir</b></p>")
    (root / "d.md").write_bytes("\ufeff# Dogs\r\n\r\nThey bark.  \r\n".encode())
    for name in (".env", "~$b.docx"):
        (root / name).write_text("A secret.")
    return root


def test_a_folder_is_read_whole_but_for_hidden_files(folder):
    read = [(item.title, item.metadata.get("page"), item.text) for item in read_documents(folder)]
    assert read == [
        ("a.PDF", 1, "The sky is grey."),
        ("a.PDF", 2, FACT),
        ("c.html", None, "x\n\nCafé noir"),
        ("d.md", None, "# Dogs\n\nThey bark."),
        ("b.docx", None, "Cats purr."),
    ]


def test_a_citation_names_the_file_and_the_page_and_a_string_is_no_path(llm, folder):
    source = best_source(llm, ["Hello.", folder])
    assert names(source) == (1, str(folder / "a.PDF"), "a.PDF", {"source": str(folder / "a.PDF"), "page": 2})
    assert not llm.check(FACT, context=[str(folder / "a.PDF")]).supported


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("scan.pdf", pdf_bytes(None), "OCR"),
        ("locked.pdf", pdf_bytes(FACT, password="x"), "damaged or locked"),
        ("cut.pdf", pdf_bytes(FACT)[:90], "damaged or locked"),
        ("cut.docx", b"PK", "damaged or locked"),
        ("deep.html", b"<font>a" * 5000, "too deeply"),
        ("old.txt", "Café".encode("latin-1"), "UTF-8|utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*({cause})"):
        read_documents(folder / name)
    with pytest.warns(CounterpointWarning, match=name):
        assert len(read_documents(folder)) == 5


def test_html_with_open_tags_or_inside_a_form_is_read_whole(tmp_path):
    lines = [f"Line {number}." for number in range(300)]
    for tag in ("<p>", "<br><font>"):
        (tmp_path / "a.html").write_text("<form>" + "".join(tag + line for line in lines))
        assert list(filter(None, read_documents(tmp_path / "a.html")[0].text.splitlines())) == lines


def test_a_file_that_is_no_text_gets_no_advice_on_encodings(tmp_path):
    with pytest.raises(InputError, match="kind that is not read"):
        read_documents(write_word(tmp_path / "a.xlsx"))


def test_a_title_alone_is_quoted(llm):
    assert best_source(llm, [Document("Cats purr.", title=FACT)]).text == FACT


@pytest.mark.usefixtures("say_is_known")
def test_chat_forgets_turns_before_an_answer_is_cut_off(cli, chat_folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Go on.\n" * 4))
    result = cli(
        "chat",
        "--model",
        chat_folder,
        "--max-model-len",
        400,
        "--method",
        say(tiny.byte_tokenizer(), "z" * 100),
    )
    assert (result.out.split(), "are forgotten" in result.err) == (["z" * 100] * 4, True)


def test_nothing_is_left_out_silently(folder, tmp_path):
    (folder / "photo.png").write_bytes(b"")
    (folder / "loop").symlink_to(folder)
    (folder / "half.pdf").write_bytes(pdf_bytes(FACT, None))
    with pytest.warns(CounterpointWarning) as warned:
        read_documents(folder)
    told = " ".join(str(warning.message) for warning in warned)
    assert all(part in told for part in ("photo.png", "loop", "half.pdf have no text, and may be scans: 2"))
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="holds no text"):
        read_documents(tmp_path / "empty")


def test_without_the_extra_its_install_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "kreuzberg", None)
    with pytest.raises(InputError, match=r"pip install .*\[documents\]"):
        read_documents(folder)


FILLER = " ".join(f"Line {number} tells of rivers and hills." for number in range(3000))


def test_retrieve_reads_only_what_fits_and_cites_the_place_in_the_whole(llm):
    text = f"{FILLER} {FACT} {FILLER}"
    source = best_source(llm, [FILLER, Document(text, "History", "a7")], retrieve=1)
    assert (source.document, source.id, text[source.start : source.end]) == (1, "a7", FACT)
    asked = {"context": [FILLER, text], "retrieve": 1, "max_tokens": 1}
    assert llm.generate("When did the mill close?", **asked).usage.prompt_tokens < PASSAGE_CHARACTERS + 200
    assert "No passage shares a word" in llm.generate("Zebras?", **asked).notes[0]


def test_retrieve_finds_text_that_has_no_spaces():
    (passage,), fits = pick_passages(
        ["天空是灰色的。" * 400 + "磨坊在去年关闭了。" + "河流向北。" * 400], "磨坊何时关闭", 1
    )
    assert (fits, "磨坊在去年关闭了。" in passage) == (True, True)


@pytest.mark.usefixtures("say_is_known")
def test_chat_answers_each_line_and_names_the_file_and_the_page(
    cli, chat_folder, folder, monkeypatch, tmp_path
):
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("When did the mill close?\n\n/clear\nAnd?\n/exit\nNo more.\n")
    )
    method = say(tiny.byte_tokenizer(), f"{FACT} It had 44 wheels.")
    flags = ["--method", method, "--system", "Be brief."]
    result = cli("chat", "--model", chat_folder, "--context-file", folder, *flags)
    assert result.status == 0, result.err
    assert result.out.count(f"{FACT} It had 44 wheels.\n") == 2
    assert f"a.PDF, page 2: {FACT}" in result.out
    assert [line[-17:] for line in result.out.splitlines() if "UNSUPPORTED" in line] == [
        "It had 44 wheels."
    ] * 2


def test_generate_takes_a_system_message_and_a_pdf(cli, chat_folder, library, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf_bytes(FACT))
    flags = ["--context-file", tmp_path / "a.pdf", "--system", "Be brief.", "--max-tokens", 9]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]
    wanted = library.generate(messages=messages, context=FACT, max_tokens=9)
    assert cli("generate", "When?", "--model", chat_folder, *flags).out.strip() == wanted.text.strip()


def test_build_retrieve_reads_every_kind_of_file(cli, folder, tmp_path):
    questions = write_lines(
        tmp_path / "q.jsonl", [{"question": "When did the mill close?", "answers": ["1902"]}]
    )
    result = cli("build", "retrieve", questions, "--corpus", folder, "--output", tmp_path / "out.jsonl")
    assert result.status == 0, result.err
    assert FACT in str(read_lines(tmp_path / "out.jsonl")[0])
