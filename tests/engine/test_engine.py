"""Batching, chunking, preemption and cancellation change no token and leak no memory."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import tiny
from cases import CONTEXT, QUESTION, SPECS
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import engine_of, module_of

from counterpoint import (
    LLM,
    CounterpointWarning,
    GenerationError,
    InputError,
    Method,
    PromptTooLongError,
    Request,
)
from counterpoint.methods import Ruling

LONG = "lorem ipsum dolor sit amet, " * 15
TOKEN_BYTES = 4 * 2 * 16 * 4  # layers, keys and values, kv heads times head size, float32


def mixed_requests(kit, max_tokens=24):
    ask = Request(QUESTION, context=CONTEXT, max_tokens=max_tokens, ignore_eos=True)
    lgcd, cd = kit.spec("lgcd:adapter={adapter}"), kit.spec("cd:amateur={amateur}")
    return [
        replace(ask, context=None, question="Hi"),
        replace(ask, method="adacad", context=CONTEXT * 2),
        replace(ask, method="cad:plausibility=0.05", temperature=0.9, seed=1, top_p=0.9),
        replace(ask, method=cd, temperature=1.0, seed=2),
        replace(ask, method=f"{lgcd},threshold=adaptive", repetition_penalty=1.3),
        replace(ask, method="dola", max_tokens=9),
        replace(ask, method="contrastive-search:candidates=3"),
        replace(ask, method=lgcd, beams=3, max_tokens=12),
    ]


def tokens(completions):
    assert [completion.error for completion in completions] == [None] * len(completions)
    return [completion.token_ids for completion in completions]


@pytest.fixture(scope="module")
def alone(kit, untuned):
    return tokens([untuned.generate(request) for request in mixed_requests(kit)])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_short_prompt_is_unchanged_beside_a_long_one(kits, family):
    kit = kits[family]
    llm = LLM(kit.folder, device="cpu")
    assert len(llm.tokenizer.encode(LONG)) >= 400
    for spec in SPECS:
        short = Request("Hi", context="Yes.", method=kit.spec(spec), max_tokens=8)
        assert tokens(llm.generate([replace(short, context=LONG), short]))[1] == llm.generate(short).token_ids


@pytest.mark.parametrize("runner", ["packed", "stock", "paged"])
@pytest.mark.parametrize("limits", [{}, {"max_step_tokens": 7}, {"max_batch": 3, "max_step_tokens": 40}])
def test_tokens_do_not_depend_on_batch_chunks_or_runner(kit, alone, runner, limits):
    llm = LLM(kit.folder, device="cpu", runner=runner, kv_memory="64MB", **limits)
    assert tokens(llm.generate(mixed_requests(kit))) == alone
    assert llm.stats.kv_bytes == 0


@pytest.mark.parametrize(
    ("runner", "room"),
    [("packed", 1300), pytest.param("stock", 3200, marks=pytest.mark.slow), ("paged", 2600)],
)
def test_preemption_changes_no_token(kit, llm, runner, room):
    requests = mixed_requests(kit, max_tokens=70)
    tight = LLM(kit.folder, device="cpu", runner=runner, kv_memory=room * TOKEN_BYTES)
    assert tokens(tight.generate(requests * 2)) == tokens(llm.generate(requests)) * 2
    assert tight.stats.preemptions > 0
    assert tight.stats.kv_bytes == 0


@pytest.mark.parametrize("index", range(8))
def test_each_kind_of_job_survives_losing_its_caches_at_any_step(kit, alone, index):
    llm = LLM(kit.folder, device="cpu", max_step_tokens=100)
    stream = llm.stream(mixed_requests(kit)[index])
    steps = 0
    while stream.completion is None:
        engine_of(llm).step()
        steps += 1
        if steps % 11 == 0 or steps == 1:
            for job in engine_of(llm).scheduler.running:
                job.release()
            assert llm.stats.kv_bytes == 0
    assert stream.completion.token_ids == alone[index]


@settings(max_examples=12)
@given(
    events=st.lists(
        st.tuples(st.sampled_from(["arrive", "arrive", "cancel", "step"]), st.integers(0, 7)),
        min_size=6,
        max_size=16,
    ),
    room=st.integers(1300, 2500),
    chunk=st.sampled_from([13, 64, 1024]),
)
def test_random_schedules_change_no_output_and_leak_no_cache(kit, alone, events, room, chunk):
    llm = LLM(kit.folder, device="cpu", kv_memory=room * TOKEN_BYTES, max_step_tokens=chunk)
    requests, live = mixed_requests(kit), []
    for event, number in events:
        if event == "arrive":
            live.append((number, llm.stream(requests[number])))
        elif event == "cancel" and live:
            live.pop(number % len(live))[1].close()
        for _ in range(number if event != "cancel" else 0):
            engine_of(llm).step()
            assert llm.stats.kv_bytes <= llm.stats.kv_limit
    for number, stream in live:
        assert [token for piece in stream for token in piece.token_ids] == alone[number]
    assert (llm.stats.kv_bytes, llm.stats.running, llm.stats.waiting) == (0, 0, 0)


def test_all_branches_of_all_requests_share_one_unpadded_pass(kit):
    llm = LLM(kit.folder, device="cpu", speculation=False)
    requests = [
        Request(prompt="x" * 99, contrast_prompt="x" * 9),
        Request(prompt="y" * 19, method=kit.spec("lgcd:adapter={adapter}")),
        Request(prompt="z" * 4),
    ]
    llm.generate(requests, max_tokens=10, ignore_eos=True)
    assert llm.stats.passes == 10
    assert llm.stats.tokens_fed == (100 + 10) + (20 + 20) + 5 + 9 * 5
    assert list(llm.runners) == [kit.folder]


def test_a_long_prompt_does_not_stall_an_open_stream(kit):
    llm = LLM(kit.folder, device="cpu", max_step_tokens=32, speculation=False)
    talking = llm.stream(prompt="Hi", ignore_eos=True)
    next(talking)
    with llm.stream(prompt=LONG):
        for _ in range(5):
            before = llm.stats
            next(talking)
            assert (llm.stats.passes - before.passes, llm.stats.tokens_fed - before.tokens_fed) == (1, 32)


@pytest.mark.parametrize("index", range(8))
def test_tokens_fed_for_each_new_token_stay_flat(kit, index):
    llm = LLM(kit.folder, device="cpu", speculation=False, prefix_memory=0)

    def fed(count):
        before = llm.stats.tokens_fed
        llm.generate(replace(mixed_requests(kit)[index], max_tokens=count))
        return llm.stats.tokens_fed - before

    prompt = fed(1)
    assert (fed(201) - prompt) / 200 <= 1.1 * (fed(21) - prompt) / 20


@pytest.mark.parametrize("spec", ["contrastive-search:candidates={}", "plain"])
def test_candidates_and_beams_share_the_prompts_cache(kit, spec):
    def peak(width):
        llm = LLM(tiny.random_model(), kit.tokenizer)
        sizes = []
        module_of(llm).register_forward_hook(lambda *_: sizes.append(llm.stats.kv_bytes))
        beams = width if spec == "plain" else 1
        llm.generate(prompt="x" * 999, method=spec.format(width), beams=beams, max_tokens=8, ignore_eos=True)
        return max(sizes) / TOKEN_BYTES

    assert 1000 <= peak(2) <= peak(8) < 1400


def test_cancelling_one_of_eight_frees_its_caches_and_changes_no_other(kit, llm):
    spec = kit.spec("cd:amateur={amateur}")
    requests = [Request(prompt=f"{n} story", method=spec, max_tokens=20, ignore_eos=True) for n in range(8)]
    expected = tokens(llm.generate(requests))
    streams = [llm.stream(request) for request in requests]
    next(streams[3])
    held = llm.stats.kv_bytes
    streams[3].close()
    assert (llm.stats.kv_bytes, llm.stats.running) == (held * 7 // 8, 7)
    assert list(streams[3]) == []
    for index in (0, 1, 2, 4, 5, 6, 7):
        assert list(streams[index])[-1].completion.token_ids == expected[index]
    assert llm.stats.kv_bytes == 0


def test_a_request_cancelled_behind_a_full_batch_leaves_the_queue_at_once(kit):
    llm = LLM(kit.folder, device="cpu", max_batch=1)
    first, second = (llm.stream(prompt=text, ignore_eos=True) for text in "ab")
    next(first)
    second.close()
    assert (llm.stats.running, list(engine_of(llm).scheduler.waiting)) == (1, [])


def test_dropping_a_stream_cancels_it(llm):
    for _ in llm.stream(prompt="Hi", ignore_eos=True):
        assert llm.stats.kv_bytes > 0
        break
    gc.collect()
    assert (llm.stats.kv_bytes, llm.stats.running) == (0, 0)


def test_threads_can_share_one_llm(kit, llm, alone):
    with ThreadPoolExecutor(8) as pool:
        assert tokens(list(pool.map(llm.generate, mixed_requests(kit)))) == alone


def test_what_cannot_fit_alone_is_refused(kit):
    llm = LLM(kit.folder, device="cpu", kv_memory=128 * TOKEN_BYTES)
    with pytest.raises(PromptTooLongError, match=r"needs 144.0 KiB of KV memory.* 64.0 KiB.*--kv-memory"):
        llm.generate(prompt="Hi")
    with pytest.raises(InputError, match="fewer tokens, beams"):
        llm.stream(prompt="Hi", max_tokens=20, beams=8)
    with pytest.raises(InputError, match="even alone"):
        llm.generate(prompt="Hi", max_tokens=60, beams=3, ignore_eos=True)
    assert llm.generate(prompt="Hi", max_tokens=20).token_ids
    assert llm.stats.kv_bytes == 0


@dataclass(frozen=True)
class Raises(Method):
    name = "raises"
    interrupt: bool = False

    def rule(self, step):
        raise KeyboardInterrupt if self.interrupt else ZeroDivisionError("in the rule")


class NotFinite(Method):
    name = "not-finite"

    def rule(self, step):
        return Ruling(step.logprobs[0] * float("nan"))


def test_bad_requests_do_not_spoil_a_batch(kit, llm, alone):
    bad = {
        "has no context": Request("Why?", method="cad"),
        "window": Request(prompt="x" * 3000),
        "temperature": Request("Why?", temperature=-1),
        "Unknown method": Request("Why?", method="nope"),
        "ZeroDivisionError: in the rule": Request("Why?", method=Raises()),
        "finite score": Request("Why?", method=NotFinite()),
        "Expected a question": 7,
    }
    good = mixed_requests(kit)
    with pytest.warns(CounterpointWarning, match="7 of 15 requests failed. At index 1"):
        results = llm.generate([good[0], *bad.values(), *good[1:]])
    assert tokens([results[0], *results[8:]]) == alone
    for cause, result in zip(bad, results[1:8], strict=True):
        assert result.finish_reason == "error"
        assert cause in result.error
    assert llm.stats.kv_bytes == 0


def test_a_request_that_breaks_the_forward_pass_fails_alone(kit):
    model = tiny.random_model()
    llm = LLM(model, kit.tokenizer)
    expected = llm.generate(prompt="Hi", max_tokens=5).token_ids

    def refuse(module, inputs):
        if inputs[0].shape[1] > 50:
            raise MemoryError("too many tokens")

    model.get_input_embeddings().register_forward_pre_hook(refuse)
    with pytest.warns(CounterpointWarning):
        broken, fine = llm.generate([Request(prompt="x" * 60), Request(prompt="Hi")], max_tokens=5)
    assert (broken.error, fine.token_ids) == ("The model failed: MemoryError: too many tokens", expected)
    with pytest.raises(GenerationError, match="too many tokens"):
        list(llm.stream(prompt="x" * 60))


def test_an_interrupt_cancels_its_own_call_and_no_other(kit, llm, alone):
    stream = llm.stream(mixed_requests(kit)[1])
    next(stream)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([Request("Why?"), Request("Why?", method=Raises(interrupt=True))])
    assert llm.stats.running == 1
    assert list(stream)[-1].completion.token_ids == alone[1]
    assert llm.stats.kv_bytes == 0
