"""The paged runner's logic. On a CPU, stand-ins take the place of the fused kernel and of recording."""

import inspect

import pytest
import reference as ref
import tiny
import torch
from cases import CONTEXT, QUESTION, references
from internals import engine_of, runner_of
from test_families import check_model
from torch.overrides import TorchFunctionMode

from counterpoint import LLM, InputError, Request
from counterpoint.runners.transformers import paged_attention
from counterpoint.runners.transformers.fused import FUSED_FAMILIES
from counterpoint.sampling import batch as draws

PAGED = {"runner": "paged", "device": "cpu", "kv_memory": "32MB"}


@pytest.mark.parametrize("family", sorted(FUSED_FAMILIES))
def test_each_family_across_the_edge_of_a_page(tmp_path, family):
    model = tiny.random_model(family)
    llm = LLM(tiny.save(tmp_path, model), tiny.byte_tokenizer(), max_step_tokens=200, **PAGED)
    assert llm.runner.name == "paged"
    check_model(model, llm, prompts=("0123456789" * 51, "abcdefghij" * 25))


def test_each_method_in_one_batch(kit, monkeypatch):
    monkeypatch.setattr(draws, "CPU_GROUP_ROWS", draws.ACCELERATOR_GROUP_ROWS)
    rules = {spec: rule for spec, rule in references(kit).items() if "shared" not in spec}
    requests = [Request(QUESTION, context=CONTEXT, method=kit.spec(spec)) for spec in rules]
    batch = LLM(kit.folder, **PAGED).generate(requests * 2, max_tokens=8, trace=True, ignore_eos=True)
    for done, rule in zip(batch, [*rules.values()] * 2, strict=True):
        ref.assert_follows(done, rule)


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
        llm.stream(QUESTION, context=CONTEXT, method=own, **more) for own in methods for more in variations
    ]
    for stream in streams:
        next(stream)
    with Reads() as reads:
        for _ in range(5):
            engine_of(llm).step()
    assert reads.count == 5


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch has paged attention from 2.13")
def test_the_stand_in_takes_the_real_kernels_arguments():
    real, stand_in = (
        inspect.signature(f).parameters
        for f in (paged_attention.flash_kernel(), paged_attention.portable_kernel)
    )
    assert list(stand_in)[:7] == list(real)[:7]
    assert stand_in.keys() <= real.keys()


def test_what_the_paged_runner_cannot_do_is_refused(kit, tmp_path):
    with pytest.raises(InputError, match="paged runner cannot take this model: it takes only"):
        LLM(tiny.save(tmp_path, tiny.random_model("gemma2")), **PAGED)
    with pytest.raises(InputError, match="needs the packed runner"):
        LLM(kit.folder, **PAGED).generate("Hi", method=kit.spec("lgcd:adapter={adapter},cache=shared"))
