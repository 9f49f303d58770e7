"""Reads an adapter that was extracted earlier, so that it can be checked without being made again."""

from pathlib import Path

from counterpoint.errors import InputError
from counterpoint.extraction.checkpoint import Checkpoint
from counterpoint.models.adapter_folder import AdapterRecord, Factors, read_factors, read_record
from counterpoint.models.matrices import fingerprint


def read_existing(
    folder: Path, base: Checkpoint, adapted: Checkpoint, rank: int | None, scope: str | None
) -> tuple[dict[str, Factors], AdapterRecord]:
    """Return the adapter in `folder`. One for other models, or of another `rank` or `scope`, is refused."""
    record = read_record(folder)
    remedy = "Choose a new folder, or pass --overwrite."
    for role, recorded, given in (("base", record.base, base), ("fine-tune", record.adapted, adapted)):
        if recorded.fingerprint != fingerprint(given.digests()):
            raise InputError(
                f"{folder} already holds an adapter, whose {role} was {recorded.name} as it was then. "
                f"The weights of {given.name} differ. {remedy}"
            )
    for name, stored, asked in (("rank", record.rank, rank), ("scope", record.scope, scope)):
        if asked not in (None, stored):
            raise InputError(f"{folder} already holds an adapter of {name} {stored}, not {asked}. {remedy}")
    return read_factors(folder, record), record
