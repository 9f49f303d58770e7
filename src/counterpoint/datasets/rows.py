"""The `Row`: one row of a user's file, with each field in the type that the rest of the program expects."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from counterpoint.datasets.columns import OPTION_FIELDS, choice_label, look_up
from counterpoint.datasets.literals import parse_literal
from counterpoint.datasets.records import Unreadable
from counterpoint.datasets.values import (
    read_choices,
    read_documents,
    read_scalar,
    read_structure,
    read_texts,
    tidy,
    unpack,
)
from counterpoint.documents.document import Document
from counterpoint.errors import InputError
from counterpoint.prompts.layouts import Delimiters
from counterpoint.prompts.templates import find_template
from counterpoint.request import Message, Request, is_list_of

_STRUCTURED_OPTIONS = ("stop_token_ids", "chat_template_kwargs", "tools", "logit_bias", "response_format")


@dataclass(frozen=True)
class Row:
    """What one row asks, and what it gives to score the answer by. docs/files.md describes the fields."""

    id: str | int
    place: str
    """The file and line, for messages."""
    error: str | None = None
    """Why the row cannot be used. Its other fields are then empty."""
    question: str | None = None
    context: tuple[str, ...] = ()
    documents: tuple[Document, ...] = field(default=(), repr=False)
    """The same texts, with their titles, ids and metadata."""
    messages: Sequence[Message] | None = None
    prompt: str | None = None
    contrast_prompt: str | None = None
    context_between: tuple[Delimiters, ...] = ()
    text: str | None = None
    topic: str | None = None
    answers: tuple[str, ...] = ()
    answer: str | int | None = None
    """From a column named in the singular. In multiple choice it says which choice is right."""
    unanswerable: bool = False
    """Whether the gold is an empty list, and not merely missing."""
    original_answers: tuple[str, ...] = ()
    reference: str | None = None
    choices: tuple[str, ...] = ()
    choice_labels: tuple[str, ...] = ()
    """What the file calls each choice, in lower case, such as `a` or `1`. A bare list has no labels."""
    unit: str | None = None
    language: str | None = None
    fact_source: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The method, template and decoding options that the row sets."""
    cells: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Every column as it was read."""

    def request(self, **changes: Any) -> Request:
        """Return a request with the row's prompt fields and `changes`, and without its topic or options."""
        fields: dict[str, Any] = {
            "question": self.question,
            "context": self.context or None,
            "messages": self.messages,
            "prompt": self.prompt,
            "contrast_prompt": self.contrast_prompt,
            "context_between": self.context_between or None,
            "find_context": bool(self.messages and self.context_between) or None,
        }
        return Request(**fields | changes)

    def worded_request(self, template: str | None = None, topic: str | None = None, **more: Any) -> Request:
        """Like `request`, but a document with no question asks for a summary.

        The row's topic wins over `topic`, if the template has a place for one.
        """
        if self.context and not (self.question or self.prompt or self.messages):
            template = template or ("summary-topic" if self.topic or topic else "summary")
        if self.topic and find_template(template).uses("topic"):
            topic = self.topic
        return self.request(template=template, topic=topic, **more)

    def label(self, column: str) -> str | None:
        """Return any column's value as text, or `None` if the row has no such column."""
        found = look_up(self.cells, column)
        if not found:
            return None
        value = found[0]
        if isinstance(value, Unreadable):
            return value.label
        if isinstance(value, list | dict | bytes):
            return tidy(json.dumps(value, ensure_ascii=False, default=str))
        return tidy(read_scalar(column, value))


def read_id(value: object) -> str | int | None:
    """Return an id cell as an integer or a string, or `None` if it is empty."""
    if type(value) is int:
        return value
    return read_scalar("id", value).strip() or None


def read_fields(
    values: Mapping[str, Any], from_table: bool, separator: str | None, delimiters: Sequence[Delimiters]
) -> dict[str, Any]:
    """Return a `Row`'s fields. Raises `InputError` for a value that cannot serve.

    Args:
        values: A record's values by field.
        from_table: Whether the file can hold a list only as text.
        separator: What parts the items of a list in one cell, if the user named it.
        delimiters: The user's own marks around context that stands inside a prompt or messages.
    """
    fields: dict[str, Any] = {}
    for name in ("question", "topic", "unit", "language"):
        fields[name] = tidy(read_scalar(name, values.get(name))) or None
    for name in ("prompt", "contrast_prompt", "text", "reference"):
        value = values.get(name)
        verbatim = value if isinstance(value, str) else read_scalar(name, value)
        fields[name] = verbatim if verbatim.strip() else None
    if fields["prompt"] and isinstance(values.get("contrast_prompt"), str):
        fields["contrast_prompt"] = values["contrast_prompt"]  # a blank one is a prompt too

    fields["documents"] = tuple(read_documents("context", values.get("context"), from_table))
    fields["context"] = tuple(document.text for document in fields["documents"])
    facts = read_documents("fact_source", values.get("fact_source"), from_table)
    fields["fact_source"] = "\n\n".join(document.text for document in facts) or None

    messages = _read_messages(values.get("messages"))
    # A log may end with the answer that was given.
    if len(messages) > 1 and messages[-1].get("role") == "assistant":
        given = messages.pop().get("content")
        fields["reference"] = fields["reference"] or (given if isinstance(given, str) else None)
    fields["messages"] = messages or None
    if (messages or fields["prompt"]) and not fields["context"] and fields["contrast_prompt"] is None:
        fields["context_between"] = tuple(delimiters)

    fields |= _read_gold(values, from_table, separator)
    if fields["reference"]:
        fields["unanswerable"] = False
    fields["options"] = _read_options(values)
    return fields


def _tidy_all(texts: Sequence[str]) -> tuple[str, ...]:
    return tuple(tidy(text) for text in texts if text.strip())


def _read_messages(value: object) -> list[dict[str, Any]]:
    messages = read_structure("messages", value)
    if messages is None:
        return []
    if not (messages and is_list_of(messages, Mapping)):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
    # Parquet gives every message every key.
    return [{key: item for key, item in message.items() if item is not None} for message in messages]


def _read_gold(values: Mapping[str, Any], from_table: bool, separator: str | None) -> dict[str, Any]:
    choices, labels = read_choices(unpack(values.get("choices"), separator or "|"))
    if separator is None and from_table:
        separator = "|"
    plural = unpack(values.get("answers"), separator)
    if isinstance(plural, str):
        # An object with no text fails its row, as it does in JSON, where otherwise it would be the gold.
        plural = parse_literal(plural) or plural
    # JSON and Parquet have lists of their own, so there a string named in the singular is one answer.
    singular = unpack(values.get("answer"), separator) if separator else values.get("answer")
    original = unpack(values.get("original_answers"), separator)

    answers = _tidy_all(read_texts("answers", plural))
    answer: str | int | None = None
    if not answers:
        answers = _tidy_all(read_texts("answer", singular))
        if len(answers) == 1:
            answer = singular if type(singular) is int else answers[0]
    # An answer may name the column of its choice, as `option_2` does.
    if isinstance(answer, str) and len(answer) > 1 and answer not in choices:
        label = choice_label(answer)
        if label and label in labels:
            answer, answers = label, (label,)
    return {
        "answers": answers,
        "answer": answer,
        "unanswerable": not answers and any(isinstance(gold, list | dict) for gold in (plural, singular)),
        "original_answers": _tidy_all(read_texts("original_answers", original)),
        "choices": tuple(map(tidy, choices)),
        "choice_labels": tuple(labels),
    }


def _read_options(values: Mapping[str, Any]) -> dict[str, Any]:
    options = {}
    for name in OPTION_FIELDS:
        try:
            options[name] = _read_option(name, values.get(name))
        except InputError as error:
            raise InputError(f"{error} {how_to_leave_unread(name)}") from None
    if tools := options.pop("tools"):
        options["chat_template_kwargs"] = {"tools": tools, **(options["chat_template_kwargs"] or {})}
    return {name: value for name, value in options.items() if value is not None}


def how_to_leave_unread(option: str) -> str:
    """Return the advice for a column of data that has the name of an option."""
    return f"If the column {option} is your data and not an option, leave it unread with --column {option}=."


def _read_option(name: str, value: Any) -> Any:
    if value is None:
        return None
    if name in _STRUCTURED_OPTIONS:
        structure = read_structure(name, value)
        if name == "chat_template_kwargs" and not isinstance(structure, dict | None):
            raise InputError("its chat_template_kwargs must be a JSON object.")
        return structure
    if name == "stop":
        return read_texts(name, unpack(value, None)) or None
    text = read_scalar(name, value).strip()
    if not text:
        return None
    return text if isinstance(value, str) else value
