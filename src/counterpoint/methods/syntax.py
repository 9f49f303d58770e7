"""The text form of a method: `NAME` or `NAME:key=value,key=value`, and two joined by ` + `."""

import json
import re
from collections.abc import Mapping

from counterpoint.errors import InputError

_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_PAIR = re.compile(rf'\s*+([^=,"]++)=\s*+(?:({_JSON_STRING})\s*|([^,]*))(?:,|\Z)')
_STRING_OR_PLUS = re.compile(rf"{_JSON_STRING}|(\s\+\s)")


def split_spec(spec: str) -> list[str]:
    """Return the specs that ` + ` joins. Inside a quoted value, ` + ` is text."""
    parts, start = [], 0
    for found in _STRING_OR_PLUS.finditer(spec):
        if found[1]:
            parts.append(spec[start : found.start()])
            start = found.end()
    return [*parts, spec[start:]]


def read_spec(spec: str) -> tuple[str, dict[str, str]]:
    """Split one method's spec into its name and its options, whose values are still text."""
    name, _, rest = spec.strip().partition(":")
    options: dict[str, str] = {}
    while rest:
        pair = _PAIR.match(rest)
        if pair is None:
            raise InputError(
                f"{spec!r}: expected key=value at {rest!r}. Put a value that holds a comma in double quotes."
            )
        key, quoted, bare = pair.groups()
        key = key.rstrip()
        if key in options:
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
    """Return the spec of the method `name` with these options."""
    pairs = ",".join(f"{key}={write_value(value)}" for key, value in options.items())
    return f"{name}:{pairs}" if pairs else name


def write_value(value: object) -> str:
    """Return an option's value as a spec writes it, in double quotes if it needs them."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    text = str(value)
    return text if re.fullmatch(r'[^\s,"]+', text) else json.dumps(text, ensure_ascii=False)
