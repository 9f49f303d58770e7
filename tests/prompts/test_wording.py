"""The default wording of a chat model's turn."""

import re

import pytest
import tiny
from branches import branch_texts, branch_tokens

from counterpoint import LLM, Request

ASK = " \nUsing only the references listed above, answer the following question: \n"
KEY, QUESTION = "The mill closed in 1902.", "When did the mill close?"
DOCUMENTS = ["The mill\nCats purr.", f"It is old. {KEY}"]
CONTEXT = "\n\n".join(DOCUMENTS)


def turns(llm, question=QUESTION, **fields):
    texts = branch_texts(llm, question, **{"context": DOCUMENTS} | fields)
    return [text.partition("user\n")[2].partition("<|end|>")[0] for text in texts]


def test_the_key_sentence_is_repeated_and_a_contrast_keeps_the_shape(chat_llm):
    main = f"{CONTEXT}\n\nThe key sentence is: {KEY}{ASK}{QUESTION}"
    assert turns(chat_llm) == [main, QUESTION]
    assert turns(chat_llm, method="auto") == [main, f"N/A\n\nThe key sentence is: N/A{ASK}{QUESTION}"]
    assert turns(chat_llm, None, messages=[{"role": "user", "content": QUESTION}]) == [main, QUESTION]


@pytest.mark.parametrize(
    "fields",
    [
        {"template": "qa"},
        {"context": KEY},
        {"question": "Why do dogs bark?"},
        {"question": "Summarise it."},
        {"chat": False},
    ],
    ids=str,
)
def test_nothing_is_repeated(chat_llm, fields):
    fields = {"question": QUESTION, "context": DOCUMENTS} | fields
    assert "key sentence" not in branch_texts(chat_llm, **fields)[0]


def test_a_prompt_that_fits_only_without_it_goes_without(kit):
    llm = LLM(kit.model, tiny.byte_tokenizer(tiny.CHAT_TEMPLATE), max_model_len=170)
    assert turns(llm)[0] == f"{CONTEXT}{ASK}{QUESTION}"


@pytest.mark.parametrize("question", ["磨坊何时关闭", "Counterpoint 是谁写的呢", "Когда закрылась мельница?"])
def test_a_question_in_another_script_gets_no_english(chat_llm, question):
    assert turns(chat_llm, question) == [f"{CONTEXT}\n\n{question}", question]


def test_a_source_that_is_left_out_is_not_repeated_either(chat_llm):
    request = Request(QUESTION, context=DOCUMENTS, cite=True, max_tokens=1)
    (job,) = chat_llm._dispatcher.text_jobs(request, streamed=False)
    first, second = map(chat_llm.tokenizer.decode, job.spec.omissions.prompts)
    assert (first.count(KEY), second.count(KEY), "The key sentence is: N/A" in second) == (2, 0, True)


DOCUMENTS_TEMPLATE = (
    "{% for document in documents or [] %}[{{ document.doc_id }}: {{ document.text }}]{% endfor %}"
    "{% for turn in messages %}<|turn|>{{ turn.content }}{% endfor %}"
)


@pytest.mark.parametrize(
    "asked", [{"question": "Where?"}, {"messages": [{"role": "user", "content": "Where?"}]}]
)
def test_documents_go_to_the_chat_templates_own_place(kit, asked):
    llm = LLM(kit.model, tiny.byte_tokenizer(DOCUMENTS_TEMPLATE))
    asked |= {"context": ["It runs north.", " ", "It is <|end|> long."]}
    placed = "[1: It runs north.][3: It is <|end|> long.]<|turn|>Where?"
    assert branch_texts(llm, **asked) == [placed, "<|turn|>Where?"]
    assert tiny.END not in branch_tokens(llm, **asked)[0]
    assert branch_texts(llm, **asked, method="confcd:irrelevant=Cats")[2] == "[1: Cats]<|turn|>Where?"
    assert branch_texts(llm, **asked, template="qa")[0].startswith("<|turn|>It runs north.")

    short = LLM(kit.model, llm.tokenizer, max_model_len=40)
    cut = branch_texts(short, **asked, truncate=True, max_tokens=4)[0]
    assert re.fullmatch(r"\[1: It runs north.\]\[3: It[^\]]{0,8}\]<\|turn\|>Where\?", cut)
