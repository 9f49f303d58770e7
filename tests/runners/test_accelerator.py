"""The engine on a simulated accelerator, which refuses mixed devices and counts operations and reads."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace

import on_accelerator
import pytest
import tiny
from cases import CONTEXT, QUESTION, SCORING_SPECS, SPECS
from families import FAMILIES
from torch.utils._pytree import tree_flatten

from counterpoint import LLM, Request
from counterpoint.sampling import noise

ASKED = {"prompt": "The mill runs. The mill", "contrast_prompt": "The mill", "max_tokens": 4}
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 1}
PENALISED = {
    "repetition_penalty": 1.3,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.2,
    "logit_bias": {70: 2},
}
RECORDED = {"trace": True, "trace_top": 3, "logprobs": 20}
EVERYTHING = SAMPLED | PENALISED | RECORDED | {"min_tokens": 4}
SEARCHES = [
    {"beams": 2},
    {"beams": 2} | PENALISED | RECORDED,
    {"method": "contrastive-search", "trace": True},
]
OPTIONS = [{}, SAMPLED, PENALISED, RECORDED, EVERYTHING, *SEARCHES]


@pytest.fixture(scope="module")
def there():
    """Calls a function in a process that has the simulated device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), on_accelerator.start) as pool:
        yield lambda function, *arguments, **keywords: pool.submit(function, *arguments, **keywords).result()


@pytest.fixture
def compare(there, monkeypatch):
    """Holds a call on the simulated device to the same call on the CPU, and returns the runner there."""
    monkeypatch.setattr(noise, "NUMPY_DEVICES", ())

    def compare(llm, model, name, *arguments, **keywords):
        runner, found = there(on_accelerator.call, model, name, *arguments, **keywords)
        expected = getattr(llm, name)(*arguments, **keywords)
        for ours, theirs in zip(found, expected, strict=True):
            if name == "generate":
                assert theirs.error is None
                ours, theirs = (tree_flatten(asdict(completion))[0] for completion in (ours, theirs))
            assert ours == pytest.approx(theirs, abs=2e-3)
        return runner

    return compare


def test_every_method(kit, llm, compare):
    requests = [Request(method=kit.spec(spec)) for spec in SPECS]
    asked = {"question": QUESTION, "context": CONTEXT, "max_tokens": 2, "trace": True}
    assert compare(llm, (kit.folder,), "generate", requests, **asked) == "packed"


def test_every_option(kit, llm, compare):
    requests = [Request(**ASKED | options) for options in OPTIONS]
    requests.append(Request(**ASKED, response_format={"type": "json_object"}))
    compare(llm, (kit.folder,), "generate", requests)


@pytest.mark.slow
def test_citing_and_checking(kit, llm, compare):
    request = Request(QUESTION, context=CONTEXT, max_tokens=4, cite=True, check=True)
    compare(llm, (kit.folder,), "generate", [request])


@pytest.mark.slow
@pytest.mark.parametrize("spec", SCORING_SPECS)
def test_scoring(kit, llm, compare, spec):
    request = Request(QUESTION, context=CONTEXT, method=kit.spec(spec))
    compare(llm, (kit.folder,), "score", request, [" north", " south"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "llama4_text", "qwen3_5", "granite_h", "bloom"])
def test_each_kind_of_layer(tmp_path, compare, family):
    folder = tiny.save(tmp_path, tiny.random_model(family))
    runner = compare(LLM(folder, device="cpu"), (folder,), "generate", [Request(**ASKED)])
    assert runner == FAMILIES[family].runner


@pytest.mark.parametrize("runner", ["auto", pytest.param("stock", marks=pytest.mark.slow)])
def test_a_model_on_two_devices(kit, llm, there, compare, runner):
    specs = ["adacad", "lgcd:adapter={adapter}", 'dola:layers="0,1"', "contrastive-search"]
    requests = [Request(**ASKED, method=kit.spec(spec)) for spec in specs]
    # Both ways round, because accelerate takes either device as the one for the inputs.
    for devices in itertools.permutations(["sim:0", "sim:1"]):
        found = compare(llm, (kit.folder, devices, runner), "generate", requests)
        assert found == ("packed" if runner == "auto" else runner)
    # The second device has three of the four layers.
    assert there(on_accelerator.budget, kit.folder, runner, [9000, 3000]) == 4000
    assert there(on_accelerator.budget, kit.folder, runner, [2000, 9000]) == 8000


def test_a_step_reads_once_and_samples_any_batch_in_the_same_operations(kit, there):
    def count(options, size):
        requests = [Request(**ASKED | options) for _ in range(size)]
        return there(on_accelerator.count_a_step, kit.folder, requests)

    few, many = count(EVERYTHING, 2), count(EVERYTHING, 12)
    assert few == many
    assert few["reads"] == 1


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_the_operations_in_a_step_do_not_grow_with_the_requests(tmp_path, there, family):
    folder = tiny.save(tmp_path, tiny.random_model(family))

    def count(prompts):
        requests = [
            Request(**ASKED | {"prompt": prompt, "max_tokens": 9, "ignore_eos": True}) for prompt in prompts
        ]
        return there(on_accelerator.count_a_whole_step, folder, requests)

    one, _ = count(["The mill"])
    many, _ = count(f"{number} mills" + "!" * (number % 9) for number in range(64))
    sharing, reused = count(f"{CONTEXT * 2} Is {number} there?" for number in range(16))
    assert reused > 15 * 2 * len(CONTEXT) * 0.7
    print(f"Operations in a step: {one} for 1 request, {many} for 64, {sharing} for 16 on one document")
    assert max(many, sharing) <= 1.5 * one


def test_a_step_reads_twice_at_most_whatever_the_options(kit, there):
    requests = [Request(**ASKED | options) for options in OPTIONS]
    requests += [replace(requests[4], method=kit.spec(spec)) for spec in ("plain", "lgcd:adapter={adapter}")]
    assert there(on_accelerator.count_a_step, kit.folder, requests)["reads"] == 2


@pytest.mark.parametrize("spec", ["auto", "lgcd:adapter={adapter},threshold=adaptive"])
def test_a_rule_with_a_state_reads_once_more(kit, there, spec):
    requests = [Request(**ASKED | EVERYTHING, method=kit.spec(spec)) for _ in range(3)]
    assert there(on_accelerator.count_a_step, kit.folder, requests)["reads"] == 2


def test_kept_prefixes_make_way_for_a_second_model(kit, there):
    before, after = there(
        on_accelerator.prefix_bytes_around_a_load, kit.folder, kit.spec("cd:amateur={amateur}")
    )
    assert before > after == 0
