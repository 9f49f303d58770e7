"""Models that cannot be used, alone or together."""

import base64
import json
import shutil
from pathlib import Path

import pytest
import reference as ref
import tiny
import torch
from branches import branch_texts
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from counterpoint import LLM, InputError, Request, extract
from counterpoint.models.window import context_window


@pytest.mark.parametrize(("expert_rows", "amateur_rows"), [(128, 120), (120, 128)])
def test_padded_heads_of_different_sizes_never_give_a_padding_id(tmp_path, expert_rows, amateur_rows):
    tokenizer = tiny.word_tokenizer(117)
    expert, amateur = (tiny.random_model(seed=rows, vocab_size=rows) for rows in (expert_rows, amateur_rows))
    expert.lm_head.weight.data[117:] *= 5
    llm = LLM(expert, tokenizer)
    cd = f"cd:amateur={tiny.save(tmp_path, amateur, tokenizer)}"
    requests = [Request(method=method, temperature=t) for method in ("plain", "cad", cd) for t in (0, 2)]
    for done in llm.generate(requests, prompt="w5 w6", contrast_prompt="w6", max_tokens=60, ignore_eos=True):
        assert len(done.token_ids) == 60
        assert max(done.token_ids) < 117
    assert ref.run(expert, [0, 5, 6, *done.token_ids]).logits.argmax(-1).max() >= 117
    assert -30 < llm.score(Request(prompt="w5"), [" w6"], method=cd)[0] < 0


def test_an_amateur_that_lacks_an_added_token_is_refused(kit):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    llm = LLM(tiny.random_model(vocab_size=len(tokenizer)), tokenizer)
    with pytest.raises(InputError, match=r"tokenizers do not match.*'<extra>' at 268.*lacks it"):
        llm.generate(prompt="a <extra>", method=kit.spec("cd:amateur={amateur}"))


def test_equal_sizes_with_other_tokens_are_refused_before_the_weights_are_read(tmp_path):
    model = tiny.random_model(vocab_size=117)
    amateur = tiny.save(tmp_path, model, tiny.word_tokenizer(117, prefix="v"))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"tokenizers do not match.*'w4' at 4"):
        LLM(model, tiny.word_tokenizer(117)).generate(prompt="w5", method=f"cd:amateur={amateur}")


def test_a_token_with_no_embedding_is_refused(kit):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    with pytest.raises(InputError, match=r"'<extra>'.*has no weights"):
        LLM(kit.model, tokenizer).generate(prompt="<extra>")


def drop_a_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.0.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_config(**changes):
    def edit(folder):
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | changes)
        )

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot load"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Cannot load"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"short"), "Cannot load"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "tokenizer.json").write_text('{"added_tokens": []}'), "Cannot load"),
        (lambda folder: (folder / "chat_template.json").write_text("{"), "chat_template.json is not a JSON"),
        (drop_a_weight, "not a whole LlamaForCausalLM.*up_proj"),
        (edit_config(intermediate_size=40), "wrong shape"),
        (edit_config(hidden_size="wide"), "hidden_size"),
        (edit_config(model_type="own", auto_map={"AutoConfig": "own.Config"}), "--trust-remote-code"),
    ],
)
def test_a_damaged_folder_is_named(kit, tmp_path, damage, message):
    folder = Path(shutil.copytree(kit.folder, tmp_path / "model"))
    damage(folder)
    with pytest.raises(InputError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "int3"}, "Unknown dtype 'int3'"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"device_map": "spread"}, "or a device map: auto"),
        ({"kv_memory": "plenty"}, "such as 512MB"),
        ({"kv_memory": 0}, "positive size"),
        ({"max_model_len": 5000}, "window of 2048"),
        ({"max_batch": 0}, "max_batch cannot be 0"),
        ({"runner": "fast"}, "runner cannot be"),
    ],
)
def test_bad_settings_are_named(kit, settings, message):
    with pytest.raises(InputError, match=message):
        LLM(kit.folder, **settings)


def test_what_is_not_a_model_is_named(kit):
    for arguments, message in [
        (["./nowhere"], "no model folder './nowhere'"),
        ([f"{kit.folder}/config.json"], "is a file"),
        ([kit.model], "needs its tokenizer"),
        ([None], "must be a hub id"),
    ]:
        with pytest.raises(InputError, match=message):
            LLM(*arguments)
    with pytest.raises(InputError, match="used as it is"):
        LLM(kit.model, kit.tokenizer, dtype="bfloat16")


def test_the_budget_takes_sizes_as_people_write_them(kit):
    sizes = [
        LLM(kit.model, kit.tokenizer, kv_memory=size).stats.kv_limit for size in ("2GB", "1.5 MiB", 4096)
    ]
    assert sizes == [2 * 10**9, 3 * 2**19, 4096]


@pytest.mark.parametrize("share", [0, 0.0001, 0.1, 0.5, 0.999])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_checkpoint_that_was_cut_short_is_named(kit, tmp_path, share, zipped):
    folder = shutil.copytree(kit.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    file = folder / "pytorch_model.bin"
    torch.save(kit.model.state_dict(), file, _use_new_zipfile_serialization=zipped)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    for use in (LLM, lambda folder: extract(kit.base_folder, folder, tmp_path / "out")):
        with pytest.raises(InputError, match=r"(?s)Cannot load the model.*cut short"):
            use(folder)


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_chat_template_that_is_kept_with_the_processor(kit, chat_llm, tmp_path, file):
    folder = shutil.copytree(kit.folder, tmp_path / "model")
    (folder / file).write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}), encoding="utf-8-sig")
    request = Request("Who?", context="Ann.", max_tokens=6)
    assert LLM(folder).generate(request).token_ids == chat_llm.generate(request).token_ids
    tiny.byte_tokenizer("{{ messages[0].content }}").save_pretrained(folder)
    assert LLM(folder).tokenizer.chat_template == "{{ messages[0].content }}"


def test_a_prompt_past_the_stated_window_runs_once_yarn_is_enabled(tmp_path):
    tiny.save(tmp_path, tiny.random_model("qwen2", max_position_embeddings=32))
    request = Request(prompt="A long river runs north past the old mill, and on to the sea.", max_tokens=4)
    with pytest.raises(InputError, match="32"):
        LLM(tmp_path).generate(request)
    edit_config(rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32})(
        tmp_path
    )
    stretched = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert stretched.config.rope_parameters["rope_type"] == "yarn"
    expected = ref.plain(ref.view(stretched, tiny.byte_tokenizer().encode(request.prompt)))
    ref.assert_follows(LLM(tmp_path).generate(request, logprobs=5), expected)


def scaling(kind, factor, trained=None, **more):
    original = {"original_max_position_embeddings": trained} if trained else {}
    return {"rope_type": kind, "factor": factor, **original, **more}


@pytest.mark.parametrize(
    ("family", "stated", "rope", "window"),
    [
        ("qwen2", 32768, None, 32768),
        ("qwen2", 32768, {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ("qwen3", 40960, scaling("yarn", 4.0, 32768), 131072),
        ("qwen3", 131072, scaling("yarn", 4.0, 32768), 131072),
        ("llama", 4096, scaling("yarn", 2.0), 8192),
        ("llama", 4096, scaling("linear", 4.0), 16384),
        ("llama", 4096, scaling("longrope", 8.0, 4096, short_factor=[1] * 64, long_factor=[2] * 64), 32768),
        ("llama", 131072, scaling("llama3", 32.0, 8192, low_freq_factor=1.0, high_freq_factor=4.0), 131072),
        ("llama", 4096, scaling("dynamic", 4.0), 4096),
        ("gemma3_text", 131072, scaling("linear", 8.0), 131072),
        ("olmo3", 8192, scaling("yarn", 8.0, 8192), 65536),
    ],
)
def test_the_window_under_each_kind_of_rope_scaling(family, stated, rope, window):
    config = AutoConfig.for_model(family, max_position_embeddings=stated, rope_scaling=rope)
    assert context_window(config) == window


def test_a_mistral_model_with_a_tekken_file_gets_its_chat_template(tmp_path):
    """transformers prefers mistral-common for such a folder. `make test-oldest` installs that."""
    folder = tiny.save(tmp_path, tiny.random_model("mistral"), tiny.byte_tokenizer(tiny.CHAT_TEMPLATE))
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 356, "default_num_special_tokens": 100}
    vocabulary = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    tekken = {"config": sizes | {"pattern": r"\S+|\s+", "version": "v3"}, "vocab": vocabulary}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    assert branch_texts(LLM(folder), "Why?", method="plain") == [
        "<s><|turn|>user\nWhy?<|end|><|turn|>assistant\n"
    ]


def test_mistral_commons_own_tokenizer_is_refused(kit):
    with pytest.raises(InputError, match="mistral_format=False"):
        LLM(kit.model, type("MistralCommonBackend", (), {})())
