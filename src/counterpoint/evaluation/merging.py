"""LGCD's other baselines: a fine-tune merged with its base, by mergekit. It is run as a separate program."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from counterpoint.datasets.output import replacing
from counterpoint.errors import CounterpointError, InputError, needing_extra
from counterpoint.evaluation.config import Merge
from counterpoint.extraction.checkpoint import Checkpoint
from counterpoint.models.hub import locate

# These weigh the two parents alike. The rest add a share of the base's difference to the fine-tune.
SYMMETRIC = ("linear", "karcher", "multislerp", "nuslerp")
# mergekit's own defaults keep the whole difference and normalise its weight to 1, which returns the base.
PARAMETERS: dict[str, Any] = {"density": 0.5, "normalize": False}


def check_mergekit() -> None:
    with needing_extra("merge", "Merging models"):
        if find_spec("mergekit") is None:
            raise ModuleNotFoundError(name="mergekit")


def merged_model(model: str, revision: str | None, merge: Merge, folder: Path) -> str:
    """Merges once, into `folder`."""
    if folder.exists():
        return str(folder)
    check_mergekit()
    print(f"Merging {model} with {merge.base} by {merge.method}", file=sys.stderr)
    with replacing(folder) as draft, tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch) / "merge.yaml"
        config.write_text(yaml.safe_dump(_config(model, revision, merge)), encoding="utf-8")
        flags = ["--random-seed", "0", "--no-write-model-card", "--quiet"]
        command = [sys.executable, "-m", "mergekit.scripts.run_yaml", str(config), str(draft), *flags]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            reason = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
            raise CounterpointError(f"mergekit could not merge by {merge.method}: {reason[0]}")
        merged = Checkpoint(str(draft), None, False).digests()
        for parent, own in ((model, revision), (merge.base, None)):
            if Checkpoint(parent, own, False).digests() == merged:
                raise InputError(
                    f"Merging by {merge.method} just returned {parent}. Change the merge's weight or "
                    "parameters, or choose a method that works with two models."
                )
    return str(folder)


def _config(model: str, revision: str | None, merge: Merge) -> dict[str, Any]:
    adapted, base = locate(model) + (f"@{revision}" if revision else ""), locate(merge.base)
    models = [{"model": base, "parameters": {"weight": merge.weight}}]
    config: dict[str, Any] = {"merge_method": merge.method, "models": models}
    if merge.method in SYMMETRIC:
        models.insert(0, {"model": adapted, "parameters": {"weight": 1 - merge.weight}})
    else:
        config["base_model"] = adapted
    return config | {"parameters": PARAMETERS | {"t": merge.weight} | merge.parameters}
