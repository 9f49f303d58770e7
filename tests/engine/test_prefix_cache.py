"""A text's beginning is computed once, and only the same weights share it."""

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import engine_of

from counterpoint import LLM, Request

DOCUMENT = "".join(f"{number}," for number in range(130))  # 410 tokens
TOKEN_BYTES = 512
SHORT = {"max_tokens": 6, "ignore_eos": True}


def fresh(kit, **settings):
    return LLM(kit.folder, device="cpu", **{"speculation": False, "kv_memory": "64MB"} | settings)


@pytest.mark.parametrize("runner", ["packed", "paged"])
@pytest.mark.parametrize("chunk", [100, 1024])
@pytest.mark.parametrize("together", [False, True])
def test_questions_on_one_document_read_it_once(kit, untuned, together, chunk, runner):
    llm = fresh(kit, max_step_tokens=chunk, runner=runner)
    requests = [Request(f"Is {number} there?", context=DOCUMENT, **SHORT) for number in range(8)]
    found = llm.generate(requests) if together else [llm.generate(request) for request in requests]
    assert found == untuned.generate(requests)
    assert llm.stats.tokens_fed < 410 + 8 * 90
    assert llm.stats.tokens_reused > 7 * 410
    assert llm.stats.kv_bytes == 0 < llm.stats.prefix_bytes
    llm.clear_prefixes()
    assert llm.stats.kv_bytes == llm.stats.prefix_bytes == 0


def test_branches_and_turns_share_a_conversation(kit):
    tokenizer = tiny.byte_tokenizer(tiny.CHAT_TEMPLATE)
    llm, slow = fresh(kit, tokenizer=tokenizer), LLM(kit.model, tokenizer, runner="stock")
    messages = [{"role": "system", "content": DOCUMENT}]
    for turn in range(8):
        messages += [{"role": "user", "content": f"Turn {turn}: " + "?" * 70}]
        request = Request(messages=messages, context=f"Fact {turn}", method="adacad", **SHORT)
        before = llm.stats.tokens_fed
        done = llm.generate(request)
        assert done == slow.generate(request)
        assert llm.stats.tokens_fed - before < 350 + (410 if turn == 0 else 0)
        messages += [{"role": "assistant", "content": done.text}]


def test_other_weights_never_share(kit, untuned):
    llm = fresh(kit)
    llm.generate(prompt=DOCUMENT, **SHORT)
    for spec in ("lgcd:adapter={adapter}", "lgcd:base={base},rank=2", "lgcd:base={base},rank=full"):
        request, before = Request(prompt=DOCUMENT, method=kit.spec(spec), **SHORT), llm.stats.tokens_reused
        assert llm.generate(request) == untuned.generate(request)
        assert llm.stats.tokens_reused - before == 410


def test_a_model_that_the_user_may_change_keeps_nothing(kit):
    model = tiny.random_model()
    llm = LLM(model, kit.tokenizer)
    llm.generate(prompt=DOCUMENT, **SHORT)
    model.load_state_dict(kit.base.state_dict())
    assert llm.generate(prompt=DOCUMENT, **SHORT) == LLM(kit.base, kit.tokenizer).generate(
        prompt=DOCUMENT, **SHORT
    )
    assert llm.stats.prefix_bytes == 0


def test_the_store_keeps_to_its_limit_and_drops_the_least_recently_used(kit):
    llm = fresh(kit, prefix_memory=1000 * TOKEN_BYTES)

    def reused(name):
        before = llm.stats.tokens_reused
        llm.generate(prompt=name + DOCUMENT, **SHORT)
        assert llm.stats.prefix_bytes <= 1000 * TOKEN_BYTES
        return llm.stats.tokens_reused > before

    assert [reused(name) for name in "ABACAB"] == [False, False, True, False, True, False]


def test_kept_caches_give_way_to_a_request_that_needs_the_whole_budget(kit, untuned):
    llm = fresh(kit, kv_memory=448 * TOKEN_BYTES)
    for prompt in (DOCUMENT, DOCUMENT[:300] + "x" * 130, "y" * 430):
        assert llm.generate(prompt=prompt, **SHORT) == untuned.generate(prompt=prompt, **SHORT)
    assert llm.stats.preemptions == 0


@pytest.mark.slow
@settings(max_examples=25)
@given(
    prompts=st.lists(
        st.lists(st.sampled_from(["a" * 9, "b" * 40, "cd" * 50]), min_size=1, max_size=5), max_size=8
    ),
    room=st.integers(1300, 2500),
    chunk=st.sampled_from([24, 150, 1024]),
    batch=st.sampled_from([1, 3, 64]),
    runner=st.sampled_from(["packed", "paged"]),
)
def test_overlapping_prompts_under_any_limits(kit, untuned, prompts, room, chunk, batch, runner):
    limits = {"max_step_tokens": chunk, "max_batch": batch, "kv_memory": room * TOKEN_BYTES}
    llm = fresh(kit, speculation=True, runner=runner, **limits)
    requests = [
        Request(prompt="".join(parts), contrast_prompt="".join(parts[:-1]), **SHORT) for parts in prompts
    ]
    # Open streams, so that scoring and beams meet running texts as well as finished ones.
    streams = [
        llm.stream(request, beams=1 + (index == 2 and runner == "packed" and room > 2000))
        for index, request in enumerate(requests)
    ]
    for parts in prompts[:2]:
        request = Request(prompt="".join(parts))
        assert llm.score(request, ["a", " bc"]) == pytest.approx(
            untuned.score(request, ["a", " bc"]), abs=1e-3
        )
    for stream, request in zip(streams, requests, strict=True):
        assert list(stream)[-1].completion == untuned.generate(
            request, beams=stream._output.spec.options.beams
        )
    llm.clear_prefixes()
    assert llm.stats.kv_bytes == 0


@pytest.mark.parametrize("runner", ["packed", "paged"])
def test_a_little_of_a_long_prefix_does_not_hold_all_its_memory(kit, untuned, runner):
    llm = fresh(kit, kv_memory=1024 * TOKEN_BYTES, runner=runner)
    llm.generate(prompt="a" * 1000, **SHORT)
    requests = [Request(prompt="a" * 20 + letter * 30, **SHORT) for letter in "bc"]
    streams = [llm.stream(request) for request in requests]
    next(streams[0])
    assert (llm.stats.running, llm.stats.tokens_reused) == (2, 2 * 21)
    assert [list(stream)[-1].completion for stream in streams] == untuned.generate(requests)


@pytest.mark.parametrize("runner", ["packed", "paged"])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "shares"),
    [
        ("a", "a", True),
        (None, None, True),
        ("a", "b", False),
        (None, "a", False),
        ("a", None, False),
        ("", "", False),
    ],
)
def test_only_equal_salts_share(kit, first, second, shares, together, runner):
    llm = fresh(kit, runner=runner, output_memory="1MB")
    requests = [Request(prompt=DOCUMENT, cache_salt=salt, **SHORT) for salt in (first, second)]
    one, other = llm.generate(requests) if together else map(llm.generate, requests)
    assert one == other
    assert (llm.stats.tokens_fed < 2 * 410) == shares


def test_scoring_keeps_to_its_salt(kit):
    llm = fresh(kit)
    for salt in "ab":
        llm.score(Request(prompt=DOCUMENT, cache_salt=salt), [" yes"])
    assert llm.stats.tokens_reused == 0


def test_a_private_request_shares_among_its_branches_and_leaves_nothing(kit):
    llm = fresh(kit, output_memory="1MB")
    llm.generate(prompt=DOCUMENT + "a", contrast_prompt=DOCUMENT + "b", cache_salt="", **SHORT)
    assert llm.stats.tokens_reused >= 410
    assert not engine_of(llm).scheduler.logits_cache._outputs
    assert llm.stats.prefix_bytes == 0
