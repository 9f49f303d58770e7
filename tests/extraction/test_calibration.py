"""`extract --check` and `--calibrate`, against divergences taken straight from transformers and PEFT."""

import copy
import random
import re

import pytest
import reference as ref
import tiny
from peft import PeftModel

from counterpoint import LLM, CounterpointWarning, InputError, extract
from counterpoint.extraction.calibration_data import calibration_data
from counterpoint.extraction.checkpoint import Checkpoint
from counterpoint.models.adapter_folder import read_factors
from counterpoint.models.loading import LoadSettings


def text(seed, words):
    return " ".join(random.Random(seed).choices(["river", "runs", "north", "past", "old", "mills"], k=words))


SHORT = text(0, 30)


def divergence(base, model, words=SHORT):
    tokens = tiny.byte_tokenizer().encode(words)
    target, found = (
        ref.run(module, tokens).logits[0, :, : tiny.VOCABULARY].log_softmax(-1) for module in (base, model)
    )
    return float((target.exp() * (target - found)).sum(-1).mean())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_check_equals_the_divergences_of_the_models_themselves(kits, family, tmp_path):
    kit = kits[family]
    check = extract(kit.base_folder, kit.folder, tmp_path / "a", rank=8, check=SHORT, progress=False).check
    restored = copy.deepcopy(kit.model)
    matrices = {
        name: weight for name, weight in kit.base.state_dict().items() if ".mlp." in name and weight.ndim == 2
    }
    restored.load_state_dict(matrices, strict=False)
    wanted = [divergence(kit.base, module) for module in (kit.model, kit.adapted_back, restored)]
    assert [check.before, check.after, check.scope_restored] == pytest.approx(wanted, rel=1e-3)
    assert check.removed == pytest.approx(1 - wanted[1] / wanted[0], abs=1e-3)


def test_advice_names_the_scope_when_the_change_lies_outside_it(kit, tmp_path, cli):
    base = tiny.save(tmp_path / "base", tiny.perturbed(kit.model, only="self_attn"))
    (file := tmp_path / "text.txt").write_text(text(0, 150), encoding="utf-16")
    command = ["extract", "--base", base, "--adapted", kit.folder, "--check", file, "--encoding", "utf-16"]
    shown = cli(*command, "--output", tmp_path / "ffn").out
    assert "removes 0% of the divergence (give or take 0 points)" in shown
    assert "--scope all at full rank removes 100%" in shown
    assert "A higher --rank" not in shown
    assert "That is little" not in cli(*command, "--output", tmp_path / "all", "--scope", "all").out


@pytest.mark.parametrize("only", ["", "self_attn"])
def test_calibration_writes_a_peft_folder_that_is_closer_on_other_text(kit, tmp_path, only):
    base = tiny.perturbed(kit.model, scale=0.03, only=only)
    folders = tiny.save(tmp_path / "base", base), kit.folder, tmp_path / "adapter"
    done = extract(*folders, rank=8, calibrate=text(1, 900), steps=50, check=SHORT, progress=False)
    assert done.check.after < 0.9 * done.check.uncalibrated
    with_peft = PeftModel.from_pretrained(copy.deepcopy(kit.model), done.folder)
    assert divergence(base, with_peft) == pytest.approx(done.check.after, rel=1e-3)
    assert (with_peft.peft_config["default"].r, done.record.calibration_steps) == (8, 50)
    views = [ref.view(module, kit.tokenizer.encode("The")) for module in (kit.model, with_peft)]
    written = LLM(kit.folder, device="cpu").generate(
        prompt="The", method=f"lgcd:adapter={done.folder}", max_tokens=6
    )
    ref.assert_follows(written, ref.lgcd(*views))


@pytest.mark.parametrize("overlap", ["no check", "the same", "check within", "calibrate within"])
def test_the_check_is_on_text_that_calibration_never_saw(kit, overlap):
    # Every word is a number that occurs once.
    whole, part = (" ".join(map(str, numbers)) for numbers in (range(10000, 10800), range(10300, 10500)))
    check, calibrate = {
        "no check": (None, whole),
        "the same": (whole + "\n", whole),
        "check within": (part, whole),
        "calibrate within": (whole, part),
    }[overlap]
    models = Checkpoint(kit.base_folder), Checkpoint(kit.folder)
    data = calibration_data(*models, LoadSettings(), check=check, calibrate=calibrate, steps=200)
    trained, checked = (
        set(re.findall(r"\d{5}", " ".join(map(kit.tokenizer.decode, windows))))
        for windows in (data.training, data.checked)
    )
    assert min(len(trained), len(checked)) > 80
    assert len(trained | checked) > 700
    assert not trained & checked


def test_added_tokens_are_left_out_of_the_comparison(kit, tmp_path):
    tokenizer, model = tiny.byte_tokenizer(), copy.deepcopy(kit.model)
    tokenizer.add_tokens(["river", "north"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = tiny.save(tmp_path / "adapted", model, tokenizer)
    with pytest.warns(CounterpointWarning, match="has 2 tokens that"):
        done = extract(kit.base_folder, adapted, tmp_path / "a", calibrate=text(1, 200), steps=2, check=SHORT)
    assert done.check.before == pytest.approx(divergence(kit.base, kit.model), rel=1e-3)


def test_scope_qv_leaves_fused_keys_alone_in_the_check_and_in_calibration(kits, tmp_path):
    kit, settings = kits["gpt2"], {"scope": "qv", "check": SHORT, "progress": False}
    done = extract(kit.base_folder, kit.folder, tmp_path / "a", calibrate=text(1, 200), steps=3, **settings)
    assert done.check.uncalibrated == pytest.approx(done.check.scope_restored, rel=1e-3)
    for _, up in read_factors(done.folder, done.record).values():
        assert up[32:64].abs().max() < 1e-6


def test_another_tokenizer_is_refused_before_anything_is_written(kit, tmp_path):
    adapted = tiny.save(tmp_path / "adapted", kit.model, tiny.word_tokenizer(tiny.VOCABULARY))
    with pytest.raises(InputError, match="has another tokenizer"):
        extract(kit.base_folder, adapted, tmp_path / "a", check=SHORT)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"check": "notes.txt"}, "has 9 tokens"),
        ({"check": ""}, "has 0 tokens"),
        ({"check": b"bytes"}, "the text itself"),
        ({"calibrate": SHORT}, "too short to hold a part out"),
        ({"calibrate": SHORT, "steps": 0}, "steps cannot be 0"),
        ({"steps": 5}, "goes with calibrate"),
        ({"device": "cpu"}, "only with check or calibrate"),
        ({"check": SHORT, "dtype": "int3"}, "Unknown dtype"),
    ],
)
def test_refusals(kit, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        extract(kit.base_folder, kit.folder, tmp_path / "a", **arguments)
