"""Weight layouts: the exact ones lose nothing, and int8 loses little."""

import platform

import pytest
import tiny
import torch
from internals import models_of, module_of
from test_families import PROMPT, TOKENIZER, check_model

from counterpoint import LLM, InputError, Request
from counterpoint.runners.transformers.int8 import Int8Linear
from counterpoint.runners.transformers.linear import HalfStoredLinear, PrepackedLinear, best_layout

pytestmark = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="these layouts are for x86"
)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("scale", [1e-9, 1, 1e7])
@pytest.mark.parametrize(
    ("stored", "layout"), [(torch.bfloat16, HalfStoredLinear), (torch.float32, PrepackedLinear)]
)
def test_an_exact_layout_returns_every_weight_bit_for_bit(stored, layout, scale):
    # Rows of very different sizes, some of which are far outside float16's range.
    weight = random(40, 64).sign() * (1 + random(40, 64).abs()) * torch.logspace(-7, 0, 40)[:, None] * scale
    weight = weight.to(stored).float()
    layer = best_layout(torch.nn.Linear(1, 1))(weight, None)
    assert torch.equal(layer(torch.eye(64)), weight.T)
    assert type(layer) is layout
    assert layer(torch.empty(0, 64)).shape == (0, 40)


def test_half_storage_keeps_activations_in_float32():
    weight, bias, inputs = random(48, 256).bfloat16().float(), random(48), random(3, 5, 256) * 1e6
    expected = inputs.double() @ weight.double().T + bias
    assert (HalfStoredLinear(weight, bias)(inputs) - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "opt"])
def test_a_16_bit_checkpoint_in_float32(tmp_path, family, stored):
    # Wide enough that weights span whole pages, which are given back to the system.
    wide = {"gpt2": {"n_inner": 256}, "opt": {"ffn_dim": 256}}.get(family, {"intermediate_size": 256})
    folder = tiny.save(tmp_path, tiny.random_model(family, **wide).to(stored))
    llm = LLM(folder, TOKENIZER, device="cpu")
    assert type(module_of(llm).get_output_embeddings()) is HalfStoredLinear
    check_model(type(module_of(llm)).from_pretrained(folder, dtype=torch.float32), llm)


def test_weights_that_are_not_compact_stay_in_float32_in_every_model(tmp_path):
    folder = tiny.save(tmp_path / "main", tiny.random_model("llama").to(torch.bfloat16))
    amateur = tiny.save(tmp_path / "amateur", tiny.random_model("gpt2").to(torch.bfloat16))
    compact, full = (LLM(folder, TOKENIZER, device="cpu", compact_weights=on) for on in (True, False))
    request = Request(prompt=PROMPT, method=f"cd:amateur={amateur}", max_tokens=8)
    assert full.generate(request).token_ids == compact.generate(request).token_ids
    heads = [type(model.module.get_output_embeddings()) for model in models_of(full)]
    assert heads == [PrepackedLinear] * 2


def test_int8_rounds_the_weights_but_hardly_the_activations():
    weight, inputs = random(48, 256), random(4, 256)
    inputs[0, 7] = 300
    inputs[3] = 0
    scales = weight.abs().amax(1, keepdim=True) / 127
    expected = inputs @ ((weight / scales).round() * scales).T
    layer = Int8Linear(weight, None)
    assert ((layer(inputs) - expected).norm(dim=1) <= 1e-3 * expected.norm(dim=1)).all()
    assert torch.equal(layer(inputs[1:2]), layer(inputs)[1:2])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_int8_is_close_but_not_exact(tmp_path, family):
    model = tiny.random_model(family)
    base = tiny.save(tmp_path / "base", tiny.perturbed(model))
    folder = tiny.save(tmp_path / "model", model)
    exact, rounded = (LLM(folder, TOKENIZER, device="cpu", quantization=kind) for kind in (None, "int8"))
    assert "int8" in rounded.runner.reason
    for method in ("adacad", f"lgcd:base={base}"):
        request = Request(prompt=PROMPT, contrast_prompt="A", method=method)
        scores = [llm.score(request, [" the sea, and so on"])[0] for llm in (exact, rounded)]
        assert 1e-5 < abs(scores[1] / scores[0] - 1) < 0.02


def test_int8_is_refused_where_it_cannot_run(kit):
    for model, settings, message in [
        (kit.model, {"tokenizer": kit.tokenizer}, "loaded by name"),
        (kit.folder, {"runner": "stock"}, "packed runner"),
        (kit.folder, {"dtype": "bfloat16"}, "float32 on a CPU"),
    ]:
        with pytest.raises(InputError, match=message):
            LLM(model, quantization="int8", **settings)
    with pytest.raises(InputError, match="quantization cannot be 'int4'"):
        LLM(kit.folder, quantization="int4")
