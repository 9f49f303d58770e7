"""The engine on a simulated accelerator, which refuses mixed devices and counts operations and reads."""

import itertools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace

import on_accelerator
import pytest
import tiny
from cases import CONTEXT, QUESTION, SCORING_SPECS, SPECS, recite
from families import FAMILIES
from tiny_verifiers import KINDS, constant
from torch.utils._pytree import tree_flatten

from counterpoint import LLM, Request
from counterpoint.engine.speculation import MAX_DRAFT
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
ADAPTIVE = "lgcd:adapter={adapter},threshold=adaptive"
OPTIONS = [{}, SAMPLED, PENALISED, RECORDED, EVERYTHING, *SEARCHES]


def numbers_in(results):
    """Every leaf of these completions, or lists of scores. An error among them fails."""
    return tree_flatten([asdict(item) for item in tree_flatten(results)[0]])[0]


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
                ours, theirs = numbers_in(ours), numbers_in(theirs)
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
@pytest.mark.parametrize(
    "family", ["gemma4_text", "gpt_oss", "llama4_text", "deepseek_v3", "qwen3_5", "granite_h", "bloom"]
)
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


def test_layers_that_share_a_cache_across_two_devices(tmp_path, compare):
    """Gemma 4's third layer reads the keys and values of its first, which lies on the other device."""
    model = tiny.random_model("gemma4_text", tie_word_embeddings=False)
    folder = tiny.save(tmp_path, model)
    per_layer = tuple(f"model.{name}" for name, _ in model.model.named_children() if "per_layer" in name)
    spread = folder, ("sim:0", "sim:1"), "auto", per_layer
    assert compare(LLM(folder, device="cpu"), spread, "generate", [Request(**ASKED, logprobs=3)]) == "packed"


def test_a_step_reads_once_and_samples_any_batch_in_the_same_operations(kit, there):
    def count(options, size):
        requests = [Request(**ASKED | options, method="adacad") for _ in range(size)]
        return there(on_accelerator.count_a_step, kit.folder, requests)

    few, many = count(EVERYTHING, 2), count(EVERYTHING, 12)
    assert few == many
    assert few["reads"] == 1


def repeating(kit, prompts, **options):
    """Requests whose prompts end in a run of the token that they favour, so that it is guessed."""
    asked = ASKED | {"max_tokens": 99, "ignore_eos": True, "logit_bias": {70: 100}} | options
    return [Request(**asked | {"prompt": prompt + kit.tokenizer.decode([70] * 8)}) for prompt in prompts]


@pytest.mark.parametrize("speculation", [True, False], ids=["drafts", "no drafts"])
@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llama", "auto"),
        *(pytest.param(name, "adacad", marks=pytest.mark.slow) for name in ("llama", "gemma2")),
    ],
)
def test_the_operations_in_a_step_do_not_grow_with_the_requests(
    kit, tmp_path, there, family, method, speculation
):
    folder = kit.folder if family == "llama" else tiny.save(tmp_path, tiny.random_model(family))

    def count(prompts):
        operations, draft, reused = there(
            on_accelerator.count_a_whole_step,
            folder,
            repeating(kit, prompts, method=method),
            speculation=speculation,
        )
        assert (draft > 0) == speculation
        return operations, reused

    one, _ = count(["The mill"])
    many, _ = count(f"{number} mills" + "!" * (number % 9) for number in range(64))
    sharing, reused = count(f"{CONTEXT * 2} Is {number} there?" for number in range(16))
    assert reused > 15 * 2 * len(CONTEXT) * 0.7
    print(f"Operations in a step: {one} for 1 request, {many} for 64, {sharing} for 16 on one document")
    assert max(many, sharing) <= 1.5 * one


@pytest.mark.parametrize(
    "search", [*SEARCHES, {"beams": 2, "method": "auto"}], ids=["beams", "recorded", "lookahead", "state"]
)
def test_the_operations_of_a_search_do_not_grow_with_the_requests(kit, there, search):
    def count(prompts):
        requests = repeating(kit, prompts, **{"logit_bias": {}} | search)
        return there(on_accelerator.count_a_search, kit.folder, requests)

    one = count(["The mill"])
    many = count(f"{number} mills" + "!" * (number % 9) for number in range(64))
    print(f"Operations in a step of {search}: {one} for 1 request, {many} for 64")
    assert many <= 1.5 * one


def level_specs():
    """A spec of each method that is sampled for a whole batch at once, and in the slow tests some more."""
    first_of_each = {re.match(r"[\w-]+", spec)[0]: spec for spec in reversed(SPECS)}
    del first_of_each["contrastive-search"]
    more = [ADAPTIVE, "lgcd:adapter={adapter},cache=shared", "adacad + lgcd:adapter={adapter}"]
    return [*first_of_each.values(), *(pytest.param(spec, marks=pytest.mark.slow) for spec in more)]


@pytest.mark.parametrize("spec", level_specs())
def test_each_method_checks_the_drafts_of_any_batch_in_the_same_operations(kit, there, spec):
    def count(size):
        requests = repeating(kit, map(str, range(size)), method=kit.spec(spec), logit_bias={})
        operations, draft, _ = there(
            on_accelerator.count_a_whole_step, kit.folder, requests, always_drafts=True
        )
        assert draft == MAX_DRAFT
        return operations

    # 20 such drafts are more than 128 rows. One more operation for each request would pass the limit.
    one, many = count(1), count(20)
    print(f"Operations in a step of {spec}: {one} for 1 request, {many} for 20")
    assert many < one + 19


def test_drafts_get_shorter_so_that_a_batch_with_a_large_vocabulary_is_sampled_at_once(kit, there):
    def count(size):
        requests = repeating(kit, map(str, range(size)))
        return there(
            on_accelerator.count_a_whole_step, kit.folder, requests, always_drafts=True, group_rows=128
        )

    (one, long_draft, _), (many, short_draft, _) = count(1), count(64)
    assert (long_draft, short_draft) == (MAX_DRAFT, 1)
    assert many <= 1.5 * one


@pytest.fixture
def reads_of(kit, llm, there, monkeypatch):
    """Runs a batch on the simulated device, holds it to the CPU's results, and returns what was counted."""
    monkeypatch.setattr(noise, "NUMPY_DEVICES", ())

    def reads_of(requests, scored=()):
        found, reads, accepted = there(on_accelerator.count_reads, kit.folder, requests, scored)
        expected = on_accelerator.run_together(llm, requests, scored)
        assert numbers_in(found) == pytest.approx(numbers_in(expected), abs=2e-3)
        return reads, accepted

    return reads_of


def test_a_step_reads_twice_at_most_whatever_it_mixes(kit, reads_of, tmp_path):
    asked = Request(QUESTION, context=CONTEXT, max_tokens=3)
    specs = [kit.spec(spec) for spec in ("adacad", "auto", "auto:alpha=1", ADAPTIVE, f"auto + {ADAPTIVE}")]
    requests = [replace(asked, method=spec, **EVERYTHING | {"min_tokens": 3}) for spec in specs]
    requests += [replace(asked, method=specs[-1], beams=2, **RECORDED), replace(asked, **SEARCHES[-1])]
    # These write a claim of one word, which is then read again.
    claiming = replace(asked, context=[CONTEXT, "Cats."], method=recite(kit.tokenizer, "Orl 7"), max_tokens=5)
    requests += [replace(claiming, cite=True, check=True)]
    for kind in ("nli", "lettucedetect"):
        requests.append(replace(claiming, check=True, verifier=constant(tmp_path / kind, *KINDS[kind])))
    scored = [Request(QUESTION, context=CONTEXT, method=spec) for spec in (specs[0], specs[-1])]
    reads, _ = reads_of(requests, scored)
    assert max(reads) == 2


def test_a_rule_with_a_state_checks_a_draft_in_two_reads(kit, reads_of):
    # The bias makes the text repeat itself, so that it is guessed.
    asked = Request(**ASKED | {"max_tokens": 14}, logit_bias={70: 100}, trace=True)
    method = kit.spec(f"auto:relevance=2 + {ADAPTIVE},candidates=1000")
    reads, accepted = reads_of([replace(asked, method=method, prompt=text) for text in ("A mill", "Mills")])
    assert max(reads) == 2
    assert accepted > len(reads)


def test_a_batch_with_no_rule_that_observes_and_no_lookahead_reads_once(kit, reads_of):
    options = [
        EVERYTHING | {"method": kit.spec(ADAPTIVE)},
        {"method": "adacad", "beams": 2} | RECORDED,
        {"method": "cad"},
    ]
    reads, _ = reads_of([Request(**ASKED | chosen) for chosen in options])
    assert max(reads) == 1


def test_kept_prefixes_make_way_for_a_second_model(kit, there):
    before, after = there(
        on_accelerator.prefix_bytes_around_a_load, kit.folder, kit.spec("cd:amateur={amateur}")
    )
    assert before > after == 0
