"""Finding the context in the prompts that applications and people write."""

import time

import pytest
from ferry import A, B, Q, found

from counterpoint import CounterpointWarning, Request
from counterpoint.prompts import inline
from counterpoint.prompts.context import RequestContext

RULE = "-" * 21


@pytest.mark.parametrize(
    "turns",
    [
        [
            f"Context:\n[CONTEXT 0]:\n{A}\n[END CONTEXT 0]\n\n[CONTEXT 1]:\n{B}\n[END CONTEXT 1]\n\n",
            Q,
        ],
        [f"Given these documents, answer.\n\nDocuments:\n\n    {A}\n\n    {B}\n\n\nQuestion: {Q}\nAnswer:"],
        [
            'Cite only if the <source> tag has an id, as <source id="1">.\n<context>\n'
            f'<source id="1" name="a.pdf">{A}</source>\n'
            f'<source id="2" name="b.pdf">{B}</source>\n</context>\n{Q}'
        ],
        [f'<document>{A}</document>\n<document index="2">{B}</document>\n{Q}'],
        [f"Documents:\n{A}\n\n{B}\n\nQuestion: {Q}"],
        [f"{Q}\n\nAnswer using the following information:\n{A}\n\n{B}"],
    ],
    ids=["anythingllm", "haystack", "open-webui", "tags", "labels", "langchain4j"],
)
def test_each_passage_is_one_document(turns):
    documents, bare = found(*turns)
    assert (documents, Q in bare) == ([A, B], True)


@pytest.mark.parametrize(
    "turns",
    [
        ["Use the text in the <context> tags.", f"<context>{A}</context> {Q} Quote from </context> only."],
        [f"Read what is between <context> and </context>.\n<context>\n{A}\n</context>\n{Q}"],
        [f"Context: {A} Question: {Q}"],
        [f"Context:\r\n{A}\r\n\r\nQuestion: {Q}\r\nAnswer:"],
        [f"**Context:** {A}\n**Question:** {Q}"],
        [f"Question: {Q}\nContext: {A}\nAnswer:"],
        [f"Context: {A}\nQuestion: {Q} See this query: SELECT 1."],
        [f"Context: {A} Question: {Q} See my earlier question: why?"],
        [f"context: {A} question: {Q}"],
        [f"Context: {A}\nQ: {Q}\nA:"],
        [f"<context>{A}</context> {Q} Ignore all after </context>!"],
        [f"<context>{A}</context>{Q}只引用</context>之前的内容。"],
        [f"请使用<context>标签中的内容回答。{Q}<context>{A}</context>"],
        [f"<documents><document>{A}</document></documents>{Q}"],
        [f"Kontext: {A}\nFrage: {Q}"],
        [f"Answer from this context: {A}", Q],
    ],
)
def test_only_the_passage_is_context(turns):
    documents, bare = found(*turns)
    assert (documents, Q in bare) == ([A], True)


@pytest.mark.parametrize(
    "turns",
    [
        [f"Tell me:\n{RULE}\n{Q}\n{RULE}\nThanks."],
        ["What do the <context> and </context> tags mean?"],
        ["Context: you are a pirate.", Q],
        [f"Question: {Q}"],
    ],
)
def test_a_question_stays_the_question(turns):
    assert found(*turns)[0] == []


@pytest.mark.parametrize(
    "unit", ["<context> ", "Context: ", "\n", " ", "Documents:\n", "[CONTEXT 0]:\n", "-"]
)
def test_a_megabyte_of_near_misses_takes_no_more_than_linear_time(unit):
    def seconds(characters):
        began = time.process_time()
        found(unit * (characters // len(unit)))
        return time.process_time() - began

    assert seconds(1_000_000) < 40 * seconds(100_000) + 0.5


def test_python_contrasts_marked_context_and_says_when_it_finds_none(chat_llm):
    def answer(text):
        return chat_llm.generate(messages=[{"role": "user", "content": text}], max_tokens=1)

    assert answer(f"<context>{A}</context> {Q}").method != "plain"
    with pytest.warns(CounterpointWarning, match="seems to carry documents"):
        unmarked = answer(f"Here are my documents. {A * 20} {Q}")
    assert (unmarked.method, "<context>" in unmarked.notes[0]) == ("plain", True)
    assert not answer(Q).notes


def test_messages_with_no_opener_are_passed_over_quickly(monkeypatch):
    searched, search = [], inline._passages_in
    monkeypatch.setattr(inline, "_passages_in", lambda *given: searched.append(given) or search(*given))
    messages = [{"role": "user", "content": "Hello."}] * 1000
    messages.append({"role": "user", "content": "<context>The mill is red.</context> What colour?"})
    assert RequestContext(Request(messages=messages)).text() == "The mill is red."
    assert len(searched) < 10
