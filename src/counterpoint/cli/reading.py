"""Reads the files and JSON that flags point to."""

import json
from pathlib import Path
from typing import Any

from counterpoint.errors import InputError

MAX_FILE_BYTES = 64 * 2**20


def read_text(path: Path, encoding: str) -> str:
    """A text file, less what editors add unseen and a tokenizer would read."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Give a part of it.")
        text = data.decode(encoding)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except LookupError:
        raise InputError(f"Unknown --encoding {encoding!r}. Use a name such as utf-16 or cp1252.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f"{path} is not {encoding} text. Save it as plain text in UTF-8, or name its encoding with "
            "--encoding, such as utf-16 or cp1252."
        )
    lines = text.removeprefix("\ufeff").replace("\xa0", " ").splitlines()
    return "\n".join(line.rstrip() for line in lines).strip()


def read_json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = None
    if not isinstance(value, dict):
        raise InputError(f"""{flag} takes a JSON object, such as '{{"key": false}}', not {text!r}.""")
    return value


def read_pairs(flag: str, pairs: list[str]) -> dict[str, Any]:
    """Each value is JSON, or else text."""
    found: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        name = name.lstrip("-").replace("-", "_")
        if not (name and equals) or name in found:
            raise InputError(f"{flag} takes NAME=VALUE, with each name once, not {pair!r}.")
        try:
            found[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            found[name] = read_json_object(f"{flag} {name}", text) if text.startswith("{") else text
    return found
