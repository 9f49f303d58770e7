"""The paged runner's logic. On a CPU, stand-ins take the place of the fused kernel and of recording."""

import paged_on_cpu
import pytest
import reference as ref
import tiny
import torch
from cases import CONTEXT, QUESTION, references
from internals import engine_of, runner_of
from test_families import check_model
from torch.overrides import TorchFunctionMode

from counterpoint import LLM, InputError, Request
from counterpoint.runners.transformers import selection
from counterpoint.runners.transformers.fused import FUSED_FAMILIES
from counterpoint.runners.transformers.paged import paging_obstacle
from counterpoint.runners.transformers.paged_attention import Queries, paged_attention
from counterpoint.runners.transformers.paged_cache import PAGE_TOKENS
from counterpoint.sampling import batch as draws

PAGED = {"runner": "paged", "device": "cpu", "kv_memory": "32MB"}


@pytest.mark.parametrize("family", sorted(FUSED_FAMILIES))
def test_each_family(tmp_path, family):
    model = tiny.random_model(family)
    llm = LLM(tiny.save(tmp_path, model), tiny.byte_tokenizer(), max_step_tokens=30, **PAGED)
    assert llm.runner.name == "paged"
    check_model(model, llm)


def test_each_method_in_one_batch(kit, monkeypatch):
    monkeypatch.setattr(draws, "CPU_GROUP_ROWS", draws.ACCELERATOR_GROUP_ROWS)
    rules = {spec: rule for spec, rule in references(kit).items() if "shared" not in spec}
    requests = [Request(QUESTION, context=CONTEXT, method=kit.spec(spec)) for spec in rules]
    batch = LLM(kit.folder, **PAGED).generate(requests * 2, max_tokens=5, trace=True, ignore_eos=True)
    for done, twin, rule in zip(batch[: len(rules)], batch[len(rules) :], rules.values(), strict=True):
        ref.assert_follows(done, rule)
        assert twin.token_ids == done.token_ids


def test_a_few_graphs_serve_a_batch_that_shrinks(kit, untuned):
    llm = LLM(kit.folder, speculation=False, **PAGED)
    requests = [Request(prompt=f"{count} Hi", max_tokens=3 * count, ignore_eos=True) for count in range(1, 8)]
    assert llm.generate(requests) == untuned.generate(requests)
    assert set(runner_of(llm)._graphs) == {(8, 1), (4, 1), (2, 1), (1, 1)}


class Reads(TorchFunctionMode):
    """Counts the calls that would make an accelerator's host wait."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += function.__name__ in (
            "item",
            "tolist",
            "__bool__",
            "__int__",
            "__float__",
            "nonzero",
            "cpu",
        )
        return function(*arguments, **keywords or {})


def test_a_step_reads_from_the_device_once(kit):
    llm = LLM(kit.folder, **PAGED)
    methods = ["plain", "adacad", "cad:plausibility=0.1", kit.spec("lgcd:adapter={adapter}")]
    variations = [
        {"min_tokens": 50},
        {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.2, "min_tokens": 50},
    ]
    streams = [
        llm.stream(QUESTION, context=CONTEXT, method=spec, **more) for spec in methods for more in variations
    ]
    for stream in streams:
        next(stream)
    with Reads() as reads:
        for _ in range(5):
            engine_of(llm).step()
    assert reads.count == 5


def attention_inputs(device, dtype):
    """Three sequences, whose pages lie out of order: a prompt, a decoding step, and a draft across a page."""
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(9, 4, 16, generator=generator).to(device, dtype)
    pool = torch.randn(2, 6, PAGE_TOKENS, 2, 16, generator=generator).to(device, dtype)
    parts = ([0, 5, 6, 9], [5, 300, 257], [[3, 0], [4, 1], [5, 2]])
    bounds, key_counts, pages = (torch.tensor(part, dtype=torch.int32, device=device) for part in parts)
    return query, pool, Queries(bounds, key_counts, pages, longest=5)


@pytest.mark.parametrize("window", [None, 3])
def test_the_kernel_equals_attention_written_out(window):
    """On a machine with CUDA this is the real kernel, and elsewhere its stand-in."""
    on_cuda = torch.cuda.is_available()
    query, pool, queries = attention_inputs(*(("cuda", torch.float16) if on_cuda else ("cpu", torch.float32)))
    found = paged_attention(query, pool, queries, 0.4, window)
    places = [(0, 0), (0, 1), (0, 2), (0, 3), (0, 4), (1, 299), (2, 254), (2, 255), (2, 256)]
    for token, (sequence, position) in enumerate(places):
        visible = slice(max(position + 1 - window, 0) if window else 0, position + 1)
        keys, values = pool[:, queries.pages[sequence]].flatten(1, 2)[:, visible].float()
        for head in range(4):
            weights = (keys[:, head // 2] @ query[token, head].float() * 0.4).softmax(0)
            torch.testing.assert_close(
                found[token, head].float(), weights @ values[:, head // 2], atol=5e-3, rtol=0
            )


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch has paged attention from 2.13")
def test_the_real_kernel_takes_the_call(monkeypatch):
    """On the meta device, torch checks the call's arguments and works out its result's shape."""
    monkeypatch.setattr(f"{paged_attention.__module__}.flash_kernel", paged_on_cpu.real_kernel)
    query, pool, queries = attention_inputs("meta", torch.float16)
    assert paged_attention(query, pool, queries, 0.4, 3).shape == query.shape


def test_with_no_stand_in_a_cpu_is_refused(kit, monkeypatch):
    monkeypatch.setattr(selection, "paging_obstacle", paging_obstacle)
    with pytest.raises(InputError, match="its kernel needs CUDA"):
        LLM(kit.folder, **PAGED)


def test_what_the_paged_runner_cannot_do_is_refused(kit, tmp_path):
    with pytest.raises(InputError, match="paged runner cannot take this model: it takes only"):
        LLM(tiny.save(tmp_path, tiny.random_model("gemma2")), **PAGED)
    with pytest.raises(InputError, match="needs the packed runner"):
        LLM(kit.folder, **PAGED).generate("Hi", method=kit.spec("lgcd:adapter={adapter},cache=shared"))
