"""What `extract --check` tells the owner of a fine-tune: the losses, and what to run."""

import copy
import math
import shutil
from pathlib import Path

import pytest
import reference as ref
import tiny
import torch

from counterpoint import LGCD, InputError, Request, extract
from counterpoint.cli.forgetting import show_forgetting
from counterpoint.extraction.forgetting import ForgettingCheck
from counterpoint.extraction.losses import BASE, FINE_TUNE, LinearMerge

OLD, NEW = "The river runs north past old mills." * 3, "Sungai mengalir ke utara." * 4
MERGE, ADAPTER, FULL = LinearMerge(0.5), LGCD(adapter="a", mix=0.5), LGCD(base="b", rank="full", mix=0.5)


def loss(model, text):
    tokens = tiny.byte_tokenizer().encode(text)
    logits = ref.run(model, tokens).logits[0, :-1, : tiny.VOCABULARY]
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])))


def test_the_losses_of_lgcd_are_the_engines_scores(kit, llm):
    found = extract(kit.base_folder, kit.folder, kit.adapter_folder, check=OLD, check_new=NEW).forgetting
    methods = [outcome for outcome in found.remedies if isinstance(outcome.remedy, LGCD)]
    assert len(methods) == 7
    for outcome in methods:
        for text, nats in ((OLD, outcome.old), (NEW, outcome.new)):
            (score,) = llm.score(Request(prompt=""), [text], method=str(outcome.remedy))
            assert nats == pytest.approx(-score / len(kit.tokenizer.encode(text)[1:]), rel=1e-3)


@pytest.mark.parametrize(("family", "tied", "added"), [("llama", False, 0), ("gpt2", True, 3)])
def test_the_losses_of_the_models_and_of_their_merge_are_transformers(tmp_path, family, tied, added):
    base = tiny.random_model(family, tie_word_embeddings=tied)
    tuned, merged = tiny.perturbed(base), copy.deepcopy(base)
    for ours, theirs in zip(merged.parameters(), tuned.parameters(), strict=True):
        ours.data = 0.25 * ours.data + 0.75 * theirs.data
    tuned.resize_token_embeddings(tiny.VOCABULARY + added, mean_resizing=False)
    folders = tiny.save(tmp_path / "base", base), tiny.save(tmp_path / "tuned", tuned)
    found = extract(*folders, tmp_path / "a", check=OLD, check_new=NEW, progress=False).forgetting
    merge = next(outcome for outcome in found.remedies if outcome.remedy == LinearMerge(0.25))
    for outcome, model in ((found.base, base), (found.fine_tune, tuned), (merge, merged)):
        assert (outcome.old, outcome.new) == pytest.approx((loss(model, OLD), loss(model, NEW)), rel=1e-3)


def summed_up(remedies, tuned=(3.0, 2.0), noise=0.0, with_new=True):
    """The base's losses are 2 on the old text and 3 on the new one."""
    losses = {BASE: (2.0, 3.0), FINE_TUNE: tuned} | remedies
    old, new = ({remedy: torch.full([128], both[side]) for remedy, both in losses.items()} for side in (0, 1))
    old[FINE_TUNE] += noise * torch.tensor([1, -1]).repeat_interleave(64)
    return ForgettingCheck.of(old, new if with_new else None)


@pytest.mark.parametrize(
    ("check", "sentence"),
    [
        (summed_up({MERGE: (2.3, 2.2), ADAPTER: (2.5, 2.0)}), f"Recommended: the method {ADAPTER}"),
        (summed_up({MERGE: (2.3, 2.0), FULL: (2.1, 2.04)}), f"Recommended: the method {FULL}"),
        (summed_up({MERGE: (2.3, 2.0), FULL: (2.27, 1.9)}), '"base": "b", "weight": 0.5}\nWithout merging'),
        (summed_up({MERGE: (2.3, 2.0), FULL: (2.1, 2.06)}), "No setting of LGCD is worth running."),
        (summed_up({MERGE: (2.0, 2.5), ADAPTER: (2.9, 2.0)}), "Recommended: nothing. None of these"),
        (summed_up({MERGE: (2.0, 2.0)}, tuned=(2.01, 2.0)), "Run the fine-tune as it is."),
        (summed_up({MERGE: (2.0, 2.0)}, tuned=(1.5, 2.0)), "on the old text is 0.500 below the base's"),
        (summed_up({MERGE: (2.0, 2.0)}, noise=1), "did not clearly forget"),
        (summed_up({MERGE: (2.2, 3.1)}, tuned=(3.0, 3.2)), "It did not clearly gain"),
        (summed_up({MERGE: (2.2, 3.3)}, tuned=(3.0, 3.2)), "Recommended: nothing."),
        (summed_up({MERGE: (2.0, 2.0)}, with_new=False), "add --check-new"),
    ],
)
def test_the_recommendation(capsys, check, sentence):
    show_forgetting(check, "b")
    assert sentence in capsys.readouterr().out


def test_the_shares_and_the_margin():
    check = summed_up({MERGE: (2.3, 2.2)}, noise=0.3)
    assert (check.restored(*check.remedies), check.kept(*check.remedies)) == pytest.approx((0.7, 0.8))
    assert check.lost.margin == pytest.approx(2 * 0.3 / math.sqrt(3))  # four runs, at 0.3 on either side


def test_an_adapter_that_exists_is_checked_and_left_alone(kit, cli, tmp_path):
    folder = Path(shutil.copytree(kit.adapter_folder, tmp_path / "recall"))
    for name, text in (("old", OLD), ("new", NEW), ("recall/notes", "Mine.")):
        (tmp_path / name).write_text(text)
    before = {file: file.stat().st_mtime_ns for file in folder.iterdir()}
    models = "--base", kit.base_folder, "--adapted", kit.folder
    done = cli(
        "extract", *models, "--output", folder, "--check", tmp_path / "old", "--check-new", tmp_path / "new"
    )
    assert done.status == 0, done.err
    assert "already in" in done.out
    assert "Recommended: " in done.out
    assert f"{loss(kit.model, NEW):.3f}" in done.out
    assert before == {file: file.stat().st_mtime_ns for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank": 32}, "of rank 8, not 32"),
        ({"scope": "all"}, "of scope ffn, not all"),
        ({"base": "folder"}, "whose base was"),
        ({"adapted": "base_folder"}, "whose fine-tune was"),
        ({"calibrate": NEW * 9}, "pass --overwrite"),
        ({"check": None, "check_new": NEW}, "check_new goes with check"),
        ({"check_new": OLD}, "the same text"),
        ({"check_new": "new.txt"}, "check_new has 7 tokens"),
    ],
)
def test_refusals(kit, changes, message):
    arguments = {"base": "base_folder", "adapted": "folder", "check": OLD} | changes
    models = [getattr(kit, arguments.pop(role)) for role in ("base", "adapted")]
    with pytest.raises(InputError, match=message):
        extract(*models, kit.adapter_folder, **arguments)
