"""The paged cache's memory, and each way of reading it on each kind of layer."""

import pytest
import reference as ref
import tiny
import torch
from cases import CONTEXT, QUESTION, references
from internals import as_on_an_accelerator, runner_of
from test_families import check_model

from counterpoint import LLM, Request
from counterpoint.runners.transformers import attention_gathered, attention_in_place, hybrid, page_pool

DOCUMENT = "".join(f"{number}," for number in range(500))  # 1,890 tokens
SHORT = {"max_tokens": 6, "ignore_eos": True}


def pool_bytes(llm):
    return sum(layer.nbytes for pool in runner_of(llm).pools for layer in pool.layers.values())


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    """Every layer has a window of 12 tokens."""
    model = tiny.random_model("mistral", max_position_embeddings=8192)
    return tiny.save(tmp_path_factory.mktemp("sliding"), model)


@pytest.mark.parametrize("runner", ["packed", "paged"])
def test_layers_with_a_window_keep_only_the_latest_tokens(sliding, runner):
    llm, request = LLM(sliding, device="cpu", runner=runner), Request(prompt=DOCUMENT * 3, **SHORT)
    token_bytes = runner_of(llm).bytes_per_token
    expected = LLM(sliding, device="cpu", runner="stock").generate(request)
    assert llm.generate(request) == expected
    assert llm.stats.prefix_bytes <= 768 * token_bytes
    # While it reads the prompt, too, it holds under a third of it.
    small = LLM(sliding, device="cpu", runner=runner, kv_memory=1800 * token_bytes, max_step_tokens=4000)
    assert small.generate(request) == expected


@pytest.mark.parametrize("together", [False, True])
def test_a_window_keeps_enough_for_the_next_question_and_no_wrong_prefix(sliding, together):
    llm, stock = (LLM(sliding, device="cpu", runner=runner) for runner in ("packed", "stock"))
    questions = [Request(prompt=f"{DOCUMENT} Is {number} there?", **SHORT) for number in range(3)]
    found = llm.generate(questions) if together else list(map(llm.generate, questions))
    assert found == stock.generate(questions)
    assert llm.stats.tokens_fed < 1890 + 200
    parting_early = Request(prompt=f"{DOCUMENT[:500]} and so on", **SHORT)
    assert llm.generate(parting_early) == stock.generate(parting_early)


def test_a_long_answer_leaves_its_prompt_for_the_next_question(sliding):
    llm = LLM(sliding, device="cpu")
    llm.generate(prompt=f"{DOCUMENT} Why?", max_tokens=600, ignore_eos=True)
    llm.generate(prompt=f"{DOCUMENT} Who?", **SHORT)
    assert llm.stats.tokens_reused > len(DOCUMENT)


def test_a_borrower_waits_for_a_lender_that_is_fed_in_chunks(sliding, tmp_path):
    base = tiny.save(tmp_path, tiny.perturbed(tiny.random_model("mistral", max_position_embeddings=8192)))
    request = Request(prompt=DOCUMENT, method=f"lgcd:base={base},rank=2,cache=shared", logprobs=1, **SHORT)
    small, large = (
        LLM(sliding, device="cpu", max_step_tokens=size).generate(request) for size in (500, 4000)
    )
    assert large.token_ids == small.token_ids
    assert large.logprobs[0].contrasted == pytest.approx(small.logprobs[0].contrasted, abs=1e-3)


def test_a_request_that_must_wait_is_not_tried_again_at_every_step(kit):
    llm = LLM(kit.folder, device="cpu", kv_memory=3400 * 512, speculation=False)
    requests = [Request(prompt=DOCUMENT[:1300], contrast_prompt=letter + DOCUMENT[:1200]) for letter in "ab"]
    llm.generate(requests, max_tokens=40, ignore_eos=True)
    assert llm.stats.tokens_reused <= 1310
    assert runner_of(llm).pools[0].version < 20


def test_texts_that_grow_side_by_side_each_stay_in_one_run(kit, monkeypatch):
    llm, runs, find = LLM(kit.folder, device="cpu"), [], attention_in_place._visible_runs
    monkeypatch.setattr(
        attention_in_place, "_visible_runs", lambda *given: runs.append(find(*given)) or runs[-1]
    )
    llm.generate([Request(prompt=letter) for letter in "abc"], max_tokens=300, ignore_eos=True)
    assert max(length for (_, length), *_ in runs) == 301
    assert max(map(len, runs)) == 1


def test_the_pool_follows_the_load(kit):
    llm = LLM(kit.folder, device="cpu", kv_memory="4MB", prefix_memory=0)
    idle = pool_bytes(llm)
    streams = [llm.stream(prompt=letter + DOCUMENT, **SHORT) for letter in "abc"]
    next(streams[-1])
    assert idle < llm.stats.kv_bytes <= pool_bytes(llm) < 4.3e6
    for stream in streams:
        list(stream)
    assert pool_bytes(llm) < 4e6 / 8


def test_a_device_that_is_full_makes_requests_wait_and_loses_nothing(kit, untuned, monkeypatch):
    llm, allocate, calls = LLM(kit.folder, device="cpu"), page_pool.PagePool._allocate, []

    def small_device(pool, sample, pages):
        calls.append(pages)
        if pages > 60 and len(calls) % 2:  # some of the layers have moved by then
            raise torch.OutOfMemoryError
        return allocate(pool, sample, pages)

    monkeypatch.setattr(page_pool.PagePool, "_allocate", small_device)
    requests = [Request(prompt=letter + DOCUMENT[:600], **SHORT) for letter in "abcdef"]
    assert llm.generate(requests) == untuned.generate(requests)
    assert max(calls) > 60


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "gpt2", "llama4_text", "lfm2"])
def test_gathered_attention_on_each_kind_of_layer(family):
    model = tiny.random_model(family)
    with as_on_an_accelerator():
        llm = LLM(model, tiny.byte_tokenizer(), runner="packed", max_step_tokens=40)
    check_model(model, llm)


def test_a_hybrid_s_recurrent_rule_gives_the_same_in_groups(monkeypatch):
    monkeypatch.setattr(hybrid, "CPU_GROUP_BYTES", 1)
    model = tiny.random_model("qwen3_next")
    check_model(model, LLM(model, tiny.byte_tokenizer(), runner="packed"))


def test_gathered_attention_in_several_batches_with_a_borrowed_cache(kit, monkeypatch):
    monkeypatch.setattr(attention_gathered, "MAX_GATHERED", 300)
    with as_on_an_accelerator():
        llm = LLM(kit.folder, device="cpu")
    rules = {spec: references(kit)[spec] for spec in ("adacad", "lgcd:adapter={adapter},cache=shared", "arr")}
    requests = [
        Request(QUESTION, context=CONTEXT, method=kit.spec(spec), logprobs=5, **SHORT) for spec in rules
    ]
    for done, rule in zip(llm.generate(requests), rules.values(), strict=True):
        ref.assert_follows(done, rule)
    borrowing = Request(QUESTION, context=CONTEXT, method=requests[1].method)
    expected = ref.score(rules["lgcd:adapter={adapter},cache=shared"], kit.tokenizer.encode(" north")[1:])
    assert llm.score(borrowing, [" north"]) == pytest.approx([expected], abs=1e-3)
