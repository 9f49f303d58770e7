"""Loading GGUF files, whole and damaged. No file may take this process down."""

import random
import shutil
import struct
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
import tiny
from converting import LLAMA_CPP
from internals import models_of
from serving import running, say

from counterpoint import LLM, InputError
from counterpoint.runners.llamacpp import model as gguf_model

ASK = {"prompt": "The river", "max_tokens": 8, "ignore_eos": True}


def rewritten(source, target, changes):
    """A copy of a GGUF file with other values in its header. `None` drops a key."""
    reader = gguf.GGUFReader(source)
    architecture = changes.get("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, architecture)
    for key, field in reader.fields.items():
        value = changes.get(key, field.contents())
        if value is not None and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, value, *field.types)
    for key in changes.keys() - reader.fields.keys():
        writer.add_key_value(key, changes[key], gguf.GGUFValueType.get_type(changes[key]))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, np.array(tensor.data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def test_all_that_is_known_of_the_model_comes_from_the_file(files, tmp_path, monkeypatch):
    shutil.copy(files["chat"], tmp_path / "My model é.GGUF")
    monkeypatch.chdir(tmp_path)
    llm = LLM("My model é.GGUF")
    assert str(llm.runner) == "llamacpp (a GGUF file of llama, all F32, on the CPU)"
    assert llm.tokenizer.chat_template == tiny.CHAT_TEMPLATE
    assert (llm.info.window, llm.info.vocabulary_size, llm.info.eos) == (
        2048,
        tiny.VOCABULARY,
        (tiny.EOS, tiny.END),
    )
    assert LLM("My model é.GGUF", max_model_len=100).info.window == 100


def test_a_token_that_the_file_suppresses_is_never_written(files, gguf_llm, tmp_path):
    first = gguf_llm.generate(**ASK).token_ids[0]
    llm = LLM(rewritten(files["model"], tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": [first]}))
    assert first not in llm.generate(**ASK).token_ids + llm.generate(contrast_prompt="The", **ASK).token_ids


def test_a_chat_starts_with_one_bos_whether_or_not_the_template_writes_it(files, tmp_path):
    without = {"tokenizer.chat_template": tiny.CHAT_TEMPLATE.removeprefix("{{ bos_token }}")}
    for file in (files["chat"], rewritten(files["chat"], tmp_path / "m.gguf", without)):
        tokens = LLM(file).tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])["input_ids"]
        assert tokens[:2] == [tiny.BOS, tiny.TURN]


def test_a_tool_is_called_in_the_format_of_the_file_s_own_template(files, tmp_path):
    template = (LLAMA_CPP / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text()
    file = rewritten(files["qwen3moe"], tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}\n</tool_call>'
    with running(tmp_path / "log", file) as server:
        (choice,) = server.chat(tools=tools, method=say(tiny.byte_tokenizer(), call), max_tokens=99)[
            "choices"
        ]
    assert choice["message"]["tool_calls"][0]["function"] == {
        "name": "weather",
        "arguments": '{"city": "Bern"}',
    }


def test_any_part_of_a_split_file_a_link_and_a_file_with_no_suffix_load(files, gguf_llm, tmp_path):
    parts = sorted(files.root.glob("split-*"))
    assert len(parts) == 3
    for number, part in enumerate(parts):  # as the hub's cache keeps them
        (tmp_path / part.name).symlink_to(shutil.copy(part, tmp_path / f"blob{number}"))
    bare = shutil.copy(files["model"], tmp_path / "sha256-0123")
    for name in (parts[0], parts[2], tmp_path / parts[0].name, bare):
        assert LLM(name).generate(**ASK).token_ids == gguf_llm.generate(**ASK).token_ids


def test_a_hub_name_loads_a_model_and_an_amateur(files, gguf_llm, mock_hub):
    mock_hub["owner/tiny-GGUF"] = {"tiny-Q4_K_M.gguf": files["model"], "tiny-Q8_0.gguf": files["base"]}
    llm = LLM("owner/tiny-GGUF:Q4_K_M")
    assert llm.info.name == "owner/tiny-GGUF:Q4_K_M"
    expected = gguf_llm.generate(method=f"cd:amateur={files['base']}", **ASK).token_ids
    assert llm.generate(method="cd:amateur=owner/tiny-GGUF:Q8_0", **ASK).token_ids == expected


@pytest.mark.parametrize("share", [0.0001, 0.01, 0.5, 0.999])
def test_a_file_that_was_cut_short_is_refused(files, tmp_path, share):
    whole = Path(files["model"]).read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(InputError, match=r"(?s)llama.cpp cannot run .*cut.gguf.*download it again"):
        LLM(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "clip"}, "CLIP"),
        ({"general.architecture": "llama99"}, "unknown model architecture: 'llama99'"),
        ({"llama.embedding_length": 64}, "wrong shape"),
        ({"tokenizer.ggml.tokens": None}, "cannot find tokenizer vocab"),
        ({"llama.block_count": 100_000}, "it crashed on this file"),
    ],
)
def test_a_foreign_file_is_refused_with_the_cause(files, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        LLM(rewritten(files["model"], tmp_path / "foreign.gguf", changes))


def test_a_damaged_header_is_refused_or_runs(files, tmp_path):
    whole, rng, refused = Path(files["model"]).read_bytes(), random.Random(0), 0
    header = gguf.GGUFReader(files["model"]).data_offset
    for number in range(20):
        damaged = bytearray(whole)
        struct.pack_into(
            "<B", damaged, rng.randrange(4, rng.choice([900, header])), rng.choice([0, 1, 127, 255])
        )
        (file := tmp_path / f"{number}.gguf").write_bytes(damaged)
        try:
            assert len(LLM(file).generate(**ASK).token_ids) == 8
        except InputError:
            refused += 1
    assert 0 < refused < 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "bfloat16"}, "dtype cannot be bfloat16 for a GGUF model"),
        ({"quantization": "int8"}, "Its precision is the file's"),
        ({"device": "cuda"}, "gpu_layers says how many"),
        ({"device_map": "auto"}, "gpu_layers says how many"),
        ({"runner": "stock"}, "Only the llamacpp runner"),
        ({"gpu_layers": 3}, "finds no GPU"),
        ({"gpu_layers": 3, "device": "cpu"}, "Keep one"),
        ({"revision": "main"}, "has no revisions"),
        ({"max_model_len": 4096}, "has a window of 2048"),
        ({"tokenizer": tiny.byte_tokenizer()}, "has its own tokenizer"),
    ],
)
def test_arguments_that_it_cannot_follow_are_refused(files, monkeypatch, arguments, message):
    monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: False)
    with pytest.raises(InputError, match=message):
        LLM(files["model"], **arguments)


@pytest.mark.parametrize(
    ("arguments", "layers", "place"),
    [
        ({}, -1, "with all layers on the GPU"),
        ({"gpu_layers": 2}, 2, "with 2 layers on the GPU"),
        ({"gpu_layers": 0}, 0, "on the CPU"),
        ({"device": "cpu"}, 0, "on the CPU"),
    ],
)
def test_a_build_with_a_gpu_is_asked_for_those_layers(files, monkeypatch, arguments, layers, place):
    asked, load = [], llama_cpp.llama_model_load_from_splits
    monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: True)
    monkeypatch.setattr(
        llama_cpp,
        "llama_model_load_from_splits",
        lambda *given: asked.append(given[2].n_gpu_layers) or load(*given),
    )
    assert LLM(files["model"], **arguments).runner.reason.endswith(place)
    assert asked == [layers]


def test_closing_frees_llama_cpp_s_memory(files, monkeypatch):
    freed = []
    for name in ("llama_free", "llama_model_free"):
        free = getattr(llama_cpp, name)
        monkeypatch.setattr(
            llama_cpp, name, lambda pointer, name=name, free=free: freed.append(name) or free(pointer)
        )
    with LLM(files["model"]) as llm:
        llm.generate(**ASK)
        assert isinstance(models_of(llm)[0], gguf_model.GgufModel)
    assert freed == ["llama_free", "llama_model_free"]
