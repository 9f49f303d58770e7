"""The default wording of a chat model's turn."""

import re

import pytest
import tiny
from branches import branch_texts, branch_tokens

from counterpoint import LLM

ASK = " \nUsing only the references listed above, answer the following question: \n"
QUESTION = "When did the mill close?"
DOCUMENTS = ["The mill\nCats purr.", "It is old. The mill closed in 1902."]
CONTEXT = "\n\n".join(DOCUMENTS)


def turns(llm, question=QUESTION, **fields):
    texts = branch_texts(llm, question, **{"context": DOCUMENTS} | fields)
    return [text.partition("user\n")[2].partition("<|end|>")[0] for text in texts]


def test_a_chat_gets_the_papers_wording_and_auto_contrasts_it_with_the_bare_question(chat_llm):
    main = f"{CONTEXT}{ASK}{QUESTION}"
    assert turns(chat_llm, method="adacad") == turns(chat_llm, method="auto") == [main, QUESTION]
    assert turns(chat_llm, None, messages=[{"role": "user", "content": QUESTION}]) == [main, QUESTION]
    assert turns(chat_llm, method="auto:facts=false") == [main, f"N/A{ASK}{QUESTION}"]


@pytest.mark.parametrize("question", ["磨坊何时关闭", "Counterpoint 是谁写的呢", "Когда закрылась мельница?"])
def test_a_question_in_another_script_gets_no_english(chat_llm, question):
    assert turns(chat_llm, question) == [f"{CONTEXT}\n\n{question}", question]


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
