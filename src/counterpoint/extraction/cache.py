"""Adapters that `lgcd:base=MODEL` extracts on first use, kept on disk."""

import os
from pathlib import Path

from counterpoint.errors import InputError
from counterpoint.extraction.checkpoint import Checkpoint, LoadedWeights, WeightSource, refuse_quantised
from counterpoint.extraction.destination import check_destination
from counterpoint.extraction.extract import extract_weights
from counterpoint.methods.base import Scope
from counterpoint.models.adapter_folder import FORMAT_VERSION, RECORD
from counterpoint.models.info import ModelInfo
from counterpoint.models.matrices import fingerprint


def cache_folder() -> Path:
    if chosen := os.environ.get("COUNTERPOINT_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "counterpoint"


def cached_extraction(
    model: ModelInfo, base_name: str, rank: int, scope: Scope, trust_remote_code: bool
) -> Path:
    if model.digests is None:
        raise refuse_quantised(model.name)
    base = Checkpoint(base_name, None, trust_remote_code)
    # Named by the weights, so that a model retrained in the same folder is extracted anew.
    pair = f"{fingerprint(model.digests)}-{fingerprint(base.digests())}"
    folder = cache_folder() / "adapters" / f"v{FORMAT_VERSION}-{pair}-{scope}-{rank}"
    if (folder / RECORD).is_file():
        return folder

    check_destination(folder, overwrite=False)
    adapted: WeightSource
    if model.origin is None:
        adapted = LoadedWeights(model.name, model.module)
    else:
        # The loaded weights may have been rounded or repacked.
        adapted = Checkpoint(model.origin.name, model.origin.revision, trust_remote_code)
        if not adapted.digests().items() <= model.digests.items():
            raise InputError(f"{model.name} has changed on disk since it was loaded. Load it again.")
    try:
        extract_weights(base, adapted, folder, rank=rank, scope=scope, overwrite=False, progress=True)
    except InputError:
        # Another process may have finished the same extraction first.
        if not (folder / RECORD).is_file():
            raise
    return folder
