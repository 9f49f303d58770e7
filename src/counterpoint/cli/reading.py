"""Reads what flags hold or point to: a text file, a JSON object, or NAME=VALUE pairs."""

import json
from pathlib import Path
from typing import Any

from counterpoint.errors import InputError
from counterpoint.text_files import open_text

MAX_FILE_BYTES = 64 * 2**20


def read_text(path: Path, encoding: str, flag: str | None = "--encoding") -> str:
    """Read a document, without the trailing and non-breaking spaces that editors add unseen.

    `encoding` and `flag` are those of `open_text`.
    """
    with open_text(path, encoding, flag) as file:
        text = file.read(MAX_FILE_BYTES + 1)
    if len(text.encode()) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Give a part of it.")
    lines = text.replace("\xa0", " ").splitlines()
    return "\n".join(line.rstrip() for line in lines).strip()


def read_json_object(flag: str, text: str) -> dict[str, Any]:
    """Parse the value of `flag` as a JSON object. A refusal does not repeat it, as it may hold a secret."""
    expected = f"""{flag} takes a JSON object, such as '{{"key": false}}'"""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{expected}. At character {error.pos + 1}: {error.msg}.") from None
    except RecursionError:
        raise InputError(f"{expected}, and this is nested too deeply.") from None
    if not isinstance(value, dict):
        raise InputError(f"{expected}, in braces.")
    return value


def read_pairs(flag: str, pairs: list[str]) -> dict[str, Any]:
    """Parse the NAME=VALUE uses of `flag`. A value is JSON, or else text. A refusal repeats no value."""
    found: dict[str, Any] = {}
    for number, pair in enumerate(pairs, 1):
        name, equals, text = (part.strip() for part in pair.partition("="))
        name = name.lstrip("-").replace("-", "_")
        if not (name.isidentifier() and equals):
            raise InputError(f"{flag} takes NAME=VALUE, and its use number {number} is not of that form.")
        if name in found:
            raise InputError(f"{flag} takes NAME=VALUE with each name once, and {name} is repeated.")
        try:
            found[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            found[name] = read_json_object(f"{flag} {name}", text) if text.startswith("{") else text
    return found
