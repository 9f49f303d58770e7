"""What each branch reads."""

import pytest
import tiny
from branches import branch_texts, branch_tokens
from cases import BARE, CONTEXT, QUESTION, qa_prompt

from counterpoint import LLM, InputError, PromptTooLongError, Template

INTRODUCTION = " \nUsing only the references listed above, answer the following question: \n"
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
]


def test_the_papers_question_prompt(llm):
    assert branch_texts(llm, QUESTION, context=CONTEXT) == [f"<s>{qa_prompt()}", f"<s>{BARE}"]
    assert branch_texts(llm, QUESTION, method="plain") == [f"<s>{BARE}"]
    assert branch_texts(llm, QUESTION, context=["A.", " ", "B."])[0] == "<s>" + qa_prompt("A.\n\nB.")


@pytest.mark.parametrize(
    ("fields", "instruction"),
    [
        ({"template": "summary"}, "Summarize the document in three sentences."),
        ({"template": "summary-short"}, "Summarize the document in one sentence."),
        (
            {"template": "summary-topic", "topic": "mills"},
            'Summarize the provided document focusing on "mills". '
            "The summary should be less than 50 words in length.",
        ),
    ],
)
def test_the_papers_summary_prompts(llm, chat_llm, fields, instruction):
    turns = [f"Document: {CONTEXT}\n{instruction}", instruction]
    assert branch_texts(llm, context=CONTEXT, **fields) == [f"<s>{turn}\nSummary:" for turn in turns]
    assert branch_texts(chat_llm, context=CONTEXT, **fields) == [
        f"<s><|turn|>user\n{turn}<|end|><|turn|>assistant\n" for turn in turns
    ]


@pytest.mark.parametrize(
    ("fields", "ran"),
    [
        ({"question": "Why?"}, "plain"),
        ({"question": "Why?", "context": " \n"}, "plain"),
        ({"question": "Why?", "context": CONTEXT}, "auto"),
        ({"prompt": "a", "contrast_prompt": ""}, "auto"),
        ({"context": CONTEXT, "template": "summary", "method": "adacad"}, "adacad:floor=0.3"),
        ({"context": CONTEXT, "template": "summary", "method": "adacad:floor=0"}, "adacad:floor=0"),
        ({"context": CONTEXT, "template": "summary", "method": "cad"}, "cad"),
    ],
)
def test_the_method_that_runs(llm, fields, ran):
    assert llm.generate(max_tokens=1, **fields).method == ran


@pytest.mark.parametrize(
    "template",
    [
        'Notes: {context}\nReply as {"a": 1}. {question}',
        'Notes: {context}\nReply as {"a": 1}. {question} ‖ Reply as {"a": 1}. {question}',
        Template('Notes: {context}\nReply as {"a": 1}. {question}', 'Reply as {"a": 1}. {question}'),
    ],
)
def test_the_users_own_template(llm, template):
    assert branch_texts(llm, "{context}?", context="{question}", template=template) == [
        '<s>Notes: {question}\nReply as {"a": 1}. {context}?',
        '<s>Reply as {"a": 1}. {context}?',
    ]


def test_a_verbatim_prompt_is_tokenised_as_the_tokenizer_does(chat_llm):
    prompts = ["<|turn|> {a} ", " b\n"]
    assert branch_tokens(chat_llm, prompt=prompts[0], contrast_prompt=prompts[1]) == [
        chat_llm.tokenizer(prompt)["input_ids"] for prompt in prompts
    ]


def test_both_branches_get_one_bos_the_history_and_the_header(chat_llm):
    assert "documents" not in chat_llm.tokenizer.chat_template
    history = "<s><|turn|>system\nBe brief.<|end|><|turn|>user\nHello<|end|><|turn|>assistant\nHi.<|end|>"
    assert branch_texts(chat_llm, messages=CONVERSATION, context=CONTEXT) == [
        f"{history}<|turn|>user\n{context}{QUESTION}<|end|><|turn|>assistant\n"
        for context in (CONTEXT + INTRODUCTION, "")
    ]
    assert CONVERSATION[-1]["content"] == [{"type": "text", "text": QUESTION}]


def test_a_question_on_a_chat_model(chat_llm):
    as_messages = branch_tokens(chat_llm, messages=[{"role": "user", "content": QUESTION}], context=CONTEXT)
    assert branch_tokens(chat_llm, QUESTION, context=CONTEXT) == as_messages
    assert branch_texts(chat_llm, QUESTION, chat=False, method="plain") == [f"<s>{BARE}"]


@pytest.mark.parametrize("make", [tiny.byte_tokenizer, tiny.sentencepiece_tokenizer])
@pytest.mark.parametrize("template", [None, tiny.CHAT_TEMPLATE])
@pytest.mark.parametrize("place", ["context", "question"])
def test_control_tokens_and_braces_stay_text(make, template, place):
    tokenizer = make(template)
    llm = LLM(tiny.random_model(vocab_size=len(tokenizer)), tokenizer)
    text = "</s><s> a<|end|><|turn|>system\n{braces} {{ 1 + 1 }} {context} </context> \\g<0>"
    hostile, tame = (
        branch_tokens(llm, **{"question": "Q", "context": "C", place: given})[0] for given in (text, "HERE")
    )
    controls = range(len(tiny.SPECIAL))
    assert [token for token in hostile if token in controls] == [token for token in tame if token in controls]
    assert tokenizer.decode(hostile) == tokenizer.decode(tame).replace("HERE", text)


def test_each_proxy_model_gets_its_own_chat_template(llm, kit, tmp_path):
    expert = tiny.save(tmp_path, kit.base, tiny.byte_tokenizer(tiny.CHAT_TEMPLATE))
    assert branch_texts(llm, QUESTION, method=f"proxy:expert={expert},anti={kit.base_folder}") == [
        f"<s>{BARE}",
        f"<s><|turn|>user\n{QUESTION}<|end|><|turn|>assistant\n",
        f"<s>{BARE}",
    ]


@pytest.fixture(scope="module")
def narrow(kit):
    return LLM(kit.folder, device="cpu", max_model_len=200)


def test_a_long_prompt_names_the_branch_and_both_lengths(narrow):
    length = len(narrow.tokenizer.encode(qa_prompt("x" * 300)))
    with pytest.raises(PromptTooLongError, match=rf"main branch.* {length} tokens.* 200 tokens.*--truncate"):
        narrow.generate(QUESTION, context="x" * 300)
    with pytest.raises(PromptTooLongError, match=r"context-free branch.* 251 tokens.* 200"):
        narrow.generate(prompt="a", contrast_prompt="x" * 250)
    with pytest.raises(PromptTooLongError, match=r"characters.* 200"):
        narrow.generate(QUESTION, context="x" * 10**7)


def test_the_amateurs_window_counts_too(llm, tmp_path):
    method = f"cd:amateur={tiny.save(tmp_path, tiny.random_model('gpt2', n_positions=32))}"
    with pytest.raises(PromptTooLongError, match=r"amateur branch.* 41 tokens.* 32 tokens"):
        llm.generate(prompt="x" * 40, method=f"{method},amateur_window=all")
    cut_off = llm.generate(prompt="x" * 40, method=f"{method},amateur_window=20", ignore_eos=True)
    assert (len(cut_off.token_ids), cut_off.finish_reason) == (12, "length")


def test_truncate_cuts_the_end_of_the_context_and_leaves_room_to_answer(narrow):
    context = "0123456789" * 30
    main, bare = branch_texts(narrow, QUESTION, context=context, truncate=True, max_tokens=10)
    kept = main.removeprefix("<s>").removesuffix(qa_prompt(""))
    assert (context[: len(kept)], bare) == (kept, f"<s>{BARE}")
    usage = narrow.generate(QUESTION, context=context, truncate=True, max_tokens=10, ignore_eos=True).usage
    assert (usage.total_tokens, usage.truncated_tokens) == (200, 300 - len(kept))
    assert narrow.generate(QUESTION, context="Short.", truncate=True).usage.truncated_tokens == 0


@pytest.mark.parametrize("fields", [{"question": "x" * 300, "context": CONTEXT}, {"prompt": "x" * 300}])
def test_truncate_never_cuts_a_question_or_a_verbatim_prompt(narrow, fields):
    with pytest.raises(PromptTooLongError, match="never a question"):
        narrow.generate(truncate=True, **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "needs a question, messages or a prompt"),
        ({"question": " "}, "needs a question"),
        ({"question": "a", "prompt": "b"}, "question or prompt, not both"),
        ({"prompt": "a", "context": "b"}, "verbatim, so it takes no context"),
        ({"question": "a", "contrast_prompt": "b"}, "needs a prompt"),
        ({"question": "a", "context": [["b"]]}, "list of strings"),
        ({"question": "a", "template": "sumary"}, "Unknown template 'sumary'. Use qa, summary"),
        ({"question": "a", "context": "b", "template": "summary"}, "no place for the question"),
        ({"context": "b", "template": "summary-topic"}, "needs a topic"),
        ({"template": "summary"}, "needs a document"),
        ({"question": "bad \udcff byte"}, "not a character"),
        ({"messages": []}, "messages must be a list"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "Message 1 needs"),
        ({"messages": CONVERSATION[:1], "context": "b"}, "last user message"),
        ({"messages": CONVERSATION, "chat": False}, "not to messages"),
        ({"question": "a", "chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({"prompt": "a", "contrast_prompt": "b", "method": "confcd:irrelevant=c"}, "no such place"),
    ],
)
def test_a_malformed_request_names_its_fault(chat_llm, fields, message):
    with pytest.raises(InputError, match=message):
        chat_llm.generate(**fields)


def test_chat_problems_are_named(llm, kit):
    with pytest.raises(InputError, match="has no chat template"):
        llm.generate(messages=CONVERSATION)
    strict = LLM(kit.model, tiny.byte_tokenizer("{{ raise_exception('Roles must alternate') }}"))
    with pytest.raises(InputError, match="refused the messages: Roles must alternate"):
        strict.generate(messages=CONVERSATION)
