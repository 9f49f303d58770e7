"""Merges of a fine-tune and its base, as systems to compare."""

import copy

import pytest
import tiny
import torch
import yaml
from evaluating import by_system
from files import write_lines
from safetensors.torch import load_file
from transformers import AutoConfig, GenerationConfig

from counterpoint import LLM
from counterpoint.errors import InputError
from counterpoint.evaluation.config import Merge
from counterpoint.evaluation.merging import check_merge, merged_model


@pytest.mark.parametrize(
    ("merge", "message"),
    [
        *(
            ({"method": method, "weight": 0.2}, "takes no weight")
            for method in ("karcher", "sce", "arcee_fusion", "model_stock", "nearswap", "ram")
        ),
        ({"method": "slerp", "weight": 0.2, "parameters": {"t": 0.7}}, "both a weight and"),
        ({"method": "ties", "parameters": {"densty": 0.2}}, "no parameter 'densty'"),
        ({"method": "linear", "parameters": {"density": 0.2}}, "no parameter 'density'"),
        ({"method": "linear", "parameters": {"weight": 0.2}}, "no parameter 'weight'"),
        ({"method": "blend"}, "no method 'blend'"),
    ],
)
def test_what_mergekit_would_ignore_is_refused(merge, message):
    with pytest.raises(InputError, match=message):
        check_merge(Merge(base="base", **merge))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "hash_seed"), [("linear", 1), ("linear", 2), ("karcher", 3)])
def test_a_merge_has_the_fine_tunes_tokenizer_and_settings(kit, tmp_path, monkeypatch, method, hash_seed):
    monkeypatch.setenv("PYTHONHASHSEED", str(hash_seed))
    model = copy.deepcopy(kit.model)
    model.config.max_position_embeddings = 999
    model.generation_config.eos_token_id = [tiny.EOS, tiny.END]
    tuned = tiny.save(tmp_path / "tuned", model, tiny.byte_tokenizer(tiny.CHAT_TEMPLATE))
    folder = merged_model(tuned, None, Merge(method=method, base=kit.base_folder), tmp_path / "merged")
    assert LLM(folder).tokenizer.chat_template == tiny.CHAT_TEMPLATE
    assert AutoConfig.from_pretrained(folder).max_position_embeddings == 999
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.EOS, tiny.END]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["linear", "ties"])
def test_tokens_that_the_fine_tune_added_keep_their_embeddings(kit, tmp_path, method):
    model, tokenizer = copy.deepcopy(kit.model), tiny.byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer))
    tuned = tiny.save(tmp_path / "tuned", model, tokenizer)
    folder = merged_model(tuned, None, Merge(method=method, base=kit.base_folder), tmp_path / "merged")
    merged = load_file(next((tmp_path / "merged").glob("*.safetensors")))["model.embed_tokens.weight"]
    torch.testing.assert_close(merged[-1], model.get_input_embeddings().weight[-1])
    assert LLM(folder).generate(prompt="a <new>", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


@pytest.mark.slow
def test_merges_are_systems(cli, kit, tmp_path):
    data, out = (
        write_lines(tmp_path / "a.jsonl", [{"text": "Some text."}, {"text": "More of it."}]),
        tmp_path / "out",
    )

    def compare(*merges):
        config = {"systems": ["plain", *({"merge": {"base": kit.base_folder} | merge} for merge in merges)]}
        (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
        return cli("eval", data, "--model", kit.folder, "--config", tmp_path / "a.yaml", "--output", out)

    result = compare({"method": "ties"}, {"method": "slerp"}, {"method": "linear", "weight": 0.25})
    assert result.status == 0, result.err
    found = by_system(out)
    assert list(found) == ["plain", "ties merge", "slerp merge", "linear merge"]
    assert len({entry["metrics"]["bits_per_byte"] for entry in found.values()}) == 4

    name = "model.layers.0.mlp.up_proj.weight"
    tuned, base = kit.model.state_dict()[name], kit.base.state_dict()[name]
    ties, linear = (
        load_file(next(out.glob(f"merges/{method}-*/*.safetensors")))[name] for method in ("ties", "linear")
    )
    torch.testing.assert_close(linear, 0.75 * tuned + 0.25 * base)
    change = base - tuned
    torch.testing.assert_close(ties, tuned + 0.5 * change * (change.abs() > change.abs().median()))

    assert "just returned" in compare({"method": "slerp", "parameters": {"t": 0}}).err
    assert "could not merge by nearswap" in compare({"method": "nearswap"}).err
