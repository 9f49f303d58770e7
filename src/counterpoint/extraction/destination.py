"""Writes an adapter's folder so that it appears whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from counterpoint.atomic_files import copy_permissions
from counterpoint.errors import InputError, writing
from counterpoint.models.adapter_folder import CONFIG, RECORD, WEIGHTS


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuse, before any work, a folder that cannot be written or holds files that must be kept."""
    with writing(folder):
        if folder.exists():
            contents = {entry.name for entry in folder.iterdir()} if folder.is_dir() else {folder.name}
            if contents and not (RECORD in contents and contents <= {RECORD, CONFIG, WEIGHTS}):
                raise InputError(
                    f"{folder} exists and is not just an extracted adapter. Choose a new folder."
                )
            if contents and not overwrite:
                raise InputError(
                    f"{folder} already holds an adapter. Choose a new folder, or pass --overwrite."
                )
        if folder == Path.cwd():
            raise InputError(
                "The output replaces its folder, so it cannot be the current one. Name a new one."
            )
        existing = next(parent for parent in folder.parents if parent.exists())
        tempfile.TemporaryFile(dir=existing).close()


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a folder to fill, which then takes the place and the permissions of `folder`."""
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        workspace = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
        new, old = workspace / "new", workspace / "old"
        try:
            new.mkdir()
            yield new
            check_destination(folder, overwrite)
            if folder.exists():
                for file in folder.iterdir():
                    copy_permissions(file, new / file.name)
                copy_permissions(folder, new)
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            shutil.rmtree(workspace)
