"""Reads an evaluation's YAML file, with each value as the user typed it."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from counterpoint.errors import InputError
from counterpoint.text_files import open_text

# YAML would read these keys' values as numbers, dates or truth values: 1.10 as 1.1, 007 as 7, no as false.
_TEXT_KEYS = (
    "name", "model", "revision", "base", "baseline", "also_against", "path", "data", "sheet", "subset",
    "split", "columns", "group_by", "conflicting", "agreeing", "topic", "stop", "rubric", "judge_model",
    "encoding", "examples_encoding",
)  # fmt: skip


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keys may be written as flags are. One that is repeated would otherwise replace the first unseen."""
        written = Counter(_python_key(key.value) for key, _ in node.value)
        if repeated := [key for key, count in written.items() if count > 1]:
            raise yaml.MarkedYAMLError(
                problem=f"the key {repeated[0]} is repeated", problem_mark=node.start_mark
            )
        for key, value in node.value:
            name = _python_key(key.value)
            if name == "method" and value.tag.endswith(":null"):
                raise yaml.MarkedYAMLError(problem="method has no value", problem_mark=key.start_mark)
            if name in _TEXT_KEYS:
                _keep_as_typed(value, is_columns=name == "columns")
        return super().construct_mapping(node, deep)


def _keep_as_typed(node: yaml.Node, *, is_columns: bool) -> None:
    parts = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if is_columns and isinstance(node, yaml.MappingNode):
        parts = [value for _, value in node.value]
    for part in parts:
        unset = part.tag.endswith(":null") and (part is node or not is_columns)
        if isinstance(part, yaml.ScalarNode) and not unset:
            part.tag = _Loader.DEFAULT_SCALAR_TAG


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's top level, with keys spelled as in Python. A bare list is a list of systems."""
    with open_text(path.expanduser(), flag=None) as file:
        text = file.read()
    try:
        document = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The error's own text quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{place} is not valid YAML: {getattr(error, 'problem', error)}.") from None
    document = {"systems": document} if isinstance(document, list) else document
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold keys such as systems: and data:.")
    top = _flag_keys(document)
    for key in ("data", "systems"):
        if isinstance(top.get(key), list):
            top[key] = [_flag_keys(entry) if isinstance(entry, dict) else entry for entry in top[key]]
    return top


def _flag_keys(entry: Mapping[Any, Any]) -> dict[str, Any]:
    return {_python_key(key): value for key, value in entry.items() if value is not None}


def _python_key(key: object) -> str:
    return str(key).lower().replace("-", "_")
