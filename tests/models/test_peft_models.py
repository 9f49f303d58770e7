"""A PEFT adapter as the model: what it is loaded onto, and whether switching it off gives the base."""

import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import reference as ref
import tiny
import torch
from huggingface_hub import constants
from peft import IA3Config, LNTuningConfig, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from counterpoint import LLM, InputError, Request, extract

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = "A long river runs north."
TOKENS = tiny.byte_tokenizer().encode(PROMPT)


def lora(**settings):
    return LoraConfig(**{"r": 4, "lora_alpha": 16, "target_modules": ["q_proj", "up_proj"]} | settings)


def trained(model, config):
    """`model` is a folder or a module. Noise in all that can train stands in for training."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str) else model
    wrapped = get_peft_model(base, config).eval()
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return wrapped


def generate(llm, method, prompt=PROMPT):
    return llm.generate(prompt=prompt, method=method, max_tokens=6, logprobs=5, ignore_eos=True)


def lgcd_rule(adapted, base):
    return ref.lgcd(ref.view(adapted, TOKENS), ref.view(base, TOKENS))


def plain_rule(model, tokens=TOKENS):
    return ref.plain(ref.view(model, tokens))


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("runner", ["packed", "stock"])
@pytest.mark.parametrize("form", ["folder", "object"])
def test_the_adapter_is_switched_off_for_the_base(kit, tmp_path, form, runner):
    served = trained(kit.folder, lora(modules_to_save=["lm_head"]))
    served.save_pretrained(tmp_path)
    trainable = [parameter.requires_grad for parameter in served.parameters()]
    llm = LLM(tmp_path, runner=runner) if form == "folder" else LLM(served, kit.tokenizer, runner=runner)
    contrasted, plain = llm.generate(
        [Request(method="lgcd"), Request()], prompt=PROMPT, max_tokens=6, logprobs=5
    )
    ref.assert_follows(contrasted, lgcd_rule(served, kit.model))
    ref.assert_follows(plain, plain_rule(served))
    assert [parameter.requires_grad for parameter in served.parameters()] == trainable
    with pytest.raises(InputError, match="its base is already loaded"):
        generate(llm, f"lgcd:adapter={kit.adapter_folder}")


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True),
        lora(init_lora_weights="orthogonal"),
        lora(trainable_token_indices=TOKENS[:9]),
        lora(target_modules=["embed_tokens", "lm_head"]),
        lora(modules_to_save=["embed_tokens", "norm"]),
        IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        LNTuningConfig(target_modules=["input_layernorm"]),
    ],
    ids=["dora", "orthogonal", "trainable tokens", "embeddings", "modules_to_save", "ia3", "norms"],
)
def test_adapters_that_leave_the_base_as_it_was(kit, tmp_path, config):
    served = trained(kit.folder, config)
    served.save_pretrained(tmp_path)
    ref.assert_follows(generate(LLM(tmp_path), "lgcd"), lgcd_rule(served, kit.model))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"layer_replication": [(0, 3), (2, 4)]}, "repeated the base's layers"),
        ({"bias": "all"}, "biases"),
    ],
)
def test_an_adapter_that_changed_its_base_is_refused_and_the_remedy_works(kit, tmp_path, settings, cause):
    base = tiny.random_model(tie_word_embeddings=False, mlp_bias=True)
    folder = tiny.save(tmp_path / "base", base)
    served = trained(folder, lora(**settings))
    served.save_pretrained(tmp_path / "adapter")
    for llm in (LLM(served, kit.tokenizer), LLM(tmp_path / "adapter")):
        with pytest.raises(InputError, match=f"{cause}.*lgcd:base=MODEL,rank=full"):
            generate(llm, "lgcd")
    ref.assert_follows(generate(llm, f"lgcd:base={folder},rank=full"), lgcd_rule(served, base))


@pytest.mark.parametrize(
    "change",
    [
        *({"init_lora_weights": init} for init in ("pissa_niter_4", "loftq", "corda", "lora_ga", "astra")),
        {"kasa_config": {"beta": 1e-4}},
    ],
)
def test_other_ways_to_rewrite_the_base_are_refused(kit, change):
    served = trained(kit.folder, lora())
    vars(served.peft_config["default"]).update(change)
    with pytest.raises(InputError, match="rewrote the base's weights"):
        generate(LLM(served, kit.tokenizer), "lgcd")


def test_embeddings_that_were_trained_beside_the_adapter_are_not_taken_for_the_base(kit, tmp_path):
    served = trained(kit.folder, lora())
    served.get_input_embeddings().weight.data[200] += 0.1
    served.save_pretrained(tmp_path, save_embedding_layers=True)
    llm = LLM(tmp_path)
    ref.assert_follows(generate(llm, "plain"), plain_rule(served))
    with pytest.raises(InputError, match=r"replaced the base's model\.embed_tokens\.weight"):
        generate(llm, "lgcd")


@pytest.mark.parametrize(
    ("call", "remedy"), [("merge_adapter", "unmerge_adapter"), ("disable_adapter_layers", "enable_adapter")]
)
def test_a_loaded_adapter_that_cannot_be_switched_is_left_as_it_was(kit, call, remedy):
    served = trained(kit.folder, lora())
    getattr(served, call)()
    before = ref.run(served, TOKENS).logits
    with pytest.raises(InputError, match=remedy):
        generate(LLM(served, kit.tokenizer), "lgcd")
    assert torch.equal(ref.run(served, TOKENS).logits, before)


def test_forms_that_cannot_be_served(kit, tmp_path, monkeypatch):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InputError, match="acts through the prompt"):
        LLM(get_peft_model(copy.deepcopy(kit.model), config), kit.tokenizer)
    trained(kit.folder, lora()).save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="peft extra"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 40}, "size mismatch"),
        ({"num_hidden_layers": 5}, "missing"),
        ({"num_hidden_layers": 3}, r"4 of its weights, such as .*layers\.3\..*fit no layer"),
    ],
)
def test_an_adapter_on_the_wrong_base_is_refused(kit, tmp_path, changes, cause):
    trained(kit.folder, lora()).save_pretrained(tmp_path / "adapter")
    other = tiny.save(tmp_path / "other", tiny.random_model(**changes))
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=other)
    with pytest.raises(InputError, match=f"does not fit.*{cause}"):
        LLM(tmp_path / "adapter")


def test_an_adapter_whose_config_leaves_out_some_of_its_weights_is_refused(kit, tmp_path):
    trained(kit.folder, lora()).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", target_modules=["q_proj"])
    with pytest.raises(InputError, match=r"8 of its weights, such as .*up_proj.*\n.*target_modules"):
        LLM(tmp_path)


@pytest.mark.parametrize("trained_on", [AutoModelForImageTextToText, AutoModelForCausalLM])
def test_an_adapter_of_a_multimodal_model_or_of_its_text_part(tmp_path, trained_on):
    base = tiny.save(tmp_path / "base", tiny.random_model("qwen3_5"))
    served = trained(trained_on.from_pretrained(base), lora())
    served.save_pretrained(tmp_path / "adapter")
    found = generate(LLM(tmp_path / "adapter"), "lgcd")
    ref.assert_follows(found, lgcd_rule(served, trained_on.from_pretrained(base)))


@pytest.mark.parametrize("base", [None, "/gone/base", "itself"])
def test_an_adapter_whose_base_is_not_there_is_refused(tmp_path, base):
    config = {"base_model_name_or_path": str(tmp_path) if base == "itself" else base}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"no base model at.*base_model_name_or_path"):
        LLM(tmp_path)


@pytest.fixture
def hub_model(kit, tmp_path, monkeypatch):
    """A hub id in an offline cache. Its `main` is `kit.base`, and its revision `v1` is `kit.model`."""
    repository = tmp_path / "hub" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, folder in [("main", "a" * 40, kit.base_folder), ("v1", "b" * 40, kit.folder)]:
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs" / revision).write_text(commit)
    (repository / "snapshots" / commit / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return "someone/tiny"


def test_an_adapter_lands_on_the_revision_that_it_names(kit, tmp_path, hub_model):
    served = trained(kit.folder, lora())
    served.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=hub_model, revision="v1")
    llm = LLM(tmp_path / "adapter")
    ref.assert_follows(generate(llm, "lgcd"), lgcd_rule(served, kit.model))
    assert llm.tokenizer.chat_template == tiny.CHAT_TEMPLATE


def test_an_extracted_adapter_names_the_revision_that_it_is_for(kit, tmp_path, hub_model):
    extract(hub_model, hub_model, tmp_path / "adapter", rank=8, adapted_revision="v1", progress=False)
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["revision"] == "v1"
    ref.assert_follows(generate(LLM(tmp_path / "adapter"), "plain"), plain_rule(kit.adapted_back))


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_merged_weights_beside_their_adapter_are_refused(kit, tmp_path, shard_size):
    served = trained(kit.folder, lora())
    served.save_pretrained(tmp_path / "both")
    both = tiny.save(tmp_path / "both", served.merge_and_unload(), max_shard_size=shard_size)
    for use in (LLM, lambda folder: extract(kit.folder, folder, tmp_path / "out")):
        with pytest.raises(InputError, match=r"model\.safetensors.*adapter_config\.json.*applied twice"):
            use(both)


def test_an_adapter_beside_a_copy_of_its_bases_config_is_an_adapter(kit, tmp_path):
    served = trained(kit.folder, lora())
    served.save_pretrained(tmp_path / "adapter")
    shutil.copy(Path(kit.folder) / "config.json", tmp_path / "adapter")
    ref.assert_follows(generate(LLM(tmp_path / "adapter"), "lgcd"), lgcd_rule(served, kit.model))
    with pytest.raises(InputError, match="needs no extraction"):
        extract(kit.folder, tmp_path / "adapter", tmp_path / "out")


NEW = tiny.VOCABULARY


@pytest.mark.parametrize(
    ("base_rows", "rows", "tied", "settings"),
    [
        (NEW, NEW + 2, False, {}),
        (NEW, NEW + 2, True, {}),
        (NEW, NEW + 2, False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (NEW, NEW + 2, False, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        (NEW, NEW + 2, True, {"trainable_token_indices": [NEW, NEW + 1]}),
        (NEW, 320, False, {}),
        (320, NEW + 2, False, {}),
    ],
    ids=["untied", "tied", "modules_to_save", "targeted", "trainable tokens", "padded", "shrunk"],
)
def test_an_adapter_trained_with_added_tokens(tmp_path, base_rows, rows, tied, settings):
    base = tiny.save(tmp_path / "base", tiny.random_model(vocab_size=base_rows, tie_word_embeddings=tied))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.byte_tokenizer()
    tokenizer.add_tokens(["<fact>", "</fact>"])
    model.resize_token_embeddings(rows, mean_resizing=False)
    served = trained(model, lora(**settings))
    llm = LLM(tiny.save(tmp_path / "adapter", served, tokenizer))

    prompt = "A <fact>river</fact>"
    tokens = tokenizer.encode(prompt)
    assert NEW in tokens
    done = generate(llm, "plain", prompt)
    logits = ref.run(served, [*tokens, *done.token_ids]).logits[0, len(tokens) - 1 : -1, : len(tokenizer)]
    assert done.token_ids == logits.argmax(-1).tolist()
    request = Request(prompt=prompt, method="lgcd")
    expected = LLM(served, tokenizer).score(request, [" runs <fact>"])
    assert llm.score(request, [" runs <fact>"]) == pytest.approx(expected, abs=1e-3)


def test_a_merge_of_an_adapter_with_added_tokens_is_taken_back_to_its_base(kit, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(kit.folder), tiny.byte_tokenizer()
    tokenizer.add_tokens(["<fact>", "</fact>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    widened_base = copy.deepcopy(model)
    merged = trained(model, lora(target_modules=["up_proj"])).merge_and_unload()
    folder = tiny.save(tmp_path / "merged", merged, tokenizer)
    adapter = extract(kit.folder, folder, tmp_path / "adapter", rank=4, progress=False).folder
    llm = LLM(folder)
    for method in (f"lgcd:adapter={adapter}", f"lgcd:base={kit.folder},rank=4"):
        ref.assert_follows(generate(llm, method), lgcd_rule(merged, widened_base))


@pytest.mark.parametrize("saves_tokenizer", [False, True])
def test_an_adapter_takes_the_chat_template_of_its_bases_processor(kit, tmp_path, saves_tokenizer):
    base = shutil.copytree(kit.folder, tmp_path / "base")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    trained(str(base), lora()).save_pretrained(tmp_path / "adapter")
    if saves_tokenizer:
        kit.tokenizer.save_pretrained(tmp_path / "adapter")
    assert LLM(tmp_path / "adapter").tokenizer.chat_template == tiny.CHAT_TEMPLATE
    (tmp_path / "adapter" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert LLM(tmp_path / "adapter").tokenizer.chat_template == "{{ messages[0].content }}"
