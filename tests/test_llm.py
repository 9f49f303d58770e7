"""Lazy batches, the first-line stop, the notes that evaluation reads, and context inside messages."""

import itertools

import pytest
import tiny
import torch

from counterpoint import LLM, InputError, Query, Request, TokenQuery
from counterpoint.output.stops import StopFinder
from counterpoint.prompts.context import RequestContext

TAGS = [("<context>", "</context>")]


def test_an_endless_source_is_read_only_a_little_ahead(kit):
    llm, read = LLM(kit.folder, max_batch=2), itertools.count()
    results = llm.generate_each((f"Why {next(read)}?" for _ in itertools.count()), max_tokens=3)
    first = list(itertools.islice(results, 5))
    assert first == llm.generate([f"Why {number}?" for number in range(5)], max_tokens=3)
    assert next(read) < 12
    results.close()
    del results
    assert (llm.stats.running, llm.stats.kv_bytes) == (0, 0)


def test_queries_are_scored_in_order_and_fail_alone(llm):
    good = Query(Request(prompt="The sky is"), [" blue", " the sea"])
    first, bad, last = llm.score_each([good, Query(Request(), [" a"]), good])
    assert isinstance(bad, InputError)
    expected = llm.score(good.request, good.continuations)
    assert [[score.logprob for score in scores] for scores in (first, last)] == [
        pytest.approx(expected, abs=1e-4)
    ] * 2


def test_token_queries_know_the_greedy_continuation(llm, kit):
    prompt = llm.tokenizer.encode("The sky is")
    written = llm.generate(prompt="The sky is", max_tokens=4, ignore_eos=True).token_ids
    other = [*written[:3], written[3] % 200 + 5]
    (same,), (differs,) = llm.score_each([TokenQuery(prompt, written), TokenQuery(prompt, other)])
    assert (same.greedy, differs.greedy, same.tokens) == (True, False, 4)
    logprobs = (
        kit.model(torch.tensor([prompt + written])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).detach()
    )
    assert same.logprob == pytest.approx(float(logprobs.amax(-1).sum()), abs=1e-4)
    assert same.confidences == pytest.approx(logprobs.amax(-1).exp().tolist(), abs=1e-4)


def test_the_trace_has_spearmans_rho_of_the_top_twenty(llm, kit):
    request = Request(prompt="The sky is red. The sky is", contrast_prompt="The sky is")
    (step,) = llm.generate(request, method="cad", max_tokens=1, trace=True).trace
    main, bare = (
        kit.model(torch.tensor([llm.tokenizer.encode(text)])).logits[0, -1].log_softmax(-1).detach()
        for text in (request.prompt, request.contrast_prompt)
    )
    best = main.topk(20).indices
    ranks = torch.stack([scores[best].argsort().argsort() for scores in (main, 2 * main - bare)])
    assert step.rank_correlation == pytest.approx(float(ranks.float().corrcoef()[0, 1]), abs=1e-5)
    assert step.rank_correlation < 0.99
    assert step.confidence == pytest.approx(float(main.max().exp()), abs=1e-5)


@pytest.mark.parametrize(
    ("pieces", "text"),
    [([" a", " b", "\n", "c"], " a b"), (["\n", "\n ", "a", ".\nQ"], "\n\n a."), (["\na\nb"], "\na")],
)
def test_the_first_line_ends_after_leading_space(pieces, text):
    finder, written = StopFinder([], first_line=True), ""
    for piece in itertools.takewhile(lambda _: not finder.found, pieces):
        written += finder.add(piece)
    assert (written, finder.found) == (text, True)


def test_first_line_stops_generation():
    tokenizer = tiny.byte_tokenizer()
    letter, newline = (tokenizer.encode(text, add_special_tokens=False)[0] for text in ("x", "\n"))
    llm = LLM(tiny.constant_model({letter: 0.5, newline: 0.5}), tokenizer)
    for seed in range(6):
        whole = llm.generate(prompt="a", temperature=1, seed=seed, max_tokens=30).text
        line = llm.generate(prompt="a", temperature=1, seed=seed, max_tokens=30, first_line=True)
        assert (line.text.strip(), line.finish_reason) == (whole.split()[0], "stop")


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("text", "context", "bare"),
    [
        ("<context>a</context> Why?", "a", "<context></context> Why?"),
        ("<context>a </context> b</context> Why?", "a </context> b", "<context></context> Why?"),
        (
            "<context>a</context> Why? <context>b</context>",
            "a\n\nb",
            "<context></context> Why? <context></context>",
        ),
        (
            "See <context></context>:\n<context>a</context>",
            "a",
            "See <context></context>:\n<context></context>",
        ),
        ("<context> </context> Why?", "", "<context> </context> Why?"),
        ("<context>a", "", "<context>a"),
    ],
)
def test_context_is_found_between_delimiters(text, context, bare):
    request = Request(messages=[user(text)], find_context=True)
    assert (RequestContext(request).text(), RequestContext(request).without().messages) == (
        context,
        [user(bare)],
    )


def test_the_main_branch_reads_the_messages_as_they_are(chat_llm):
    system = {"role": "system", "content": "Use <context>The sky is red.</context>"}
    tool = {"role": "tool", "content": "It rains."}
    request = Request(messages=[system, user("Sky?"), tool], context_between=TAGS, context_in_tools=True)
    bare = [{**system, "content": "Use <context></context>"}, user("Sky?"), {**tool, "content": ""}]
    prompt, contrast = (
        chat_llm.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True
        ).removeprefix("<s>")
        for turns in (request.messages, bare)
    )
    expected = chat_llm.generate(
        prompt=prompt, contrast_prompt=contrast, method="adacad", max_tokens=12, trace=True
    )
    found = chat_llm.generate(request, method="adacad", max_tokens=12, trace=True)
    assert (found.method, found.token_ids) == ("adacad", expected.token_ids)
    assert [step.weight for step in found.trace] == pytest.approx(
        [step.weight for step in expected.trace], abs=1e-4
    )


def test_context_inside_a_prompt_can_be_truncated(kit):
    llm = LLM(kit.folder, max_model_len=80)
    request = Request(prompt=f"<context>{'x' * 300}</context> Why?", context_between=TAGS, max_tokens=5)
    usage = llm.generate(request, truncate=True).usage
    assert usage.prompt_tokens == 75
    assert usage.truncated_tokens > 200


def test_delimiters_do_not_go_with_a_separate_context(llm):
    with pytest.raises(InputError, match="take no question, context"):
        llm.generate("Why?", context="a", context_between=TAGS)
    with pytest.raises(InputError, match="list of pairs"):
        llm.generate(prompt="a", context_between=("<a>", "</a>"))
