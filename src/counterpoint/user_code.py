"""Runs the Python files in which users keep their own methods and metrics."""

import sys
from pathlib import Path
from types import ModuleType

from counterpoint.errors import InputError, first_line


def import_file(name: str | Path) -> ModuleType:
    """Run the Python file at this path, and return it as a module."""
    return import_source(*read_source(name))


def read_source(name: str | Path) -> tuple[str, bytes]:
    """Return a Python file's path, with `~` expanded, and its contents."""
    path = Path(name).expanduser()
    if path.suffix.lower() != ".py" or not path.is_file():
        raise InputError(f"{path} is not a Python file. Give the path of the .py file with your code.")
    try:
        return str(path), path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def import_source(path: str, source: bytes) -> ModuleType:
    """Run `source` as the module in the file `path`, and return that module.

    Python's own import is not used, because cached bytecode misses an edit of equal length within a second.
    """
    module = ModuleType(f"counterpoint_user_{Path(path).stem}")
    vars(module).update(__file__=path, __source__=source)
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"{path} failed to run: {type(error).__name__}: {first_line(error)}") from error
    return module
