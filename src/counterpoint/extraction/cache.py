"""Adapters that `lgcd:base=MODEL` extracts on first use, kept on disk."""

import hashlib
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedModel

from counterpoint.errors import InputError
from counterpoint.extraction.checkpoint import Checkpoint, LoadedWeights, WeightSource, refuse_quantised
from counterpoint.extraction.destination import check_destination
from counterpoint.extraction.extract import approximate_difference, save_adapter
from counterpoint.extraction.scopes import layers_in_scope
from counterpoint.methods.base import ExtractedFrom, Scope
from counterpoint.models.adapter_folder import FORMAT_VERSION, RECORD
from counterpoint.models.matrices import fingerprint

HASH_LENGTH = 16


def cache_folder() -> Path:
    """Return Counterpoint's cache: `$COUNTERPOINT_CACHE`, or else a folder in the user's cache."""
    if chosen := os.environ.get("COUNTERPOINT_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "counterpoint"


class ExtractionCache:
    """Finds or extracts the adapters that take one model back towards a base.

    `name` and `revision` say where the model came from. `module` is the model itself if the user loaded it,
    and otherwise `None`: weights that we loaded may be rounded or repacked, so they are read from disk again.
    """

    def __init__(
        self, name: str, revision: str | None, module: PreTrainedModel | None, trust_remote_code: bool
    ) -> None:
        self._name = name
        self._revision = revision
        self._module = module
        self._trust_remote_code = trust_remote_code
        self._folders: dict[tuple[ExtractedFrom, str | None], Path] = {}

    @cached_property
    def _loaded(self) -> LoadedWeights | None:
        return None if self._module is None else LoadedWeights(self._name, self._module)

    def folder(self, wanted: ExtractedFrom, digests: dict[str, str] | None) -> Path:
        """Return the folder of the adapter, which is known to be for this model and needs no more checking.

        `digests` are those of the model's matrices when it was loaded, or `None` if it is quantised.
        """
        if digests is None:
            raise refuse_quantised(self._name)
        # The user may train or prune a model that they loaded between two calls.
        key = (wanted, self._loaded.stamp() if self._loaded else None)
        if key not in self._folders:
            self._folders[key] = self._find_or_extract(wanted, digests)
        return self._folders[key]

    def _find_or_extract(self, wanted: ExtractedFrom, digests: dict[str, str]) -> Path:
        rank, scope = wanted.rank, wanted.scope
        base = Checkpoint(wanted.base, None, self._trust_remote_code)
        adapted = self._loaded or Checkpoint(self._name, self._revision, self._trust_remote_code)
        if not self._loaded and not adapted.digests().items() <= digests.items():
            raise InputError(f"{self._name} has changed on disk since it was loaded. Load it again.")

        parts = [fingerprint(digests), _weights_hash(adapted, scope), _weights_hash(base, scope)]
        folder = cache_folder() / "adapters" / f"v{FORMAT_VERSION}-{'-'.join(parts)}-{scope}-{rank}"
        if (folder / RECORD).is_file():
            return folder
        check_destination(folder, overwrite=False)
        factors, record = approximate_difference(base, adapted, rank, scope, progress=True)
        try:
            save_adapter(folder, factors, record, adapted, overwrite=False)
        except InputError:
            # Another process may have finished the same extraction first.
            if not (folder / RECORD).is_file():
                raise
        return folder


def _weights_hash(source: WeightSource, scope: Scope) -> str:
    """A hash of every weight in the scope. The digests would not do: pruning and scaling keep the signs."""
    if not isinstance(source, Checkpoint):
        return _hash_matrices(source, scope)
    # Reading a large checkpoint is slow, so its hash is kept for as long as its files stay the same.
    memo = cache_folder() / "hashes" / hashlib.sha256(f"{source.stamp()} {scope}".encode()).hexdigest()
    with suppress(OSError):
        known = memo.read_text(encoding="ascii")
        if len(known) == HASH_LENGTH:  # another process may be writing it
            return known
    found = _hash_matrices(source, scope)
    with suppress(OSError):  # a cache that is read-only still serves the adapters that it has
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(found, encoding="ascii")
    return found


def _hash_matrices(source: WeightSource, scope: Scope) -> str:
    hasher = hashlib.sha256()
    for layer in layers_in_scope(source.module, scope, source.name):
        if layer in source.shapes:  # extraction names a matrix that is missing
            for rows in source.read(layer).split(256):
                hasher.update(rows.float().contiguous().numpy())
    return hasher.hexdigest()[:HASH_LENGTH]
