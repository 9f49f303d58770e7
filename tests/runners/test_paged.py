"""The paged runner's logic. On a CPU, stand-ins take the place of the fused kernel and of recording."""

import math
from types import SimpleNamespace

import paged_on_cpu
import pytest
import reference as ref
import tiny
import torch
from cases import CONTEXT, QUESTION, references
from internals import engine_of, runner_of
from test_families import check_model
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from counterpoint import LLM, CounterpointWarning, InputError, Request
from counterpoint.runners.budget import KVBudget
from counterpoint.runners.transformers import attention_flash, selection
from counterpoint.runners.transformers.attention import AttentionLayer, Span
from counterpoint.runners.transformers.attention_flash import FlashAttention
from counterpoint.runners.transformers.fused import FUSED_FAMILIES
from counterpoint.runners.transformers.kv_cache import PagedCache
from counterpoint.runners.transformers.page_pool import PagePool
from counterpoint.sampling import batch as draws

PAGED = {"runner": "paged", "device": "cpu", "kv_memory": "32MB"}


@pytest.mark.parametrize("family", [*sorted(FUSED_FAMILIES), "gemma3_text", "gpt_oss", "lfm2"])
def test_each_family(tmp_path, family):
    model = tiny.random_model(family)
    llm = LLM(tiny.save(tmp_path, model), tiny.byte_tokenizer(), max_step_tokens=30, **PAGED)
    assert llm.runner.name == "paged"
    check_model(model, llm)


def test_each_method_in_one_batch(kit, monkeypatch):
    monkeypatch.setattr(draws, "CPU_GROUP_ROWS", 1000)
    rules = references(kit)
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


def test_a_pass_reads_nothing_from_the_device(kit):
    llm, reads = LLM(kit.folder, **PAGED), Reads()
    runner, run = runner_of(llm), runner_of(llm).run

    def counted_run(feeds):
        with reads:
            return run(feeds)

    runner.run = counted_run
    methods = ["plain", "adacad", kit.spec("lgcd:adapter={adapter}")]
    llm.generate([Request(QUESTION, context=CONTEXT, method=spec) for spec in methods], max_tokens=5)
    assert (reads.count, runner.passes > 0) == (0, True)


class Operations(TorchDispatchMode):
    """Counts what a GPU would launch."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.count += not operation.is_view
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
def test_the_operations_in_a_pass_do_not_grow_with_the_requests(tmp_path, monkeypatch, family):
    """`test_accelerator.py` counts whole steps, but on the packed runner."""
    llm = LLM(tiny.save(tmp_path, tiny.random_model(family)), speculation=False, **PAGED)
    engine, runner, run = engine_of(llm), runner_of(llm), runner_of(llm).run
    # The real kernel is one operation, where its stand-in loops.
    monkeypatch.setattr(paged_on_cpu, "portable_kernel", lambda query, *_, **__: query.clone())
    counts = []

    def counted_run(feeds):
        with Operations() as operations:
            outputs = run(feeds)
        counts.append(operations.count)
        return outputs

    def count(prompts):
        streams = [llm.stream(prompt=text, contrast_prompt="A", ignore_eos=True) for text in prompts]
        for stream in streams:
            next(stream)
        engine.step()
        with monkeypatch.context() as patch:
            patch.setattr(runner, "run", counted_run)
            engine.step()
        assert llm.stats.running == len(streams)
        for stream in streams:
            stream.close()
        return counts.pop()

    one = count(["The mill"])
    many = count(f"{number} mills" for number in range(64))
    sharing = count(f"{'mill ' * 55}{number}?" for number in range(16))
    assert 0 < max(many, sharing) <= 1.5 * one


def attention_inputs(device, dtype):
    """Three texts, whose pages lie out of order: a prompt, a decoding step, and a draft across a page."""
    generator = torch.Generator().manual_seed(0)
    pool = PagePool({0: torch.zeros(2, 2, 16, device=device, dtype=dtype)}, None, FlashAttention.layout)
    caches = [PagedCache(SimpleNamespace(budget=KVBudget(), rope_switch=math.inf), [pool]) for _ in range(3)]
    for index, total in [(2, 10), (1, 10), (0, 5), (1, 300), (2, 257)]:
        caches[index].reserve(total)
    pool.layers[0].copy_(torch.randn(pool.layers[0].shape, generator=generator))
    places = zip(caches, (0, 5, 6), (5, 1, 3), (0, 299, 254), strict=True)
    spans = [Span(*place, borrowed=False, kept=1) for place in places]
    query, entries = (torch.randn(*heads, 9, 16, generator=generator) for heads in ((1, 4), (2, 2)))
    return FlashAttention(spans, {0: pool}), pool, query.to(device, dtype), entries.to(device, dtype)


@pytest.mark.parametrize("window", [None, 3])
@torch.inference_mode()
def test_the_kernel_equals_attention_written_out(window):
    """On a machine with CUDA this is the real kernel, and elsewhere its stand-in."""
    place = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    attention, pool, query, entries = attention_inputs(*place)
    found = attention(AttentionLayer(0, 0.4, window), query, entries)[0]
    for span in attention.spans:
        for token, position in enumerate(range(span.position, span.end), span.offset):
            slots = span.cache.tables[pool].slots(
                max(position + 1 - window, 0) if window else 0, position + 1
            )
            keys, values = pool.layers[0][:, :, slots].float()
            assert torch.equal(keys[:, -1], entries[0, :, token].float())
            for head in range(4):
                weights = (keys[head // 2] @ query[0, head, token].float() * 0.4).softmax(0)
                expected = weights @ values[head // 2]
                torch.testing.assert_close(found[token, head].float(), expected, atol=5e-3, rtol=0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch has paged attention from 2.13")
@torch.inference_mode()
def test_the_real_kernel_takes_the_call(monkeypatch):
    """On the meta device, torch checks the call's arguments and works out its result's shape."""
    monkeypatch.setattr(attention_flash, "flash_kernel", paged_on_cpu.real_kernel)
    attention, _, query, entries = attention_inputs("meta", torch.float16)
    assert attention(AttentionLayer(0, 0.4, 3), query, entries).shape == (1, 9, 4, 16)


def test_cuda_gets_it_by_default_and_packed_does_without(kit, monkeypatch):
    monkeypatch.setattr(selection, "FLASH_DEVICES", ("cpu",))
    assert LLM(kit.folder, device="cpu").runner.name == "paged"
    assert LLM(kit.folder, device="cpu", runner="packed").runner.name == "packed"


def refuses(*arguments, **keywords):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


def misreads_later_pages(*arguments, block_table, **keywords):
    first_pages = block_table[:, :1].repeat(1, block_table.shape[1])
    return paged_on_cpu.portable_kernel(*arguments, block_table=first_pages, **keywords)


@pytest.mark.parametrize(("kernel", "cause"), [(refuses, "Ampere"), (misreads_later_pages, "off by")])
def test_a_kernel_that_fails_at_load_is_replaced_with_a_warning(kit, llm, monkeypatch, kernel, cause):
    monkeypatch.setattr(selection, "FLASH_DEVICES", ("cpu",))
    monkeypatch.setattr(attention_flash, "flash_kernel", lambda: kernel)
    with pytest.warns(CounterpointWarning, match=cause):
        slower = LLM(kit.folder, device="cpu")
    assert slower.runner.name == "packed"
    assert slower.generate(QUESTION, max_tokens=4) == llm.generate(QUESTION, max_tokens=4)
    with pytest.raises(InputError, match=cause):
        LLM(kit.folder, **PAGED)


def test_with_no_stand_in_a_cpu_is_refused(kit, monkeypatch):
    monkeypatch.setattr(selection, "flash_obstacle", attention_flash.flash_obstacle)
    with pytest.raises(InputError, match="its kernel needs CUDA"):
        LLM(kit.folder, **PAGED)


def test_a_family_that_cannot_be_packed_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"paged runner cannot take this model: .* not tested with Bloom"):
        LLM(tiny.save(tmp_path, tiny.random_model("bloom")), **PAGED)
