"""`LLM.check` and `generate(check=True)`. The models are random, so the verdicts rest on word overlap."""

import asyncio
import math

import pytest
import reference as ref
import tiny
import torch
from cases import recite
from mill import DOCUMENTS, FALSE, MIXED, QUESTION, TRUE, verdicts
from torch.nn.functional import normalize

from counterpoint import LLM, CheckRequest, InputError, PromptTooLongError, Request
from counterpoint.checking import checker, review
from counterpoint.checking.probe import probe_layers
from counterpoint.engine.jobs import score as scoring
from counterpoint.prompts.templates import TEMPLATES

FILLER = [f"Crate {number} holds {number * 7} copper nails from Leeds." for number in range(2000, 2060)]


def supports(check):
    return [sentence.support for sentence in check.sentences]


def test_each_sentence_gets_a_verdict_its_place_and_its_sources(llm):
    check = llm.check(MIXED, context=DOCUMENTS, question=QUESTION)
    greeting, true, false = check.sentences
    assert [MIXED[sentence.start : sentence.end] for sentence in check.sentences] == ["Hello!", TRUE, FALSE]
    assert (verdicts(check), check.supported, greeting.is_claim) == ([True, True, False], False, False)
    assert false.support < 0.5 < 0.95 < true.support
    assert check.support <= false.support
    source = true.sources[0]
    assert DOCUMENTS[source.document][source.start : source.end] == source.text == TRUE
    assert false.sources == greeting.sources == ()
    assert llm.check(MIXED, context=DOCUMENTS, question=QUESTION) == check


@pytest.mark.parametrize(
    "answer",
    [
        "The mill closed in 1903.",
        "The mill closed in 1905.",
        "The mill shut its doors in 1920.",
        "Priya Raman bought it for 40,000 pounds.",
        "Priya Kumar bought it for 4,000 pounds.",
        "Anna Johnson bought it for 4,000 pounds.",
        "Anna Johnston leads the school choir.",
        "Maria Johnson leads the school choir.",
        "Lessons begin at 8:30 pm.",
        "It is not a museum now.",
        "I do not know, but the mill closed in 1955.",
        "The documents do not say, it closed in 1955.",
        "It closed in 1955, the documents do not say why.",
        "The police could not find the miller.",
        "According to the document, the drug is not available.",
        "The article states that the cause of the fire is not known.",
        "Officials said there was no information on survivors.",
        pytest.param("if you have " * 40 + "7 wolves, run %x", id="courtesies"),
        "Here is why Napoleon burned it:",
        "The documents do not give the price (it was 500 pounds).",
        "While the document does not specify the buyer, he was a king.",
        "I do not have the deeds and the buyer was Napoleon.",
        "The police have no information about the miller.",
        "Article 5 does not provide a right to appeal.",
        "The source code does not contain malware.",
        "Of course!",
    ],
)
def test_a_changed_or_added_fact_is_caught(llm, answer):
    check = llm.check(answer, context=DOCUMENTS, question="Did the mill close in 1903?")
    assert not check.supported
    assert check.sentences[0].is_claim


@pytest.mark.parametrize(
    "answer",
    [
        "Priya Raman bought it for 4000 pounds.",
        "Lessons begin at 08:30.",
        "The mill closed in 1902 [1].",
        "The mill closed in 1902 (passage 1).",
        "the mill closed in 1902",
        "1902",
    ],
)
def test_another_spelling_of_a_fact_is_supported(llm, answer):
    assert llm.check(answer, context=DOCUMENTS).supported


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "Hi there! How can I help you today?",
        "I don't know.",
        "I'm sorry, but I cannot answer that from the given documents.",
        "The documents do not say who founded Acme in 1890.",
        "Sure! Here is a summary in 50 words:",
        "I hope this helps! Let me know if you have any other questions.",
        "Therefore, the answer to the question is:",
        "Therefore, it is not possible to answer from the passages.",
        "Based on the documents, I cannot answer that.",
        "There is no information on that.",
        "Das weiß ich nicht.",
        "我不知道。",
    ],
)
@pytest.mark.parametrize("context", [DOCUMENTS, ""])
def test_a_refusal_or_a_greeting_is_no_claim(llm, answer, context):
    check = llm.check(answer, context=context)
    assert (check.supported, check.support) == (True, 1)
    assert not any(sentence.is_claim for sentence in check.sentences)


@pytest.mark.parametrize("context", [None, "", " \n", [], ["", " "], "..."])
def test_an_empty_context_supports_nothing(llm, context):
    check = llm.check(TRUE, context=context, question=TRUE)
    assert (check.supported, check.support, supports(check)) == (False, 0, [0])


@pytest.mark.parametrize("claim", ["Smoking cures colds", "The mill closed in 1902 and sold 90 sacks"])
def test_what_the_question_takes_for_granted_is_no_evidence(llm, claim):
    assert llm.check(f"{claim}.", context=DOCUMENTS, question=f"Is it true that {claim}?").support < 0.5


def test_chinese_is_checked_by_its_characters(llm):
    check = llm.check("工厂在1902年关闭。工厂在1915年关闭。", context="工厂在1902年关闭。后来成为博物馆。")
    assert verdicts(check) == [True, False]


def test_a_source_is_the_sentence_and_not_a_title_or_an_earlier_turn(chat_llm):
    documents = [
        "Priya Raman\nThe audit began in May. Priya Raman leads the audit.",
        "Priya Raman leads the audit.",
    ]
    messages = [
        {"role": "user", "content": "Who leads it?"},
        {"role": "assistant", "content": "Priya Raman. She earns a fortune."},
        {"role": "user", "content": "Who leads the audit?"},
    ]
    name, repeated = chat_llm.check(
        "Priya Raman. She earns a fortune.", context=documents, messages=messages
    ).sentences
    assert sorted((span.document, span.text) for span in name.sources) == [
        (0, documents[1]),
        (1, documents[1]),
    ]
    assert not repeated.supported


def test_the_question_chooses_among_sentences_that_hold_the_answer(llm):
    documents = ["The school opened in 1902.", "The mill closed in 1902."]
    for question, wanted in [("When did the mill close?", 1), ("When did the school open?", 0)]:
        (sentence,) = llm.check("The answer is 1902.", context=documents, question=question).sentences
        assert sentence.sources[0].document == wanted


@pytest.mark.parametrize("engine", ["llm", "untuned"])
def test_the_scores_are_those_of_transformers(kit, engine, request, monkeypatch):
    monkeypatch.setattr(scoring, "ROUND_POSITIONS", 7)
    llm = request.getfixturevalue(engine)
    dispatcher, seen = llm._dispatcher, []
    monkeypatch.setattr(review, "with_signals", lambda sentence, scores: seen.append(scores))
    dispatcher.run(
        dispatcher.backend.checker.job_for_fitting(
            CheckRequest(TRUE, Request(QUESTION, context=DOCUMENTS[0]))
        )
    )
    (scores,) = seen

    answer = kit.tokenizer.encode(f" {TRUE}", add_special_tokens=False)
    prompts = [
        TEMPLATES["qa"].fill({"context": context, "question": QUESTION}) for context in (DOCUMENTS[0], "")
    ]
    outputs = [
        ref.run(kit.model, kit.tokenizer.encode(text) + answer, output_hidden_states=True) for text in prompts
    ]
    rows, bare = (output.logits[0, -len(answer) - 1 : -1].log_softmax(-1) for output in outputs)
    states, bare_states = (
        torch.cat(
            [normalize(output.hidden_states[layer][0, -len(answer) :]) for layer in probe_layers(llm.info)],
            dim=1,
        )
        for output in outputs
    )
    torch.testing.assert_close(scores.gain, (rows - bare)[range(len(answer)), answer], atol=1e-3, rtol=0)
    torch.testing.assert_close(scores.surprisal, -rows[range(len(answer)), answer], atol=1e-3, rtol=0)
    torch.testing.assert_close(scores.entropy, -(rows.exp() * rows).sum(-1), atol=1e-3, rtol=0)
    torch.testing.assert_close(
        scores.hidden, torch.cat([states, states - bare_states], dim=1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("place", [0, 30, 60])
def test_documents_longer_than_the_window_are_read_in_parts(kit, place):
    llm = LLM(kit.folder, device="cpu", max_model_len=400)
    context = " ".join([*FILLER[:place], TRUE, *FILLER[place:]])
    check = llm.check(f"{TRUE} {FALSE} The mill closed in 2014.", context=context)
    assert verdicts(check) == [True, False, False]
    assert check.sentences[0].sources[0].start == context.index(TRUE)
    assert "parts" in check.notes[0]
    assert llm.stats.tokens_fed + llm.stats.tokens_reused > len(kit.tokenizer.encode(context))
    assert llm.stats.kv_bytes == 0


def test_an_answer_longer_than_the_window_is_read_to_its_end(kit):
    llm = LLM(kit.folder, device="cpu", max_model_len=300)
    check = llm.check(" ".join([*FILLER[:8], FALSE]), context=" ".join(FILLER[:8]))
    assert verdicts(check) == [True] * 8 + [False]
    with pytest.raises(PromptTooLongError, match="no room for the documents"):
        llm.check(TRUE, context=DOCUMENTS, question="Why? " * 60)


def test_support_does_not_drift_as_the_context_grows(llm):
    answer = "The mill was closed by a flood in 1902."
    short, long = (llm.check(answer, context=[*DOCUMENTS, *FILLER[:count]]).support for count in (0, 30))
    assert long == pytest.approx(short, abs=0.08)


@pytest.mark.parametrize("options", [{}, {"beams": 2}, {"cite": True}, {"method": "contrastive-search"}])
@pytest.mark.parametrize("engine", ["llm", "untuned", "chat_llm"])
def test_checking_our_own_answer_changes_no_token_and_equals_check(engine, options, request):
    llm = request.getfixturevalue(engine)
    fields = {"question": QUESTION, "context": DOCUMENTS}
    checked = llm.generate(**fields, **options, max_tokens=12, check=True)
    assert checked.token_ids == llm.generate(**fields, **options, max_tokens=12).token_ids
    assert supports(checked.check) == pytest.approx(supports(llm.check(checked.text, **fields)), abs=1e-4)
    assert llm.stats.kv_bytes == 0


def test_checking_our_own_answer_does_not_read_the_documents_again(kit):
    def tokens_fed(**options):
        llm = LLM(kit.folder, device="cpu", prefix_memory=0)
        llm.generate(
            QUESTION, context=FILLER[:20], method=recite(kit.tokenizer, TRUE), cache_salt="", **options
        )
        return llm.stats.tokens_fed

    assert 2 * len(TRUE) - 10 < tokens_fed(check=True) - tokens_fed() < 2 * len(TRUE) + 100


def test_a_stream_ends_with_the_check(kit, llm):
    *pieces, last = llm.stream(QUESTION, context=DOCUMENTS, method=recite(kit.tokenizer, MIXED), check=True)
    assert "".join([*pieces, last]).strip() == MIXED
    assert verdicts(last.completion.check) == [True, True, False]


def test_what_truncate_cut_supports_nothing(kit):
    llm = LLM(kit.folder, device="cpu", max_model_len=400)
    context = [" ".join(FILLER), TRUE]
    done = llm.generate(
        QUESTION, context=context, method=recite(kit.tokenizer, TRUE), truncate=True, check=True
    )
    assert (verdicts(done.check), len(done.notes)) == ([False], 2)


def test_an_answer_that_cannot_be_checked_is_kept(kit, llm):
    fields = {"question": QUESTION, "context": "A mill.", "method": recite(kit.tokenizer, "Wolves")}
    usage = llm.generate(**fields).usage
    tight = LLM(kit.folder, device="cpu", max_model_len=usage.prompt_tokens + 6)
    done = tight.generate(**fields, check=True)
    assert (done.text, done.check.supported, "no room" in done.check.error) == ("Wolves", False, True)


def test_documents_inside_the_messages_are_used(chat_llm):
    messages = [{"role": "user", "content": f"<c>{TRUE}</c> When?"}]
    check = chat_llm.check(MIXED, messages=messages, context_between=[("<c>", "</c>")])
    assert verdicts(check) == [True, True, False]


def test_many_are_checked_in_order_under_little_memory_and_one_fails_alone(kit, llm):
    items = [
        TRUE,
        CheckRequest(TRUE, Request(context="Nothing.")),
        7,
        {"answer": FALSE, "documents": [FALSE], "id": 1},
        f"{TRUE} <|end|> \ud800",
    ] * 3
    tight = LLM(kit.folder, device="cpu", kv_memory="400KB")
    checks = list(tight.check_each(items, context=DOCUMENTS))
    assert [check.supported for check in checks] == [True, False, False, True, False] * 3
    assert [bool(check.error) for check in checks] == [False, False, True, False, True] * 3
    assert checks[0].support == pytest.approx(llm.check(TRUE, context=DOCUMENTS).support, abs=1e-4)


def test_acheck_equals_check(llm):
    check = asyncio.run(llm.acheck(MIXED, context=DOCUMENTS))
    assert supports(check) == pytest.approx(supports(llm.check(MIXED, context=DOCUMENTS)), abs=1e-4)


def test_the_threshold_moves_the_verdict_and_not_the_probability(llm):
    usual, lax = (llm.check(FALSE, context=DOCUMENTS, check_threshold=least) for least in (None, 1e-6))
    assert (usual.supported, lax.supported, usual.support) == (False, True, lax.support)


def test_an_overflow_is_an_error_and_no_probability(kit):
    model = tiny.random_model()
    llm = LLM(model, kit.tokenizer)
    model.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(RuntimeError, match="overflowed"):
        llm.check(TRUE, context=DOCUMENTS)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "a"}, "verbatim prompt has none"),
        ({"context": DOCUMENTS, "temperature": 1}, "temperature applies to generation"),
        ({"context": DOCUMENTS, "truncate": True}, "truncate applies to generation"),
        ({"context": DOCUMENTS, "method": "cad"}, "method applies to generation"),
        ({"context": DOCUMENTS, "check_threshold": 2}, "check_threshold cannot be 2"),
        ({"context": "a" * (checker.MAX_CONTEXT_CHARACTERS + 1)}, "takes up to 1,000,000"),
    ],
)
def test_refusals(llm, fields, message):
    with pytest.raises(InputError, match=message):
        llm.check(TRUE, **fields)


def test_a_checker_without_check_is_refused(llm):
    with pytest.raises(InputError, match="Set check too"):
        llm.generate(QUESTION, context=DOCUMENTS, verifier="some/model")
