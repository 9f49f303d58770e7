"""vLLM's own scheduler and sampler, stepped in this process, against our engine."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pytest
import tiny
from internals import engine_of
from scaling import ENGINE, GPUS, WINDOW, pairs, scheduler, start, text

from counterpoint import LLM, AdaCAD, GenerationError, InputError, Request
from counterpoint.backends.vllm.launch import vllm_config
from counterpoint.config import EngineConfig
from counterpoint.methods import load_methods

# A block of 32 tokens takes 32 KiB, so this pool holds two or three pairs.
TIGHT = {"max_num_seqs": 5, "max_num_batched_tokens": 24, "kv_cache_memory_bytes": 12 * 2**15}
BOTH = pytest.mark.parametrize("tight", [False, True], ids=["sync", "async"], indirect=True, scope="module")
needs_float32_lora = pytest.mark.skipif(GPUS > 0, reason="vLLM's CUDA kernels for LoRA take no float32")


@pytest.fixture(scope="module")
def tight(small, request):
    llm = start(small.folder, async_scheduling=request.param, **TIGHT)
    assert ("AsyncScheduler" in str(type(scheduler(llm)).__mro__)) == request.param
    return llm


def tokens(results):
    assert [result.error for result in results] == [None] * len(results)
    return [result.token_ids for result in results]


def expected(builtin, requests):
    wanted = tokens(builtin.generate(requests))
    plain = tokens(builtin.generate([replace(request, method="plain") for request in requests]))
    assert all(map(list.__ne__, wanted, plain))
    return wanted


def assert_nothing_is_left(llm):
    assert (scheduler(llm).requests, scheduler(llm)._mates, scheduler(llm).get_kv_cache_usage()) == (
        {},
        {},
        0,
    )
    assert (llm.stats.running, llm.stats.waiting, llm.stats.kv_bytes) == (0, 0, 0)


def close(left, right):
    if isinstance(left, dict):
        return all(close(left[name], right[name]) for name in left)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(close, left, right))
    return left == (pytest.approx(right, abs=2e-3) if isinstance(right, float) else right)


def test_every_context_method_gives_our_engines_tokens(roomy, builtin):
    methods = ["cad", "adacad", "adacad:floor=0.9", "confcd", "coiecd", "arr", "cad:alpha=3,plausibility=0.2"]
    methods += ["auto"]
    requests = [Request("Where?", context=text(3, 12), method=name, max_tokens=24) for name in methods]
    assert tokens(roomy.generate(requests)) == expected(builtin, requests)
    assert roomy.runner.name == "vllm"


def test_whole_results_are_our_engines(roomy, builtin):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["north", "south"]}}}
    (first,) = builtin.generate(pairs(1))
    cases = [
        {"trace": True, "trace_top": 2, "logprobs": 3},
        {"method": "plain"},
        {"method": "lgcd:base=self"},
        {"temperature": 1.2, "top_k": 30, "top_p": 0.9, "seed": -3, "trace": True},
        {"repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {first.token_ids[0]: -100}},
        {"stop_token_ids": first.token_ids[4:5]},
        {"stop": next(letter for letter in first.text[2:] if letter.isascii())},
        {"ignore_eos": False, "min_tokens": 3, "logit_bias": {tiny.EOS: 90}},
        {"ignore_eos": False, "response_format": schema},
        {"max_tokens": 1},
    ]
    requests = [pairs(1, **case)[0] for case in cases]
    requests.append(Request(prompt="a", contrast_prompt="z" * (WINDOW - 6), ignore_eos=True))
    for theirs, ours in zip(roomy.generate(requests), builtin.generate(requests), strict=True):
        assert ours.error is None
        assert close(asdict(theirs), asdict(ours)), (theirs, ours)
    assert_nothing_is_left(roomy)


@needs_float32_lora
def test_lgcd_runs_its_adapter_as_a_lora(roomy, builtin, small):
    specs = [
        f"lgcd:adapter={small.adapter},beta=3",
        f"lgcd:base={small.base},rank=4,beta=3,threshold=adaptive",
    ]
    requests = [
        Request(prompt=prompt, method=spec, max_tokens=16) for spec in specs for prompt in ("", text(1, 20))
    ]
    wanted = expected(builtin, requests)
    assert wanted[:2] != tokens(
        builtin.generate([replace(request, method="lgcd:base=self,beta=3") for request in requests[:2]])
    )
    # The second time, each branch finds its own blocks in the prefix cache, and not the other's.
    for _ in range(2):
        results = roomy.generate(requests)
        assert tokens(results) == wanted
    assert [result.gate_rate for result in results] == [
        result.gate_rate for result in builtin.generate(requests)
    ]
    with pytest.raises(InputError, match="max_lora_rank"):
        roomy.prepare(f"lgcd:base={small.base},rank=40,scope=all")


def test_prefixes_are_reused_up_to_a_blocks_edge(roomy, builtin):
    requests = [
        Request(prompt="q" * size, contrast_prompt="r" * 32, method="cad:alpha=2", max_tokens=6)
        for size in (63, 64, 65)
    ]
    wanted, before = expected(builtin, requests), roomy.stats.tokens_reused
    assert [tokens(roomy.generate(requests)) for _ in range(2)] == [wanted] * 2
    assert roomy.stats.tokens_reused - before >= 32 + 32 + 64


@pytest.mark.parametrize(
    ("first", "second", "shares"), [("a", "a", True), ("a", "b", False), (None, "a", False), ("", "", False)]
)
def test_only_equal_salts_share_either_branch(roomy, first, second, shares):
    roomy.clear_prefixes()
    request = Request(prompt="s" * 70, contrast_prompt="t" * 70, max_tokens=2)
    roomy.generate(request, cache_salt=first)
    before = roomy.stats.tokens_reused
    roomy.generate(request, cache_salt=second)
    assert roomy.stats.tokens_reused - before == (128 if shares else 0)


def test_yarn_gives_the_window_that_it_gives_on_our_engine(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
    model = tiny.random_model(head_dim=32, max_position_embeddings=128, rope_parameters=yarn)
    folder = tiny.save(tmp_path, model)
    config = vllm_config(folder, EngineConfig(engine_args=json.loads(json.dumps(ENGINE))))
    assert config.model_config.max_model_len == LLM(folder, device="cpu").info.window == 512


def test_a_method_from_a_file_reaches_the_workers_and_fails_alone(roomy, builtin):
    load_methods(Path(__file__).parents[1] / "support" / "server_methods.py")
    with pytest.warns(match="1 of 2"):
        failed, fine = roomy.generate([Request(prompt="a", method="fail:message=boom"), *pairs(1)])
    assert ("boom" in failed.error, [fine.token_ids]) == (True, expected(builtin, pairs(1)))


@dataclass(frozen=True)
class Unnamed(AdaCAD):
    pass


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"method": "cd:amateur=other/model"}, "two different models"),
        ({"method": "lgcd:base=other/model,rank=full"}, "two different models"),
        ({"method": "confcd:irrelevant=Cats"}, "three branches"),
        ({"method": "dola"}, "hidden states"),
        ({"method": "contrastive-search"}, "hidden states"),
        ({"method": "lgcd:adapter=folder,cache=shared"}, "a shared cache"),
        ({"method": Unnamed()}, "Unnamed is not known"),
        ({"beams": 2}, "beams"),
    ],
)
def test_what_vllm_cannot_do_is_refused_by_name(roomy, arguments, cause):
    with pytest.raises(InputError, match=cause):
        roomy.generate("Where?", context="Here.", **arguments)


def test_scoring_is_refused(roomy):
    with pytest.raises(InputError, match="scoring"):
        roomy.score("Where?", ["Here."])


def test_a_pair_out_of_step_fails_and_gives_no_text(roomy, monkeypatch):
    # With no waiting and no preemption, the shorter half runs ahead.
    monkeypatch.setattr(type(scheduler(roomy)), "_due", lambda self, half: True)
    monkeypatch.setattr(
        type(scheduler(roomy)), "_preempt_request", lambda self, half, _: self.running.append(half)
    )
    monkeypatch.setattr(scheduler(roomy), "max_num_scheduled_tokens", 16)
    with pytest.raises(GenerationError, match="out of step"):
        roomy.generate(prompt="a", contrast_prompt=text(77, 20))
    assert_nothing_is_left(roomy)


@BOTH
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 5}], ids=["greedy", "sampled"])
def test_late_chunked_crowded_and_preempted_pairs_stay_exact(tight, builtin, sampling):
    requests = pairs(6, max_tokens=36, **sampling)
    tight.clear_prefixes()
    before, streams, halves = tight.stats.preemptions, [], []
    for request in requests:
        streams.append(tight.stream(request))
        engine_of(tight).step()
        halves += list(scheduler(tight)._mates.items())[-1:]
    assert [[token for piece in stream for token in piece.token_ids] for stream in streams] == expected(
        builtin, requests
    )
    assert all(list(twin.output_token_ids) == list(lead.output_token_ids) != [] for twin, lead in halves)
    assert tight.stats.preemptions > before
    assert_nothing_is_left(tight)


@BOTH
def test_aborts_take_both_halves_and_harm_no_other(tight, builtin):
    requests = pairs(5)
    streams = [tight.stream(request) for request in requests]
    next(streams[0])
    for index in (0, 2, 4):
        streams[index].close()
    kept = [[token for piece in streams[index] for token in piece.token_ids] for index in (1, 3)]
    assert kept == expected(builtin, requests)[1::2]
    assert_nothing_is_left(tight)


@BOTH
def test_a_pair_too_large_for_the_pool_is_refused_and_the_largest_runs(tight, small):
    with pytest.raises(InputError, match="KV memory"):
        tight.generate(prompt="z" * 190, contrast_prompt="z" * 159, max_tokens=1)
    assert tight.generate(
        prompt="z" * 188, contrast_prompt="x" * 156, max_tokens=3, ignore_eos=True
    ).token_ids
    with pytest.raises(InputError, match="enable_lora"):
        tight.prepare(f"lgcd:adapter={small.adapter}")


def test_lgcd_is_close_in_half_precision(builtin, small):
    def scores(llm, source):
        request = Request(prompt=text(1, 20), method=f"lgcd:{source},beta=3", max_tokens=1, logprobs=20)
        return {entry.token_id: entry.contrasted for entry in llm.generate(request).logprobs[0].top}

    wanted = scores(builtin, f"adapter={small.adapter}")

    def distance(found):
        return max(abs(wanted[token] - found.get(token, -99)) for token in list(wanted)[:5])

    halved = start(small.folder, "float16", enable_lora=True)
    assert distance(scores(halved, f"adapter={small.adapter}")) < distance(scores(builtin, "base=self")) / 10


def test_sliding_windows_stay_exact(tmp_path):
    model = tiny.random_model("gemma3_text", head_dim=32, sliding_window=40, tie_word_embeddings=False)
    folder, requests = tiny.save(tmp_path, model), pairs(4)
    builtin = LLM(folder, device="cpu")
    assert tokens(start(folder).generate(requests)) == expected(builtin, requests)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"scheduling_policy": "priority"}, "scheduling_policy"),
        ({"max_num_seqs": 1}, "at least 2"),
        ({"tensor_parallel_size": 3}, "vLLM refuses"),
        ({"tensor_paralel_size": 2}, "no engine argument"),
        ({"dtype": "float16"}, "its own arguments"),
    ],
)
def test_untested_features_are_refused_by_name(small, arguments, cause):
    with pytest.raises(InputError, match=cause):
        start(small.folder, **arguments)


def test_another_vllm_is_refused(small, monkeypatch):
    monkeypatch.setattr("counterpoint.scale.vllm.support.version", lambda name: "0.36.0")
    with pytest.raises(InputError, match=r"0\.36\.0 is installed"):
        start(small.folder)
