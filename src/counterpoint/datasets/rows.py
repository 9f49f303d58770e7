"""One row of a user's file, and how its cells become text and lists."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from counterpoint.datasets.columns import OPTION_FIELDS, look_up
from counterpoint.datasets.records import Unreadable
from counterpoint.errors import InputError
from counterpoint.prompts.inline import STOCK_DELIMITERS, Delimiters
from counterpoint.prompts.messages import Message
from counterpoint.prompts.templates import find_template
from counterpoint.request import Request, is_list_of

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_PYTHON_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED})\s*+,?\s*+)*+\]")
_TEXT_KEYS = ("text", "page_content", "content", "aliases")


@dataclass(frozen=True)
class Row:
    id: str | int
    place: str
    """The file and line, for messages."""
    error: str | None = None
    """Why the row cannot be used. Its other fields are then empty."""
    question: str | None = None
    context: tuple[str, ...] = ()
    messages: Sequence[Message] | None = None
    prompt: str | None = None
    contrast_prompt: str | None = None
    context_between: tuple[Delimiters, ...] = ()
    text: str | None = None
    topic: str | None = None
    answers: tuple[str, ...] = ()
    answer: str | int | None = None
    """From a column named in the singular. In multiple choice it says which choice is right."""
    original_answers: tuple[str, ...] = ()
    reference: str | None = None
    choices: tuple[str, ...] = ()
    unit: str | None = None
    language: str | None = None
    fact_source: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The row's own method, template and decoding options."""
    cells: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Every column as it was read."""

    def request(self, **changes: Any) -> Request:
        """The row's prompt fields, with no topic and no options."""
        fields: dict[str, Any] = {
            "question": self.question,
            "context": self.context or None,
            "messages": self.messages,
            "prompt": self.prompt,
            "contrast_prompt": self.contrast_prompt,
            "context_between": self.context_between or None,
            "context_in_tools": bool(self.messages and self.context_between) or None,
        }
        return Request(**fields | changes)

    def worded_request(self, template: str | None = None, topic: str | None = None, **more: Any) -> Request:
        """A document with no question asks for a summary. The row's topic counts if it has a place."""
        if self.context and not (self.question or self.prompt or self.messages):
            template = template or ("summary-topic" if self.topic or topic else "summary")
        if self.topic and find_template(template).uses("topic"):
            topic = self.topic
        return self.request(template=template, topic=topic, **more)

    def label(self, column: str) -> str | None:
        """Any column's value as text, or `None` if the row has no such column."""
        if not (found := look_up(self.cells, column)):
            return None
        if isinstance(value := found[0], Unreadable):
            return value.label
        return _tidy(
            _text(value) if _is_scalar(value) else json.dumps(value, ensure_ascii=False, default=str)
        )


def read_id(value: object) -> str | int | None:
    if type(value) is int:
        return value
    return _cell("id", value).strip() or None


def read_fields(
    values: Mapping[str, Any], separator: str, delimiters: Sequence[Delimiters]
) -> dict[str, Any]:
    """A `Row`'s fields, from a record's values by field."""

    def prose(name: str) -> str | None:
        return _tidy(_cell(name, values.get(name))) or None

    def verbatim(name: str) -> str | None:
        text = value if isinstance(value := values.get(name), str) else _cell(name, value)
        return text if text.strip() else None

    def items(name: str, separator: str = separator) -> tuple[str, ...]:
        return tuple(_tidy(item) for item in _items(name, values.get(name), separator))

    fields: dict[str, Any] = {name: prose(name) for name in ("question", "topic", "unit", "language")}
    fields |= {name: verbatim(name) for name in ("prompt", "contrast_prompt", "text", "reference")}
    fields["context"] = tuple(filter(None, items("context", "")))
    fields["fact_source"] = "\n\n".join(items("fact_source", "")) or None
    fields["choices"] = items("choices")
    fields["original_answers"] = tuple(filter(None, items("original_answers")))
    fields["answers"] = tuple(filter(None, items("answers") or items("answer")))
    if not items("answers") and len(fields["answers"]) == 1:
        fields["answer"] = values["answer"] if type(values["answer"]) is int else fields["answers"][0]
    if fields["prompt"] and isinstance(values.get("contrast_prompt"), str):
        fields["contrast_prompt"] = values["contrast_prompt"]

    if (messages := _structure("messages", values.get("messages"))) is not None:
        if not (messages and is_list_of(messages, Mapping)):
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
        messages = [{key: value for key, value in turn.items() if value is not None} for turn in messages]
        # A log may end with the answer that was given.
        if len(messages) > 1 and messages[-1].get("role") == "assistant":
            given = messages.pop().get("content")
            fields["reference"] = fields["reference"] or (given if isinstance(given, str) else None)
        fields["messages"] = messages
    if (messages or fields["prompt"]) and not fields["context"] and fields["contrast_prompt"] is None:
        fields["context_between"] = (*delimiters, *(STOCK_DELIMITERS if messages else ()))

    options = {name: _option(name, values.get(name)) for name in OPTION_FIELDS}
    if tools := options.pop("tools"):
        options["chat_template_kwargs"] = {"tools": tools, **(options["chat_template_kwargs"] or {})}
    fields["options"] = {name: value for name, value in options.items() if value is not None}
    return fields


def _is_scalar(value: object) -> bool:
    return not isinstance(value, list | dict)


def _text(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value).replace("\r\n", "\n")


def _cell(name: str, value: object) -> str:
    if isinstance(value, Unreadable):
        raise InputError(f"its {name} {value.reason}")
    if not _is_scalar(value) or isinstance(value, bytes):
        raise InputError(
            f"its {name} must be text, not {value!r:.60}. For a part of it, use --column {name}=COLUMN.KEY."
        )
    return _text(value)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _items(name: str, value: Any, separator: str) -> list[str]:
    if isinstance(value, str):
        listed = _written_list(value.strip())
        if listed is None or (name == "context" and not all(isinstance(item, str | dict) for item in listed)):
            return (value.split(separator) if separator else [_text(value)]) if value.strip() else []
        value = listed
    if isinstance(value, list):
        # An empty choice keeps its place, or the answer would point at its neighbour.
        empty = [""] if name == "choices" else []
        return [
            text
            for item in value
            for text in ([_text(item)] if isinstance(item, str) else _items(name, item, "") or empty)
        ]
    if isinstance(value, dict) and (key := next((key for key in _TEXT_KEYS if key in value), None)):
        texts = _items(name, value[key] if isinstance(value[key], list) else [value[key]], "")
        title = value.get("title")
        return [f"{title}\n{text}" for text in texts] if title and isinstance(title, str) else texts
    return [text] if (text := _cell(name, value)) else []


def _written_list(text: str) -> list[Any] | None:
    """A list in one cell, as JSON, Python or NumPy prints it."""
    if not text.startswith("["):
        return None
    try:
        listed: list[Any] = json.loads(text)
    except (ValueError, RecursionError):
        if not _PYTHON_LIST.fullmatch(text):
            return None
        try:
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
        except (ValueError, SyntaxError):
            return None
    return listed


def _structure(name: str, value: Any) -> Any:
    """A list or an object, which a table holds as JSON."""
    if not _is_scalar(value):
        return value
    if not (text := _cell(name, value).strip()):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"its {name} must be JSON, not {text!r:.60}.") from None


def _option(name: str, value: Any) -> Any:
    if name in ("stop_token_ids", "chat_template_kwargs", "tools", "logit_bias", "response_format"):
        structure = _structure(name, value)
        if name == "chat_template_kwargs" and not isinstance(structure, dict | None):
            raise InputError("its chat_template_kwargs must be a JSON object.")
        return structure
    if name == "stop":
        return _items(name, value, "") or ([value] if isinstance(value, str) and value else None)
    text = _cell(name, value).strip()
    return (text if isinstance(value, str) else value) if text else None
