import pytest
from mill import DOCUMENTS

from counterpoint import InputError
from counterpoint.checking.declining import declines

ANSWERED, UNANSWERED = "Who leads the school choir?", "Who is the mayor of Oslo?"


def test_it_declines_only_what_the_documents_do_not_answer(llm):
    passes = llm.stats.passes
    declined = llm.generate(UNANSWERED, context=DOCUMENTS, abstain=True, check=True, cite=True)
    assert (declined.abstained, declined.token_ids, llm.stats.passes) == (True, [], passes)
    assert declines(declined.text)
    assert (declined.check.supported, declined.citations) == (True, [])

    answered = llm.generate(ANSWERED, context=DOCUMENTS, abstain=True, max_tokens=5)
    usual = llm.generate(ANSWERED, context=DOCUMENTS, max_tokens=5)
    assert (answered.abstained, answered.token_ids) == (False, usual.token_ids)
    assert declined.answerable < 0.5 < answered.answerable
    assert (usual.abstained, usual.answerable) == (False, None)


@pytest.mark.parametrize(("least", "abstained"), [(0, False), (0.001, False), (1, True), (False, False)])
@pytest.mark.parametrize("question", [ANSWERED, UNANSWERED])
def test_a_number_is_the_least_probability_at_which_it_answers(llm, question, least, abstained):
    assert llm.generate(question, context=DOCUMENTS, abstain=least, max_tokens=1).abstained == abstained


@pytest.mark.parametrize(
    ("message", "abstained"),
    [
        (f"{ANSWERED} Keep your reply short, and cite every source in a friendly tone.", False),
        (f"Good morning! {UNANSWERED} Keep it short.", True),
        ("Can you tell me more?", False),
        ("Thanks!", False),
        ("Any idea? Name who leads the school choir.", False),
    ],
)
def test_instructions_and_courtesies_are_no_part_of_the_question(llm, message, abstained):
    assert llm.generate(message, context=DOCUMENTS, abstain=True, max_tokens=1).abstained == abstained


def test_no_documents_hold_no_answer(llm):
    (piece,) = llm.stream(ANSWERED, context=" ", abstain=True)
    assert (piece.completion.abstained, piece.completion.answerable, piece) == (
        True,
        0,
        piece.completion.text,
    )


@pytest.mark.parametrize(("question", "abstained"), [(ANSWERED, False), (UNANSWERED, True)])
def test_a_frameworks_instructions_are_no_part_of_the_question(chat_llm, question, abstained):
    content = f"Use Only Given Facts From Acme Corp.\n<c>{DOCUMENTS[1]}</c>\nBe Brief.\n{question}\nAnswer:"
    messages = [{"role": "user", "content": content}]
    done = chat_llm.generate(messages=messages, context_between=[("<c>", "</c>")], abstain=True, max_tokens=1)
    assert done.abstained == abstained


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"template": "summary", "context": DOCUMENTS}, "abstain needs a question"),
        ({"prompt": "a", "contrast_prompt": "b"}, "verbatim prompt has none"),
        ({"question": ANSWERED, "abstain": 1.5}, "abstain cannot be 1.5"),
        ({"question": ANSWERED, "response_format": {"type": "json_object"}}, "response_format forbids"),
    ],
)
def test_refusals(llm, fields, message):
    with pytest.raises(InputError, match=message):
        llm.generate(**{"abstain": True} | fields)
