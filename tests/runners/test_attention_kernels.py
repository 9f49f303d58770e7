"""What the attention kernels of cuDNN and of Apple's MPS are spared. Both are checked on a CPU."""

import pytest
import reference as ref
import tiny
import torch
from internals import as_on_an_accelerator, runner_of

from counterpoint import LLM
from counterpoint.runners.base import Feed
from counterpoint.runners.transformers import attention, attention_gathered, base, packed, stock


@pytest.mark.parametrize("runner", [packed, stock], ids=["packed", "stock"])
def test_a_pass_on_cuda_does_without_cudnn(monkeypatch, runner):
    model, allowed = tiny.random_model(), []
    llm = LLM(model, tiny.byte_tokenizer(), runner=runner.__name__.rpartition(".")[2])
    monkeypatch.setattr(runner, "usual_kernels", lambda _: base.usual_kernels(torch.device("cuda")))
    model.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    llm.generate(prompt="A mill", max_tokens=2)
    assert set(allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def kernel_inputs(monkeypatch):
    """Feeds new texts of some lengths as on MPS, and returns the tensors that the kernel got."""
    monkeypatch.setattr(attention_gathered, "MPS_DEVICES", ("cpu",))
    model, kernel, inputs = tiny.random_model(num_hidden_layers=1), attention.scaled_dot_product_attention, []
    with as_on_an_accelerator():
        runner = runner_of(LLM(model, tiny.byte_tokenizer(), runner="packed"))

    def watched(*tensors, **settings):
        inputs.extend(tensors)
        return kernel(*tensors, **settings)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)

    @torch.inference_mode()
    def kernel_inputs(lengths):
        inputs.clear()
        texts = [[(row + place) % 200 for place in range(length)] for row, length in enumerate(lengths)]
        feeds = [Feed(runner.new_cache(), text, logits=1) for text in texts]
        assert all(feed.cache.reserve(len(feed.tokens)) for feed in feeds)
        for text, output in zip(texts, runner.run(feeds), strict=True):
            torch.testing.assert_close(output.logits, ref.run(model, text).logits[0, -1:], atol=1e-3, rtol=0)
        assert inputs
        return list(inputs)

    return kernel_inputs


def test_mps_gets_contiguous_tensors(kernel_inputs):
    assert all(tensor.is_contiguous() for tensor in kernel_inputs([1, 1, 30, 20]))


@pytest.mark.parametrize(
    ("one", "other"),
    [([2] * 9 + [20], [2] * 10 + [20]), ([33, 20], [40, 20]), ([270], [320])],
    ids=["spans", "queries", "keys"],
)
def test_on_mps_passes_of_about_one_size_have_one_shape(kernel_inputs, one, other):
    shapes = [[tensor.shape for tensor in kernel_inputs(lengths)] for lengths in (one, other)]
    assert shapes[0] == shapes[1]
