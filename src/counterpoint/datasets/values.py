"""Turns a cell's value into the text, the list or the object that a field holds.

Each function takes the field's `name` for its messages, and raises `InputError` for a bad value.
"""

import json
import math
import re
import unicodedata
from dataclasses import replace
from typing import Any

from counterpoint.datasets.columns import choice_label
from counterpoint.datasets.literals import parse_literal
from counterpoint.datasets.records import Unreadable
from counterpoint.documents.document import Document
from counterpoint.errors import InputError

_TEXT_KEYS = ("text", "page_content", "content", "aliases")
# What retrievers note beside a passage, as `key: value`. Some of it would give the answer away.
_BOOKKEEPING = re.compile(
    r"((\w*_)?(id|idx|index)|(doc|p|u|uu)id|has_?answer|is_?(gold|supporting|selected)|metadata|embedding): "
    r"|(\w*_)?(score|rank): -?[\d.]+(e-?\d+)?$|type: (document|text)$",
    re.IGNORECASE,
)


class _TitledText(Document):
    """A row's document, whose text has its title in it already."""

    @property
    def heading(self) -> str:
        """Nothing."""
        return ""


def tidy(text: str) -> str:
    """Strip the space around a text, and put it in Unicode's NFC form."""
    return unicodedata.normalize("NFC", text.strip())


def read_scalar(name: str, value: object) -> str:
    """Return a string, number or date as text. A missing value is the empty string."""
    if isinstance(value, Unreadable):
        raise InputError(f"its {name} {value.reason}")
    if isinstance(value, list | dict | bytes):
        raise InputError(
            f"its {name} must be text, not {value!r:.60}. For a part of it, use --column {name}=COLUMN.KEY."
        )
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value).replace("\r\n", "\n")


def read_structure(name: str, value: Any) -> Any:
    """Return a list or an object, which may be written as text, or `None` for an empty cell."""
    if isinstance(value, list | dict):
        return value
    text = read_scalar(name, value).strip()
    if text in ("", "null"):
        return None
    parsed = parse_literal(text)
    if isinstance(parsed, Unreadable):
        raise InputError(f"its {name} {parsed.reason}")
    if parsed is None:
        raise InputError(f"its {name} must be a JSON list or object, not {text!r:.60}.")
    return parsed


def unpack(value: Any, separator: str | None) -> Any:
    """Return the list of texts that a string spells out, or parts by `separator`. Other values stay."""
    if not isinstance(value, str):
        return value
    parsed = parse_literal(value)
    if isinstance(parsed, Unreadable) or (parsed is not None and _holds_texts(parsed)):
        return parsed
    if not separator or separator not in value:
        return value
    parts = value.split(separator)
    # The bars in P(A|B), {x | x > 0} and |x| + 1 part nothing.
    is_inside_brackets = any(_opens_a_bracket(part) for part in parts[:-1])
    return value if is_inside_brackets or not all(map(str.strip, parts[:-1])) else parts


def _opens_a_bracket(text: str) -> bool:
    return sum(map(text.count, "([{")) > sum(map(text.count, ")]}"))


def read_texts(name: str, value: Any) -> list[str]:
    """Return every text in a value: a scalar, a list, or an object such as SQuAD's `{"text": [...]}`."""
    if isinstance(value, list):
        return [text for item in value for text in read_texts(name, item)]
    if isinstance(value, dict) and (key := _text_key(value)):
        texts = read_texts(name, value[key])
        # TriviaQA has the usual form of an answer under `value`, and the others under `aliases`.
        usual = read_texts(name, value.get("value")) if key == "aliases" else []
        return texts + [text for text in usual if text not in texts]
    text = read_scalar(name, value)
    return [text] if text else []


def read_documents(name: str, value: Any, from_table: bool) -> list[Document]:
    """Return the documents in a value that are not blank. Each text opens with its title, if it has one.

    `from_table` says that the file can hold a list only as text.
    """
    if isinstance(value, str):
        parsed = unpack(value, None)
        items = parsed if isinstance(parsed, list) else [parsed]
        if isinstance(parsed, Unreadable) or all(_is_written_document(item, from_table) for item in items):
            value = parsed
    return [replace(found, text=tidy(found.text)) for found in _documents(name, value) if found.text.strip()]


def read_choices(value: Any) -> tuple[list[str], list[str]]:
    """Return the choices, and the file's own label for each in lower case. A bare list has no labels."""
    items, labels = value, []
    if isinstance(value, dict) and _is_labelled(value):
        items, labels = list(value.values()), list(value)
    elif isinstance(value, dict) and "text" in value:
        items, labels = value["text"], read_texts("choices", value.get("label"))
    elif isinstance(value, list) and all(isinstance(item, dict) and "label" in item for item in value):
        labels = [item["label"] for item in value]
    if not isinstance(items, list):
        return [text for text in read_texts("choices", items) if text.strip()], []
    # An empty choice keeps its place, or the answer would point at its neighbour.
    choices = [text for item in items for text in read_texts("choices", item) or [""]]
    labels = [choice_label(label) or str(label).casefold() for label in labels]
    return choices, labels if len(set(labels)) == len(choices) else []


def _text_key(value: dict[str, Any]) -> str | None:
    return next((key for key in _TEXT_KEYS if key in value), None)


def _is_labelled(value: dict[str, Any]) -> bool:
    """Whether an object is such as `{"A": "Paris", "B": "Rome"}`."""
    return len(value) > 1 and all(key.isdecimal() or choice_label(key) for key in value)


def _holds_texts(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_holds_texts, value))
    return not isinstance(value, dict) or bool(_text_key(value)) or _is_labelled(value)


def _is_written_document(item: object, from_table: bool) -> bool:
    """Where a file could have held an object and has a string, the object is unpacked only without loss."""
    if isinstance(item, dict):
        return bool(_text_key(item)) and (from_table or item.keys() <= {"title", *_TEXT_KEYS})
    return isinstance(item, str) or (item is None and from_table)


def _documents(name: str, value: Any) -> list[Document]:
    if isinstance(value, list):
        return [document for item in value for document in _documents(name, item)]
    if not (isinstance(value, dict) and (text_key := _text_key(value))):
        return list(map(Document, read_texts(name, value)))
    if value[text_key] and isinstance(value[text_key], list):
        # Data sets hold a list of objects as an object of lists.
        count = len(value[text_key])
        lists = {key: item for key, item in value.items() if isinstance(item, list) and len(item) == count}
        objects = [value | {key: item[index] for key, item in lists.items()} for index in range(count)]
        return _documents(name, objects)
    titles = read_texts(name, value.get("title"))
    lines = [*titles, *(document.text for document in _documents(name, value[text_key]))]
    for key, item in value.items():
        if key not in ("title", text_key):
            text = str(item or "") if isinstance(item, list | dict | bytes) else read_scalar(name, item)
            if text and not _BOOKKEEPING.match(f"{key}: {text}"):
                lines.append(f"{key}: {text}")
    given_id, metadata = value.get("id"), value.get("metadata")
    # Through JSON, because a Parquet file can hold dates and NaN, and the output cannot.
    metadata = json.loads(json.dumps(metadata, default=str), parse_constant=lambda _: None)
    document = _TitledText(
        "\n".join(lines),
        tidy(" ".join(titles)) or None,
        given_id if isinstance(given_id, str | int) else None,
        metadata if isinstance(metadata, dict) else None,
    )
    return [document]
