"""Runs the Python files in which users keep their own methods and metrics."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from counterpoint.errors import InputError, first_line


def import_file(name: str | Path) -> ModuleType:
    path = Path(name).expanduser()
    spec = importlib.util.spec_from_file_location(f"counterpoint_user_{path.stem}", path)
    if spec is None or not path.is_file():
        raise InputError(f"{path} is not a Python file. Give the path of the .py file with your code.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # From the source, because cached bytecode misses an edit of equal length within one second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"{path} failed to run: {type(error).__name__}: {first_line(error)}") from error
    return module
