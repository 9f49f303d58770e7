"""The paged cache's memory, and each way of reading it on each kind of layer."""

import contextlib
import itertools
import random

import pytest
import reference as ref
import tiny
import torch
from cases import CONTEXT, QUESTION, recite, references
from internals import as_on_an_accelerator, engine_of, runner_of
from test_families import check_model

from counterpoint import LLM, Request
from counterpoint.engine import speculation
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
    # The prompt's last 256 tokens and the answer's window are kept, in whole pages.
    assert llm.stats.prefix_bytes <= (384 if runner == "packed" else 768) * token_bytes
    # While it reads the prompt, too, it holds under a third of it.
    small = LLM(sliding, device="cpu", runner=runner, kv_memory=1800 * token_bytes, max_step_tokens=4000)
    assert small.generate(request) == expected


@pytest.mark.parametrize(("runner", "page"), [("packed", 32), ("paged", 256)])
@pytest.mark.parametrize("prefix_tokens", [0, 64, 10_000])
def test_a_running_text_holds_its_window_and_no_more(sliding, runner, page, prefix_tokens):
    token_bytes = runner_of(LLM(sliding, device="cpu")).bytes_per_token
    llm = LLM(sliding, device="cpu", runner=runner, prefix_memory=prefix_tokens * token_bytes)
    stream, held = llm.stream(prompt=DOCUMENT[:1260], max_tokens=70, ignore_eos=True), []
    next(stream)
    while llm.stats.running:
        engine_of(llm).step()
        if llm.stats.running:
            held.append(llm.stats.kv_bytes // token_bytes)
            assert llm.stats.prefix_bytes <= prefix_tokens * token_bytes
    # The window of 12 and a draft fit in one page, and at times lie across two.
    assert set(held) == {page, 2 * page}
    assert llm.stats.tokens_fed <= 1261 + 70 + llm.stats.tokens_drafted


def test_a_draft_is_wound_back_across_the_edge_of_a_window(sliding, monkeypatch):
    def wrong_guesses(self, limit, break_even):
        yield from ()
        return speculation.Draft([4] * limit)

    monkeypatch.setattr(speculation.NgramDrafter, "propose", wrong_guesses)
    llm, request = LLM(sliding, device="cpu", prefix_memory=0), Request(prompt=DOCUMENT[:60], ignore_eos=True)
    done = llm.generate(request, max_tokens=40)
    assert done == LLM(sliding, device="cpu", runner="stock").generate(request, max_tokens=40)
    assert llm.stats.tokens_drafted > 200
    assert llm.stats.tokens_fed <= 61 + 39 + llm.stats.tokens_drafted


def test_a_private_prompt_serves_its_own_check_and_is_then_freed(sliding):
    llm = LLM(sliding, device="cpu")
    method = recite(llm.tokenizer, "The mill has 7 wheels, and all of them turn in the river all day long.")
    llm.generate("Why?", context=DOCUMENT[:900], method=method, check=True, cache_salt="")
    assert llm.stats.tokens_reused > 900
    assert llm.stats.kv_bytes == llm.stats.prefix_bytes == 0


def test_branches_share_a_long_start_under_a_window_with_no_prefix_cache(sliding):
    llm = LLM(sliding, device="cpu", prefix_memory=0)
    llm.generate(prompt=DOCUMENT[:1200] + "a" * 300, contrast_prompt=DOCUMENT[:1200] + "b", **SHORT)
    assert llm.stats.tokens_reused == 1201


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


def test_a_request_that_is_preempted_in_its_prompt_counts_its_cached_tokens_once(kit):
    llm = LLM(kit.folder, device="cpu", max_step_tokens=20)
    llm.generate(prompt=DOCUMENT[:99], max_tokens=1)
    (job,) = llm._dispatcher.text_jobs(Request(prompt=DOCUMENT[:140], max_tokens=1), streamed=False)
    engine_of(llm).add(job)
    engine_of(llm).step()
    assert job.output.cached_tokens == 100
    job.release()
    while not job.output.done:
        engine_of(llm).step()
    assert llm.stats.tokens_reused == 200
    assert job.output.cached_tokens == 100


def test_texts_that_grow_side_by_side_each_stay_in_one_run(kit, monkeypatch):
    llm, runs, find = LLM(kit.folder, device="cpu"), [], attention_in_place._visible_runs
    monkeypatch.setattr(
        attention_in_place, "_visible_runs", lambda *given: runs.append(find(*given)) or runs[-1]
    )
    llm.generate([Request(prompt=letter) for letter in "abc"], max_tokens=300, ignore_eos=True)
    assert max(length for (_, length), *_ in runs) == 301
    assert max(map(len, runs)) == 1


def test_branches_that_share_a_document_read_it_together_and_keep_their_logits(kit, untuned, monkeypatch):
    llm, rows, attend = LLM(kit.folder, device="cpu"), [], attention_in_place._with_log_total

    def counted(layer, query, part, mask):
        rows.append((part[0].shape[2] >= 256, mask is not None))
        return attend(layer, query, part, mask)

    monkeypatch.setattr(attention_in_place, "_with_log_total", counted)
    # The bias makes an answer repeat itself, so that drafts are checked too.
    requests = [
        Request(prompt=DOCUMENT[:length] + "ab", logit_bias={70: 100}, logprobs=3, **SHORT)
        for length in (400, 340, 290)
    ]
    for ours, theirs in zip(llm.generate(requests), untuned.generate(requests), strict=True):
        found, expected = ([entry.model for entry in done.logprobs] for done in (ours, theirs))
        assert found == pytest.approx(expected, abs=1e-3)
    assert set(rows) == {(True, False), (False, False), (False, True)}


def test_branches_that_share_only_a_short_start_do_not_copy_their_long_rest(kit, monkeypatch):
    llm, copied, join = LLM(kit.folder, device="cpu", speculation=False), [0], attention_in_place._joined

    def counted(parts):
        copied.append(sum(keys.shape[2] for keys, _ in parts) if len(parts) > 1 else 0)
        return join(parts)

    prompts = [DOCUMENT[:length] + "ab" for length in (400, 400, 140)]
    streams = [llm.stream(prompt=prompt, max_tokens=200, ignore_eos=True) for prompt in prompts]
    for stream in streams:
        next(stream)
    monkeypatch.setattr(attention_in_place, "_joined", counted)
    for stream in streams:
        list(stream)
    assert max(copied) < 140


def test_the_pool_follows_the_load(kit):
    llm = LLM(kit.folder, device="cpu", kv_memory="4MB", prefix_memory=0)
    idle = pool_bytes(llm)
    streams = [llm.stream(prompt=letter + DOCUMENT, **SHORT) for letter in "abc"]
    next(streams[-1])
    assert idle < llm.stats.kv_bytes <= pool_bytes(llm) < 4.3e6
    for stream in streams:
        list(stream)
    assert pool_bytes(llm) < 4e6 / 8


def cpu_pool():
    return page_pool.PagePool({0: torch.zeros(2, 1, 4)}, None, attention_in_place.InPlaceAttention.layout)


def test_a_growing_pool_is_seldom_copied_on_a_cpu():
    pool = cpu_pool()
    limit = 4000 * pool.page_bytes
    for _ in range(100):
        pool.extend([], 20, limit)
    assert pool.version <= 4
    assert pool.layers[0].nbytes <= limit * 1.25


def test_a_pool_asks_for_less_if_the_system_refuses_its_room(monkeypatch):
    pool, new_empty = cpu_pool(), torch.Tensor.new_empty

    def limited(like, shape):
        return new_empty(like, (2**60,) if shape[2] > 500 * 32 else shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", limited)
    assert len(pool.extend([], 200, 4000 * pool.page_bytes)) == 200
    assert pool.extend([], 400, 4000 * pool.page_bytes) is None


def test_a_window_s_pool_does_not_grow_with_the_text(sliding):
    budget = 1200 * runner_of(LLM(sliding, device="cpu")).bytes_per_token
    llm, sizes = LLM(sliding, device="cpu", kv_memory=budget, max_step_tokens=200), []
    with llm.stream(prompt=DOCUMENT * 4, max_tokens=1):
        while llm.stats.running or llm.stats.waiting:
            engine_of(llm).step()
            sizes.append(pool_bytes(llm))
    assert len(sizes) > 30
    # The text is over six budgets long. The pool needs room to move the window's run past itself.
    assert max(sizes) <= 3 * budget


@pytest.mark.parametrize("shrink", range(3))
def test_ctrl_c_while_the_pool_shrinks_loses_no_request_and_no_budget(kit, untuned, monkeypatch, shrink):
    budget = 16 * 32 * runner_of(untuned).bytes_per_token
    llm, calls = LLM(kit.folder, device="cpu", kv_memory=budget, prefix_memory=0), itertools.count()
    requests = [Request(prompt=letter + DOCUMENT[:239], max_tokens=60, ignore_eos=True) for letter in "ab"]
    expected, real = untuned.generate(requests), page_pool.PagePool._shrink

    def interrupted(pool):
        if next(calls) == shrink:
            raise KeyboardInterrupt
        real(pool)

    monkeypatch.setattr(page_pool.PagePool, "_shrink", interrupted)
    jobs = [llm._dispatcher.text_jobs(request, streamed=False)[0] for request in requests]
    for job in jobs:
        engine_of(llm).add(job)
    for _ in range(200):
        with contextlib.suppress(KeyboardInterrupt):
            engine_of(llm).step()
    assert next(calls) > shrink
    assert all(job.output.done for job in jobs)
    assert [job.output.outcome().token_ids for job in jobs] == [done.token_ids for done in expected]
    assert runner_of(llm).budget.used == 0


def test_a_pool_on_a_cpu_shrinks_for_written_pages_alone_and_keeps_its_runs():
    pool = cpu_pool()
    limit = 1000 * pool.page_bytes
    small, large, last = (pool.extend([], count, limit) for count in (2, 200, 10))
    places, version = [page.index for page in last], pool.version
    slots = slice(places[0] * 32, (places[-1] + 1) * 32)
    with torch.inference_mode():
        entries = pool.layers[0][:, :, slots].normal_().clone()

    pool.release(small)
    pool.shrink_if_idle(limit)
    assert pool.version == version
    pool.release(large)
    pool.shrink_if_idle(limit)
    assert pool.version == version + 1
    assert [page.index for page in last] == places
    assert torch.equal(pool.layers[0][:, :, slots], entries)


@pytest.mark.parametrize("in_runs", [True, False])
@pytest.mark.parametrize("seed", range(5))
@torch.inference_mode()
def test_copies_that_wait_keep_every_page_s_entries_through_reuse_growth_and_shrinking(in_runs, seed):
    pool = page_pool.PagePool({0: torch.zeros(1, 1, 1)}, None, page_pool.PageLayout(1, in_runs))
    chance, limit, expected = random.Random(seed), 64 * pool.page_bytes, {}
    for step in range(300):
        action = chance.choices(["pass", "copy", "release"], [1, 4, 5])[0] if expected else "pass"
        if action == "release":
            page = chance.choice(list(expected))
            pool.release([page])
            pool.shrink_if_idle(limit)
            del expected[page]
            continue
        (page,) = pool.extend([], 1, limit)
        if action == "copy":
            source = chance.choice(list(expected))
            pool.copy([source], [page])
            expected[page] = expected[source]
        else:
            pool.finish_copies()
            pool.layers[0][0, 0, page.index] = expected[page] = step
            assert {held: int(pool.layers[0][0, 0, held.index]) for held in expected} == expected
    assert pool.version > 2


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "gpt_oss", "llama4_text", "deepseek_v3"])
def test_a_prompt_in_pieces_on_each_kind_of_layer(family, monkeypatch):
    monkeypatch.setattr(attention_in_place, "PIECE_TOKENS", 17)
    model = tiny.random_model(family)
    check_model(model, LLM(model, tiny.byte_tokenizer(), runner="packed"))


@pytest.mark.slow
def test_a_borrower_scores_a_long_text_in_pieces(kit):
    spec, text = "lgcd:adapter={adapter},cache=shared", DOCUMENT[: attention_in_place.PIECE_TOKENS + 30]
    expected = ref.score(references(kit)[spec], kit.tokenizer.encode(text)[1:])
    request = Request(QUESTION, context=CONTEXT, method=kit.spec(spec))
    assert LLM(kit.folder, device="cpu").score(request, [text]) == pytest.approx([expected], rel=1e-4)


@pytest.mark.parametrize(("tokens", "keys"), [(420, {192, 384, 420}), (2100, {2100})])
def test_each_piece_of_a_prompt_gets_only_the_keys_that_it_sees(monkeypatch, tokens, keys):
    model = tiny.random_model("llama", max_position_embeddings=4096)
    llm, seen = LLM(model, tiny.byte_tokenizer(), max_step_tokens=4000), set()
    kernel = attention_in_place.scaled_dot_product_attention

    def counted(query, keys, *rest, **named):
        seen.add(keys.shape[2])
        return kernel(query, keys, *rest, **named)

    monkeypatch.setattr(attention_in_place, "scaled_dot_product_attention", counted)
    llm.generate(prompt="a" * (tokens - 1), max_tokens=1)
    assert seen == keys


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
