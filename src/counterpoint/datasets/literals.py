"""Parses a list or an object that is written as text in one cell, as JSON, Python or NumPy prints it."""

import ast
import datetime
import json
import re
from itertools import pairwise
from typing import Any

from counterpoint.datasets.records import Unreadable

MAX_DEPTH = 100
TOO_DEEP = Unreadable(f"is nested over the limit of {MAX_DEPTH} levels. Flatten it.")
_SHORTENED = Unreadable("is a list that NumPy shortened with '...'. Save the file as JSON Lines.")

_BRACKETED = re.compile(r"""\[.*\]|\{.*\}|\(['"].*\)""", re.DOTALL)
_TOKEN = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|[\w.+-]++|\S""")


def parse_literal(text: str) -> list[Any] | dict[str, Any] | Unreadable | None:
    """Return the list or object that `text` spells, or `None` if it is ordinary text."""
    text = text.strip()
    if not _BRACKETED.fullmatch(text):
        return None
    try:
        value = json.loads(text)
    except RecursionError:
        return TOO_DEEP
    except ValueError:
        value = _parse_python(text)
    if not isinstance(value, list | dict | Unreadable):
        return None
    return TOO_DEEP if is_too_deep(value) else value


def is_too_deep(value: object) -> bool:
    """Whether lists and objects are nested so deeply that walking them could overflow the stack."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner: list[object] = []
        for item in level:
            if isinstance(item, list | dict):
                inner.extend(item.values() if isinstance(item, dict) else item)
        if not inner:
            return False
        level = inner
    return True


def _parse_python(text: str) -> object:
    tokens = _TOKEN.findall(text)
    if any(re.fullmatch(r"0\d+", token) for token in tokens):
        return None  # as in [1,000]
    # NumPy puts no commas between the items of an array.
    source = tokens[0]
    for previous, token in pairwise(tokens):
        lacks_comma = previous not in "[{(,:=" and token not in "]})(,:="
        source += f",{token}" if lacks_comma else token
    try:
        tree = ast.parse(source, mode="eval").body
        if isinstance(tree, ast.Tuple) and not text.startswith("("):
            return None  # as in [1] [2]
        value = _evaluate(tree)
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return None
    if "..." in tokens:
        return _SHORTENED if len(tokens) > 7 else None  # NumPy keeps three items at each end
    return value


def _evaluate(node: ast.expr | None) -> Any:
    """Like `ast.literal_eval`, but also takes `nan` and wrappers such as `array([1], dtype=int32)`."""
    match node:
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate(item) for item in items]
        case ast.Dict(keys, values):
            return {str(_evaluate(key)): _evaluate(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(ast.Name("array" | "list") | ast.Attribute(ast.Name("np")), [argument, *_]):
            return _evaluate(argument)
        case ast.Call(ast.Name("Timestamp" | "Decimal"), [ast.Constant(text), *_]):
            return text
        case ast.Call(ast.Attribute(ast.Name("datetime"), "date"), parts):
            return str(datetime.date(*map(_evaluate, parts)))
        case ast.Set(items) if all(isinstance(_evaluate(item), str) for item in items):
            return [_evaluate(item) for item in items]
        case ast.Name("nan"):
            return None
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("not a literal")
