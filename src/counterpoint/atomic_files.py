"""Replaces a file or folder in one step, so that a kill never leaves half of it."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from counterpoint.errors import writing


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path to write, which takes the place of `path` if the block ends without an error."""
    with writing(path):
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            draft = Path(folder) / path.name
            yield draft
            copy_permissions(target, draft)
            draft.replace(target)


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode of `old`, if that exists, and its group and owner where the system allows."""
    if not old.exists():
        return
    if hasattr(os, "chown"):
        status = old.stat()
        with suppress(PermissionError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    shutil.copymode(old, new)
