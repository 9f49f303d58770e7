from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
from converting import convert
from families import LLAMA, MIXED

from counterpoint import LLM

SLIDING = LLAMA | MIXED
# The tiny models that are converted: each one's family, and the changes that llama.cpp needs of it.
FAMILIES = {
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 50.0}),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 8, "layer_types": ["sliding_attention"] * 2}),
    "gpt2": ("gpt2", {"n_ctx": 2048}),
    "granite": ("granite", {}),
    "llama": ("llama", {}),
    "mistral3": ("ministral3", {"rope_parameters": None}),
    "olmo2": ("olmo2", {}),
    "phi3": ("phi3", {"sliding_window": None}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "layer_types": None}),
    "qwen3": ("qwen3", {"use_sliding_window": False, "layer_types": None}),
    "qwen3moe": ("qwen3_moe", {"use_sliding_window": False, "norm_topk_prob": True}),
    "smollm3": ("smollm3", {"use_sliding_window": False, "layer_types": None, "no_rope_layers": [1, 1]}),
    "sliding": ("olmo3", SLIDING),
    "hybrid": ("lfm2", {}),
    "recurrent": ("mamba", {}),
}


@dataclass
class Converted:
    """A tiny transformers model, its folder, and the same as a float32 GGUF file."""

    model: object
    folder: str
    file: str


@dataclass
class Files:
    """The shared kit's models as GGUF files, and one tiny model of each family."""

    root: Path
    families: dict

    def __getitem__(self, name):
        return str(self.root / f"{name}.gguf")


@pytest.fixture(scope="session")
def files(kit, chat_folder, tmp_path_factory):
    root, families = tmp_path_factory.mktemp("gguf"), {}
    for name, (family, changes) in FAMILIES.items():
        model = tiny.random_model(family, **changes)
        families[name] = Converted(model, tiny.save(root / name, model), str(root / f"{name}.gguf"))
    folders = {"model": kit.folder, "base": kit.base_folder, "chat": chat_folder}
    convert(
        *(
            (converted.folder, converted.file, "f32", "--model-name", "tiny")
            for converted in families.values()
        ),
        *((folder, root / f"{name}.gguf", "f32") for name, folder in folders.items()),
        (kit.folder, root / "split.gguf", "f32", "--split-max-tensors", 16),
        *((kit.folder, root / f"{kind}.gguf", kind) for kind in ("f16", "bf16", "q8_0")),
    )
    return Files(root, families)


@pytest.fixture(scope="session")
def gguf_llm(files):
    return LLM(files["model"])
