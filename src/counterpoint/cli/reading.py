"""Reads what flags hold or point to: documents, a JSON object, or NAME=VALUE pairs."""

import json
from pathlib import Path
from typing import Any

from counterpoint.documents.document import Document
from counterpoint.documents.files import read_documents
from counterpoint.errors import InputError


def read_context(texts: list[str] | None, paths: list[Path] | None, encoding: str) -> list[Document] | None:
    """Return the documents of `--context`, and then those of `--context-file`, or `None` without either."""
    documents = [Document(text) for text in texts or []]
    for path in paths or []:
        documents += read_documents(path, encoding, encoding_flag="--encoding")
    return documents or None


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
