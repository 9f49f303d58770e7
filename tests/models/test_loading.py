"""Models that cannot be used, alone or together."""

import json
import shutil
from pathlib import Path

import pytest
import reference as ref
import tiny
from safetensors.torch import load_file, save_file

from counterpoint import LLM, InputError, Request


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
        ({"max_batch": 0}, "positive whole number"),
        ({"runner": "fast"}, "Unknown runner"),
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
