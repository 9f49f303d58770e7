"""Writes files that survive a kill: JSON Lines that only grow, and other files that appear whole."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from counterpoint.atomic_files import replacing
from counterpoint.errors import InputError, writing


def json_line(value: object) -> bytes:
    """Return a value as one line of JSON in UTF-8, with its line end."""
    # Half a surrogate pair, which JSON input can hold, is written back as the escape that it was.
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


class Journal:
    """A JSON Lines file that only grows. A last line with no line end was cut by a kill, and is dropped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._whole_bytes: int | None = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield the whole lines so far. A file that does not exist has none."""
        size = 0
        if self.path.exists():
            with writing(self.path), self.path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    if not line.endswith(b"\n"):
                        break
                    size += len(line)
                    if line.strip():
                        yield self._parse(number, line)
        self._whole_bytes = size

    def append(self, entry: object) -> None:
        """Write one more line, after the last whole one."""
        if self._whole_bytes is None:
            for _ in self:
                pass
        assert self._whole_bytes is not None
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.truncate(self._whole_bytes)
                self._whole_bytes += file.write(json_line(entry))

    def _parse(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        if not isinstance(entry, dict):
            raise InputError(
                f"{self.path}, line {number} is damaged. Delete it and the lines after it, and run again."
            )
        return entry


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file in one step. A file that it replaces keeps its mode."""
    with replacing(path) as draft:
        draft.write_bytes(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object) -> None:
    """Write an indented JSON file, as `write_text` does."""
    write_text(path, json.dumps(value, ensure_ascii=False, indent=2, allow_nan=False, default=str) + "\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON file that Counterpoint wrote, and refuse a `format_version` above `newest`."""
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} was not written by Counterpoint, or is damaged. Choose another output."
        ) from None
    if version > newest:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {newest}. Upgrade Counterpoint."
        )
    return dict(record)


@contextmanager
def exclusive(output: Path, lock: Path) -> Iterator[None]:
    """Hold the file `lock` while writing `output`, or refuse at once if another process holds it.

    The system releases the lock when its process dies, so a kill leaves nothing to clear.
    """
    held = FileLock(lock, timeout=0)
    with writing(output):
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            held.acquire()
        except Timeout:
            raise InputError(
                f"Another run is writing to {output}. Wait for it, or choose another output."
            ) from None
    try:
        yield
    finally:
        held.release()
