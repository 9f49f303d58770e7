"""The text form of a method: `NAME` or `NAME:key=value,key=value`, and two joined by ` + `."""

import json
import re
from collections.abc import Mapping

from counterpoint.errors import InputError

_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_PAIR = re.compile(rf'\s*+([^=,"]++)=\s*+(?:({_JSON_STRING})\s*|([^,]*))(?:,|\Z)')
_STRING_OR_PLUS = re.compile(rf"{_JSON_STRING}|(\s\+\s)")


def split_spec(spec: str) -> list[str]:
    """The methods that ` + ` joins. Inside a quoted value it is text."""
    cuts = [edge for found in _STRING_OR_PLUS.finditer(spec) if found[1] for edge in found.span()]
    edges = [0, *cuts, len(spec)]
    return [spec[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def read_spec(spec: str) -> tuple[str, dict[str, str]]:
    """Splits a spec into its name and its options, which are still text."""
    name, _, rest = spec.strip().partition(":")
    options: dict[str, str] = {}
    while rest:
        pair = _PAIR.match(rest)
        if pair is None:
            raise InputError(
                f"{spec!r}: expected key=value at {rest!r}. Put a value that holds a comma in double quotes."
            )
        key, quoted, bare = pair.groups()
        if (key := key.rstrip()) in options:
            raise InputError(f"{spec!r} gives {key} twice. Keep one.")
        options[key] = _read_value(spec, key, quoted or bare.strip())
        rest = rest[pair.end() :]
    return name.strip(), options


def _read_value(spec: str, key: str, text: str) -> str:
    if not text:
        raise InputError(f"{spec!r} gives {key} no value.")
    if not text.startswith('"'):
        return text
    try:
        return str(json.loads(text))
    except json.JSONDecodeError as error:
        raise InputError(f"{spec!r}: the value of {key} is not a JSON string ({error.msg}).") from None


def write_spec(name: str, options: Mapping[str, object]) -> str:
    pairs = ",".join(f"{key}={write_value(value)}" for key, value in options.items())
    return f"{name}:{pairs}" if pairs else name


def write_value(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    text = str(value)
    return text if re.fullmatch(r'[^\s,"]+', text) else json.dumps(text, ensure_ascii=False)
