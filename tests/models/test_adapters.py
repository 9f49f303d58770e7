"""Where LGCD's second branch comes from, and whether it belongs to the model."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import reference as ref
import tiny
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from counterpoint import LLM, CounterpointWarning, InputError, Request, extract
from counterpoint.extraction import extract as extraction

PROMPT = "A long river runs north."
TOKENS = tiny.byte_tokenizer().encode(PROMPT)


def lgcd(llm, options=""):
    method = f"lgcd:{options}" if options else "lgcd"
    return llm.generate(prompt=PROMPT, method=method, max_tokens=6, logprobs=5, ignore_eos=True)


def rule(adapted, base):
    return ref.lgcd(ref.view(adapted, TOKENS), ref.view(base, TOKENS))


def test_an_adapter_for_another_model_of_the_same_shape_is_refused(kit):
    near = tiny.perturbed(kit.model, scale=0.003, only="self_attn")
    for other in (kit.base, near):
        llm = LLM(other, kit.tokenizer)
        assert lgcd(llm, f"adapter={kit.adapter_folder},verify=false").token_ids
        with pytest.raises(InputError, match=r"extracted for another model.*verify=false"):
            lgcd(llm, f"adapter={kit.adapter_folder}")


def test_an_adapter_of_another_shape_is_refused_even_unverified(kit, kits):
    for other in (kits["gpt2"].model, tiny.random_model(intermediate_size=40)):
        with pytest.raises(InputError, match="does not fit this model"):
            lgcd(LLM(other, kit.tokenizer), f"adapter={kit.adapter_folder},verify=false")


def edit_record(folder, **changes):
    file = folder / "counterpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no adapter folder"),
        (lambda folder: (folder / "counterpoint.json").unlink(), "did not write it"),
        (lambda folder: (folder / "counterpoint.json").write_text("[1"), "damaged"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "damaged"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("half"), "damaged"),
        (lambda folder: save_file({}, folder / "adapter_model.safetensors"), "lacks"),
        (lambda folder: edit_record(folder, format_version=2), "version 2.*Upgrade"),
        (lambda folder: edit_record(folder, digests=None), "digests"),
    ],
)
def test_a_damaged_adapter_is_named(kit, llm, tmp_path, damage, message):
    folder = Path(shutil.copytree(kit.adapter_folder, tmp_path / "adapter"))
    damage(folder)
    with pytest.raises(InputError, match=message):
        lgcd(llm, f"adapter={folder}")


def test_a_version_1_folder_opens(tmp_path):
    """Written out in full, so that a change to the format or to the digests fails here."""
    model, name = tiny.random_model(intermediate_size=200), "model.layers.0.mlp.up_proj"
    model.get_submodule(name).weight.data = (torch.arange(200 * 32).reshape(200, 32) ** 2 % 101 - 50) / 100
    down, up = torch.ones(1, 32) / 4, torch.ones(200, 1) / 8
    tensors = {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    record = {
        "format_version": 1,
        "adapted": {"name": "tuned", "fingerprint": "0"},
        "base": {"name": "base", "fingerprint": "1"},
        "rank": 1,
        "scope": "ffn",
        "matrices": {name: {"energy": 2.0, "kept": 1.0}},
        "digests": {name: "dc81b02311da"},
    }
    (tmp_path / "counterpoint.json").write_text(json.dumps(record))
    base = copy.deepcopy(model)
    base.get_submodule(name).weight.data += up @ down
    ref.assert_follows(lgcd(LLM(model, tiny.byte_tokenizer()), f"adapter={tmp_path}"), rule(model, base))


def test_two_adapters_in_one_batch_and_one_that_is_extracted_again(kit, llm, tmp_path):
    extract(kit.base_folder, kit.folder, tmp_path / "a", rank=1, progress=False)
    assert lgcd(llm, f"adapter={tmp_path / 'a'}").token_ids
    base = tiny.perturbed(kit.model, seed=9, rank=2, only="mlp")
    extract(tiny.save(tmp_path / "base", base), kit.folder, tmp_path / "a", overwrite=True, progress=False)
    requests = [
        Request(method=f"lgcd:adapter={folder}") for folder in (tmp_path / "a", kit.adapter_folder)
    ] * 2
    batch = llm.generate(requests, prompt=PROMPT, max_tokens=5, logprobs=5)
    for done, second in zip(batch, [base, kit.adapted_back] * 2, strict=True):
        ref.assert_follows(done, rule(kit.model, second))


def test_base_is_extracted_once_and_again_when_it_changes(kit, tmp_path, monkeypatch):
    def use(base, source):
        folder = tiny.save(tmp_path / "base", base)
        ref.assert_follows(lgcd(LLM(source, kit.tokenizer), f"base={folder},rank=2"), rule(kit.model, base))

    first, second = (tiny.perturbed(kit.model, seed, rank=2, only="mlp") for seed in (1, 2))
    use(first, kit.folder)
    with monkeypatch.context() as patch:
        patch.setattr(extraction, "low_rank", lambda *_: pytest.fail("it was extracted again"))
        use(first, kit.model)
    use(second, kit.model)
    assert len(list((tmp_path / "cache" / "adapters").iterdir())) == 2


def prune(weight):
    weight *= weight.abs() > 0.2  # a negative weight becomes -0.0, and so keeps its sign


@pytest.mark.parametrize("side", ["model", "base"])
@pytest.mark.parametrize("change", [prune, lambda weight: weight.mul_(1.5), lambda weight: weight[1].neg_()])
def test_a_change_that_the_digests_miss_is_extracted_again(tmp_path, side, change):
    models = {"model": tiny.random_model(intermediate_size=200, num_hidden_layers=1)}
    models["base"] = tiny.perturbed(models["model"], rank=2, only="mlp")
    for _ in range(2):
        folder, base = (tiny.save(tmp_path / name, model) for name, model in models.items())
        ref.assert_follows(lgcd(LLM(folder), f"base={base}"), rule(models["model"], models["base"]))
        change(models[side].model.layers[0].mlp.up_proj.weight.data)
    assert len(list((tmp_path / "cache" / "adapters").iterdir())) == 2


def test_a_loaded_model_that_is_pruned_between_calls_is_extracted_again(kit, tmp_path):
    model = copy.deepcopy(kit.model)
    base = tiny.perturbed(model, rank=2, only="mlp")
    llm, options = LLM(model, kit.tokenizer), f"base={tiny.save(tmp_path / 'base', base)}"
    for _ in range(2):
        ref.assert_follows(lgcd(llm, options), rule(model, base))
        with torch.no_grad():
            prune(model.model.layers[0].mlp.up_proj.weight)


def test_a_gate_that_never_opens_is_reported(kit, llm):
    request = Request(prompt=PROMPT, method=kit.spec("lgcd:adapter={adapter},threshold=0.001"), max_tokens=4)
    with pytest.warns(CounterpointWarning, match="never opened"):
        assert llm.generate(request).gate_rate == 0
    with pytest.warns(CounterpointWarning, match="never opened"):
        list(llm.stream(request))


def test_a_shared_cache_needs_the_packed_runner(kit):
    with pytest.raises(InputError, match="needs the packed runner"):
        lgcd(LLM(kit.model, kit.tokenizer, runner="stock"), f"adapter={kit.adapter_folder},cache=shared")


@pytest.mark.parametrize("prompt", ["Hi", PROMPT * 3])
def test_a_shared_cache_under_a_sliding_window(tmp_path, prompt):
    model = tiny.random_model("gemma2")
    base = tiny.perturbed(model, rank=2, only="mlp")
    llm = LLM(model, tiny.byte_tokenizer(), max_step_tokens=10)
    tokens, text = llm.tokenizer.encode(prompt), " and so on, and so forth, and so on"
    shared = ref.lgcd(ref.view(model, tokens), ref.borrowing_view(model, base, tokens))
    request = Request(prompt=prompt, method=f"lgcd:base={tiny.save(tmp_path, base)},cache=shared")
    ref.assert_follows(llm.generate(request, max_tokens=15, logprobs=5), shared)
    expected = ref.score(shared, llm.tokenizer.encode(text, add_special_tokens=False))
    assert llm.score(request, [text]) == pytest.approx([expected], abs=5e-3)


def test_a_checkpoint_quantised_by_bitsandbytes(tmp_path):
    model = tiny.random_model(hidden_size=64, intermediate_size=128, head_dim=16, num_hidden_layers=2)
    exact, base = tiny.save(tmp_path / "exact", model), tiny.save(tmp_path / "base", tiny.perturbed(model))
    adapter = extract(base, exact, tmp_path / "adapter", progress=False).folder
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = tiny.save(
        tmp_path / "nf4",
        AutoModelForCausalLM.from_pretrained(exact, quantization_config=nf4, device_map="cpu"),
    )
    llm = LLM(folder, device="cpu")
    assert llm.runner.name == "packed"

    quantised, second = (AutoModelForCausalLM.from_pretrained(folder, device_map="cpu") for _ in range(2))
    second = PeftModel.from_pretrained(second, adapter)
    bare = ref.view(quantised, llm.tokenizer.encode("A"))
    done = llm.generate(prompt=PROMPT, contrast_prompt="A", method="adacad", max_tokens=6, logprobs=5)
    ref.assert_follows(done, ref.adacad(ref.view(quantised, TOKENS), bare))
    ref.assert_follows(lgcd(llm, f"adapter={adapter},verify=false"), rule(quantised, second))
    with pytest.raises(InputError, match=r"quantised.*verify=false"):
        lgcd(llm, f"adapter={adapter}")
    with pytest.raises(InputError, match="quantised"):
        lgcd(llm, f"base={base}")
    with pytest.raises(InputError, match="quantised"):
        extract(base, folder, tmp_path / "refused")
