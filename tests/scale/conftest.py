import os
from types import SimpleNamespace

import pytest
import scaling
import tiny

from counterpoint import LLM, extract
from counterpoint.sampling import noise

os.environ |= scaling.ENVIRONMENT
if scaling.GPUS:
    noise.NUMPY_DEVICES = ()  # the engine that vLLM is compared with is on the CPU


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A model with heads as wide as vLLM's kernels need, and its adapter."""
    root, tokenizer = tmp_path_factory.mktemp("small"), tiny.byte_tokenizer(tiny.CHAT_TEMPLATE)
    model = tiny.random_model(
        tie_word_embeddings=False, head_dim=32, num_hidden_layers=2, intermediate_size=64
    )
    folder, base = (
        tiny.save(root / "model", model, tokenizer),
        tiny.save(root / "base", tiny.perturbed(model)),
    )
    extract(base, folder, root / "adapter", rank=8, progress=False)
    return SimpleNamespace(folder=folder, base=base, adapter=str(root / "adapter"))


@pytest.fixture(scope="session")
def builtin(small):
    return LLM(small.folder, device="cpu", max_model_len=scaling.WINDOW)


@pytest.fixture(scope="session")
def roomy(small):
    return scaling.start(small.folder, enable_lora=not scaling.GPUS, max_num_seqs=32)
