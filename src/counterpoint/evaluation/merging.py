"""Merges a fine-tune with its base, as a baseline for LGCD. mergekit, an optional tool, does the merging."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml
from transformers import AutoConfig, AutoTokenizer

from counterpoint.atomic_files import replacing
from counterpoint.errors import CounterpointError, InputError, needing_extra
from counterpoint.evaluation.config import Merge
from counterpoint.extraction.checkpoint import Checkpoint
from counterpoint.models.hub import find_file, loading, locate, read_config

# These treat the two parents alike. The rest add a share of the base's difference to the fine-tune.
SYMMETRIC = ("linear", "karcher", "multislerp", "nuslerp")
# mergekit's defaults keep the whole difference and normalise its weight to 1, which returns the base.
PARAMETERS: dict[str, Any] = {"density": 0.5, "normalize": False}


def check_merge(merge: Merge) -> None:
    """Raise `InputError` for an unknown method, or for a weight or parameter that mergekit would ignore."""
    with needing_extra("merge", "Merging models"):
        from mergekit.merge_methods.registry import registered_methods

    specs = {method.spec.name: method.spec for method in registered_methods()}
    if merge.method not in specs:
        raise InputError(f"mergekit has no method {merge.method!r}. It has: {', '.join(sorted(specs))}.")
    taken = {parameter.name for parameter in specs[merge.method].parameters}
    share = "t" if merge.method == "slerp" else "weight"
    if merge.weight != Merge.model_fields["weight"].default:
        if share not in taken:
            raise InputError(
                f"A {merge.method} merge takes no weight. Leave it out, or merge by linear or slerp."
            )
        if share in merge.parameters:
            raise InputError(f"The merge has both a weight and the parameter {share}. Give only the weight.")
    # Each parent is given a weight of its own, which would win over this parameter.
    settable = sorted(taken - {"weight"})
    for name in merge.parameters:
        if name not in settable:
            raise InputError(
                f"A {merge.method} merge has no parameter {name!r}. It has: {', '.join(settable) or 'none'}. "
                "The base's share is the merge's weight."
            )


def merged_model(model: str, revision: str | None, merge: Merge, folder: Path) -> str:
    """Merge the fine-tune `model` with `merge.base` into `folder`, unless it exists, and return its path.

    The result has the fine-tune's tokenizer, chat template and configuration.
    """
    if folder.exists():
        return str(folder)
    check_merge(merge)
    print(f"Merging {model} with {merge.base} by {merge.method}", file=sys.stderr)
    with replacing(folder) as draft:
        _run_mergekit(_mergekit_config(model, revision, merge), draft)
        _copy_settings(locate(model), revision, draft)
        merged = Checkpoint(str(draft), None, False).digests()
        for parent, parent_revision in ((model, revision), (merge.base, None)):
            if Checkpoint(parent, parent_revision, False).digests() == merged:
                raise InputError(
                    f"Merging by {merge.method} just returned {parent}. Change the merge's weight or "
                    "parameters, or choose a method that works with two models."
                )
    return str(folder)


def _mergekit_config(model: str, revision: str | None, merge: Merge) -> dict[str, Any]:
    adapted, base = locate(model) + (f"@{revision}" if revision else ""), locate(merge.base)
    models = [{"model": base, "parameters": {"weight": merge.weight}}]
    config: dict[str, Any] = {"merge_method": merge.method, "models": models}
    if merge.method in SYMMETRIC:
        models.insert(0, {"model": adapted, "parameters": {"weight": 1 - merge.weight}})
    else:
        config["base_model"] = adapted
    if _vocabulary_size(locate(model), revision) != _vocabulary_size(base, None):
        # mergekit then lines the embeddings up by token, and an added token keeps the fine-tune's row.
        config["tokenizer"] = {"source": adapted}
    share = {"t": merge.weight} if merge.method == "slerp" else {}
    return config | {"parameters": PARAMETERS | share | merge.parameters}


def _vocabulary_size(model: str, revision: str | None) -> int:
    return int(read_config(model, revision, False).get_text_config().vocab_size)


def _run_mergekit(config: dict[str, Any], output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "merge.yaml"
        path.write_text(yaml.safe_dump(config), encoding="utf-8")
        flags = ["--random-seed", "0", "--no-write-model-card", "--no-copy-tokenizer", "--quiet"]
        command = [sys.executable, "-m", "mergekit.scripts.run_yaml", str(path), str(output), *flags]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        reason = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
        raise CounterpointError(f"mergekit could not merge by {config['merge_method']}: {reason[0]}")


def _copy_settings(model: str, revision: str | None, merged: Path) -> None:
    """In a symmetric merge, mergekit would take these from either parent, at random."""
    with loading(model):
        config = AutoConfig.from_pretrained(model, revision=revision)
        config.get_text_config().vocab_size = _vocabulary_size(str(merged), None)
        config.save_pretrained(merged)
        AutoTokenizer.from_pretrained(model, revision=revision, mistral_format=False).save_pretrained(merged)
    for name in ("generation_config.json", "chat_template.json"):
        (merged / name).unlink(missing_ok=True)
        path = find_file(model, name, revision)
        if path:
            (merged / name).write_bytes(path.read_bytes())
