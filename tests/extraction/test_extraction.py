"""From two checkpoints to a PEFT folder."""

import json
import resource
import warnings
from pathlib import Path

import pytest
import reference as ref
import tiny
import torch
from families import FAMILIES
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from counterpoint import LLM, CounterpointWarning, InputError, extract
from counterpoint.extraction import extract as extraction
from counterpoint.extraction.svd import low_rank

PROMPT = "A long river runs north past the old mill."
TOKENS = tiny.byte_tokenizer().encode(PROMPT)
EXPERTS = {"mixtral", "qwen3_moe", "qwen2_moe", "gpt_oss"}
DENSE = [name for name, family in FAMILIES.items() if "ffn" in family.scopes and not family.slow]


def run(tmp_path, base, adapted, saving=None, **settings):
    folders = [
        tiny.save(tmp_path / name, module, **saving or {})
        for name, module in [("base", base), ("tuned", adapted)]
    ]
    return extract(*folders, tmp_path / "out", progress=False, **settings)


def with_peft(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # PEFT only warns of wrong keys and of a wrong layout
        return PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", attn_implementation="eager"),
            tmp_path / "out",
        )


def assert_same_logits(first, second):
    torch.testing.assert_close(
        *(ref.run(model, TOKENS).logits for model in (first, second)), atol=2e-3, rtol=0
    )


@pytest.fixture
def no_svd(monkeypatch):
    monkeypatch.setattr(extraction, "low_rank", lambda *_: pytest.fail("an SVD ran"))


@pytest.mark.parametrize("family", DENSE)
def test_a_rank_4_change_comes_back_at_rank_4(tmp_path, family):
    adapted = tiny.random_model(family)
    base = tiny.perturbed(
        adapted, rank=4, only={"opt": ".fc", "lfm2": "feed_f", "jamba": "feed_f"}.get(family, "mlp")
    )
    result = run(tmp_path, base, adapted, rank=4)
    assert result.kept == pytest.approx(1, abs=1e-5)
    peft = with_peft(tmp_path)
    assert_same_logits(peft, base)

    llm = LLM(tmp_path / "tuned", tiny.byte_tokenizer(), device="cpu")
    done = llm.generate(prompt=PROMPT, method=f"lgcd:adapter={result.folder}", max_tokens=4, logprobs=5)
    ref.assert_follows(done, ref.lgcd(ref.view(adapted, TOKENS), ref.view(peft, TOKENS)))


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "gpt_neox", "bloom", "opt", "mixtral"])
def test_scope_qv_restores_queries_and_values_only(tmp_path, family):
    adapted = tiny.random_model(family)
    base = tiny.perturbed(adapted, rank=4)
    run(tmp_path, base, adapted, rank=4, scope="qv")
    merged = with_peft(tmp_path).merge_and_unload().state_dict()
    by_head = torch.arange(96) // 8 % 3 == 1
    keys = {"gpt2": (..., slice(32, 64)), "phi3": slice(32, 48), "gpt_neox": by_head, "bloom": by_head}
    for name, weight in adapted.state_dict().items():
        expected = weight
        if name.endswith(("q_proj.weight", "v_proj.weight", "c_attn.weight", "query_key_value.weight")):
            expected = base.state_dict()[name].clone()
            if family in keys:
                expected[keys[family]] = weight[keys[family]]
        torch.testing.assert_close(merged[name], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scope_all_restores_every_layer(tmp_path, family):
    adapted = tiny.random_model(family)
    base = tiny.perturbed(adapted, rank=4, only=".1.")
    run(tmp_path, base, adapted, rank=4, scope="all")
    assert_same_logits(with_peft(tmp_path), base)


@pytest.mark.parametrize(
    ("family", "message"), [*((f, "mixture of experts") for f in sorted(EXPERTS)), ("mamba", "scope all")]
)
def test_a_family_that_cannot_be_extracted_says_why(tmp_path, family, message, no_svd):
    with pytest.raises(InputError, match=message):
        run(tmp_path, tiny.random_model(family), tiny.random_model(family, seed=1))


def test_tied_embeddings_extra_rows_and_shards_with_no_model_loaded(tmp_path, monkeypatch):
    base = tiny.random_model(tie_word_embeddings=True)
    adapted = tiny.perturbed(base, rank=4, only="mlp")
    adapted.resize_token_embeddings(tiny.VOCABULARY + 8, mean_resizing=False)
    with monkeypatch.context() as patch:
        patch.setattr(PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded"))
        run(tmp_path, base, adapted, saving={"max_shard_size": "20KB"}, rank=4)
    assert len(list((tmp_path / "base").glob("*.safetensors"))) > 3
    logits = ref.run(with_peft(tmp_path), TOKENS).logits[..., : tiny.VOCABULARY]
    torch.testing.assert_close(logits, ref.run(base, TOKENS).logits, atol=2e-3, rtol=0)


def test_a_pickled_checkpoint_without_the_model_prefix(tmp_path):
    adapted = tiny.random_model("gpt2")
    base = tiny.perturbed(adapted, rank=4, only="mlp")
    base.config.save_pretrained(tmp_path / "base")
    torch.save(base.transformer.state_dict(), tmp_path / "base" / "pytorch_model.bin")
    extract(tmp_path / "base", tiny.save(tmp_path / "tuned", adapted), tmp_path / "out", progress=False)
    assert_same_logits(with_peft(tmp_path), base)


@pytest.mark.parametrize(
    ("shape", "decay", "rank"),
    [
        ((1536, 576), 0, 32),
        ((1000, 3000), 0, 32),
        ((900, 900), 0.5, 32),
        ((2000, 1500), 0, 1),
        ((700, 800), 0, 128),
    ],
)
def test_the_svd_keeps_99_percent_of_the_best_energy(shape, decay, rank):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    unscaled = noise * torch.arange(1, shape[1] + 1) ** -float(decay)
    wide = (unscaled.T if shape[0] > shape[1] else unscaled).double()
    best = float(torch.linalg.eigvalsh(wide @ wide.T)[-rank:].sum())
    for scale in (1, 1e-7):
        matrix = scale * unscaled
        (down, up), reported = low_rank(matrix, rank)
        kept = float(matrix.double().square().sum() - (matrix - up @ down).double().square().sum())
        assert kept >= 0.99 * best * scale**2
        assert reported == pytest.approx(kept, rel=1e-3)
        torch.testing.assert_close(up.norm(dim=0), down.norm(dim=1), rtol=1e-3, atol=0)


@pytest.mark.parametrize("true_rank", [0, 3])
def test_the_svd_of_a_large_matrix_of_lower_rank(true_rank):
    matrix = torch.randn(600, true_rank) @ torch.randn(true_rank, 900)
    (down, up), _ = low_rank(matrix, 32)
    torch.testing.assert_close(up @ down, matrix, atol=1e-3, rtol=0)


def test_the_reported_shares_and_the_record(tmp_path, kit):
    result = run(tmp_path, kit.base, kit.model, rank=8)
    assert len(result.kept_by_matrix) == 12
    for name, share in result.kept_by_matrix.items():
        difference = kit.base.get_submodule(name).weight - kit.model.get_submodule(name).weight
        energy = torch.linalg.svdvals(difference.detach()).square()
        assert share == pytest.approx(float(energy[:8].sum() / energy.sum()), abs=1e-4)
    record = json.loads((result.folder / "counterpoint.json").read_text())
    assert (record["format_version"], record["adapted"]["name"]) == (1, str(tmp_path / "tuned"))


def test_identical_checkpoints_warn_and_leave_greedy_lgcd_plain(tmp_path, kit, llm):
    with pytest.warns(CounterpointWarning, match="identical"):
        result = run(tmp_path, kit.model, kit.model)
    assert result.kept is None
    assert not any(tensor.any() for tensor in load_file(result.folder / "adapter_model.safetensors").values())
    lgcd = llm.generate(prompt=PROMPT, method=f"lgcd:adapter={result.folder}", max_tokens=30)
    assert lgcd.token_ids == llm.generate(prompt=PROMPT, max_tokens=30).token_ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 40}, r"shapes differ.*\[40, 32\].*\[48, 32\]"),
        ({"num_hidden_layers": 3}, "base has no matrix model.layers.3"),
        ({"num_hidden_layers": 5}, "tuned has no matrix model.layers.4"),
    ],
)
def test_other_shapes_are_refused_before_any_svd(tmp_path, kit, no_svd, changes, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path, tiny.random_model(**changes), kit.model)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weight: weight.to(torch.int8), "quantised"),
        (lambda weight: weight.to(torch.float8_e4m3fn), "quantised"),
        (lambda weight: weight.index_fill(0, torch.tensor(1), torch.nan), "damaged holds NaN or infinity"),
        (lambda weight: weight.index_fill(0, torch.tensor(1), torch.inf), "damaged holds NaN or infinity"),
    ],
)
def test_unusable_weights_are_refused(tmp_path, kit, change, message):
    file = Path(tiny.save(tmp_path / "damaged", kit.base)) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors["model.layers.2.mlp.up_proj.weight"] = change(tensors["model.layers.2.mlp.up_proj.weight"])
    save_file(tensors, file)
    for pair in [(file.parent, kit.folder), (kit.folder, file.parent)]:
        with pytest.raises(InputError, match=message):
            extract(*pair, tmp_path / "out", progress=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../other/model.safetensors", "outside"),
        ("..\\other\\model.safetensors", "outside"),
        ("{other}/model.safetensors", "outside"),
        ("gone.safetensors", "lacks its shard gone"),
    ],
)
def test_a_bad_shard_path_is_refused(tmp_path, kit, shard, message):
    other = tiny.save(tmp_path / "other", kit.base)
    kit.base.config.save_pretrained(tmp_path / "base")
    index = {"weight_map": {"lm_head.weight": shard.format(other=other)}}
    (tmp_path / "base" / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=message):
        extract(tmp_path / "base", kit.folder, tmp_path / "out")


@pytest.mark.parametrize("during", ["low_rank", "write_adapter"])
def test_an_interruption_leaves_nothing_new_and_keeps_what_was_there(tmp_path, kit, monkeypatch, during):
    extract(kit.base_folder, kit.folder, tmp_path / "old", progress=False)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    real = getattr(extraction, during)

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(extraction, during, interrupted)
    for name in ("old", "new"):
        with pytest.raises(KeyboardInterrupt):
            extract(kit.base_folder, kit.folder, tmp_path / name, rank=2, overwrite=True, progress=False)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_write_that_fails_is_named_and_keeps_what_was_there(tmp_path, kit):
    extract(kit.base_folder, kit.folder, tmp_path / "out", rank=1, progress=False)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # it fails as on a full disk
    try:
        with pytest.raises(InputError, match=r"Cannot write .*out: .*File too large"):
            extract(kit.base_folder, kit.folder, tmp_path / "out", overwrite=True, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_only_an_adapter_is_overwritten_and_only_on_request(tmp_path, kit):
    def write(folder, **settings):
        return extract(kit.base_folder, kit.folder, folder, progress=False, **settings)

    write(tmp_path / "a" / "b")
    with pytest.raises(InputError, match="--overwrite"):
        write(tmp_path / "a" / "b")
    private = {tmp_path / "a" / "b": 0o700, tmp_path / "a" / "b" / "adapter_model.safetensors": 0o600}
    for path, mode in private.items():
        path.chmod(mode)
    assert write(tmp_path / "a" / "b", rank=2, overwrite=True).record.rank == 2
    assert {path: path.stat().st_mode & 0o777 for path in private} == private
    (tmp_path / "a" / "b" / "notes.txt").write_text("mine")
    for folder in (tmp_path / "a" / "b", tmp_path / "a" / "b" / "notes.txt", kit.folder):
        with pytest.raises(InputError, match="not just an extracted adapter"):
            write(folder, overwrite=True)
    with pytest.raises(InputError, match="Cannot write"):
        write(tmp_path / "a" / "b" / "notes.txt" / "c")


@pytest.mark.parametrize("settings", [{"rank": 0}, {"rank": 10**9}, {"scope": "mlp"}])
def test_bad_settings_are_refused(tmp_path, kit, no_svd, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        extract(kit.base_folder, kit.folder, tmp_path / "out", **settings)
