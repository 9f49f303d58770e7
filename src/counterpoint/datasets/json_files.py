"""Reads JSON Lines and JSON documents, and unpacks logged requests and the AdaCAD authors' format."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

from counterpoint.datasets.columns import Columns
from counterpoint.datasets.literals import TOO_DEEP, is_too_deep
from counterpoint.datasets.records import Record, TextOpener, Unreadable, bounded_lines
from counterpoint.errors import InputError, first_line, needing_extra
from counterpoint.text_files import open_text

_REQUEST_KEYS = ("body", "request")
# The fields that hold one text in a row, so that a list or an object there is a whole column.
_SCALAR_FIELDS = ("question", "prompt", "text")


def read_json(path: Path, encoding: str, columns: Columns, flag: str, is_document: bool) -> Iterator[Record]:
    """Yield the records of a JSON or JSON Lines file.

    `encoding` and `flag` are those of `open_text`. `is_document` says that the file is named as JSON.
    """
    reopen = partial(open_text, path, encoding, flag)
    with reopen() as file:
        is_array = file.read(4096).lstrip().startswith("[")
    if is_array or is_document:
        records = _read_document(path, reopen, is_array, columns)
    else:
        records = _read_lines(path, reopen)
    yield from _pair_branches(map(_unwrap_logged, records))


def _as_record(place: str, value: object) -> Record:
    if not isinstance(value, dict):
        return Record(place, Unreadable("expected a JSON object."))
    return Record(place, {name: TOO_DEEP if is_too_deep(cell) else cell for name, cell in value.items()})


def _read_lines(path: Path, reopen: TextOpener) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(path, reopen), 1):
        # Files joined end to end keep each one's byte-order mark.
        text = line.strip().removeprefix("\ufeff")
        if not text:
            continue
        try:
            yield _as_record(f"line {number}", json.loads(text))
        except RecursionError:
            yield Record(f"line {number}", Unreadable(f"it {TOO_DEEP.reason}"))
        except ValueError as error:
            reason = f"not JSON ({getattr(error, 'msg', error)}). Give one object a line."
            yield Record(f"line {number}", Unreadable(reason))


def _read_document(path: Path, reopen: TextOpener, is_array: bool, columns: Columns) -> Iterator[Record]:
    with needing_extra("eval", "Reading a JSON document"):
        import ijson

    def as_bytes(file: TextIO) -> SimpleNamespace:
        return SimpleNamespace(read=lambda size: file.read(size).encode())

    number, prefix = 0, "item"
    try:
        if not is_array:
            with reopen() as file:
                prefix = _find_list_of_rows(ijson.parse(as_bytes(file), multiple_values=True), columns)
        with reopen() as file:
            for item in ijson.items(as_bytes(file), prefix, multiple_values=True, use_float=True):
                for row in _rows_of_frame(item, columns) if prefix == "" else [item]:
                    number += 1
                    yield _as_record(f"item {number}", row)
    except ijson.JSONError as error:
        where = f" after item {number}" if number else ""
        raise InputError(f"{path} is not valid JSON{where}: {first_line(error)}") from None


def _find_list_of_rows(events: Iterable[tuple[str, str, Any]], columns: Columns) -> str:
    """Return ijson's prefix for the rows of a document such as `{"data": [...]}`, or "" if it has no list."""
    lists: dict[str, None] = {}
    for prefix, event, value in events:
        if (prefix, event) == ("", "end_map"):
            break
        if event == "map_key" and prefix == "" and value in ("messages", "context_string", *_REQUEST_KEYS):
            return ""
        if event not in ("start_array", "end_array") and "." not in prefix and columns.header_score([prefix]):
            return ""
        if event == "string" and columns.field_of(prefix.removesuffix(".item")) in _SCALAR_FIELDS:
            return ""
        if event == "map_key" and prefix.count(".") == 1 and columns.header_score([value]):
            lists[prefix] = None
    found = [prefix for prefix in lists if prefix.endswith(".item")]
    if len(found) > 1:
        names = " and ".join(repr(prefix.removesuffix(".item")) for prefix in found)
        raise InputError(f"The JSON document has rows under {names}. Save one of those lists by itself.")
    return found[0] if found else ""


def _rows_of_frame(document: Any, columns: Columns) -> list[Any]:
    """Return the rows of a table as pandas' `to_json` or a dict of lists has it. Other values are a row."""
    if not isinstance(document, dict) or not document:
        return [document]
    values = list(document.values())
    if all(isinstance(value, dict) for value in values):
        if columns.header_score(document):
            if all(value.keys() == values[0].keys() for value in values):  # orient="columns"
                return [{name: cells[index] for name, cells in document.items()} for index in values[0]]
        elif not document.keys() & _REQUEST_KEYS and columns.header_score(values[0]):  # orient="index"
            return values
    elif all(isinstance(value, list) for value in values):
        if document.keys() >= {"columns", "data"}:  # orient="split"
            names, rows = list(map(str, document["columns"])), document["data"]
            if all(isinstance(row, list) and len(row) == len(names) for row in rows):
                return [dict(zip(names, row, strict=True)) for row in rows]
        has_scalar_field = any(columns.field_of(name) in _SCALAR_FIELDS for name in document)
        if has_scalar_field and len(set(map(len, values))) == 1:
            return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]


def _unwrap_logged(record: Record) -> Record:
    """A log keeps the request under `body` or `request`, beside HTTP's own `method`."""
    if isinstance(record.values, dict):
        for key in _REQUEST_KEYS:
            inner = record.values.get(key)
            if isinstance(inner, dict) and inner.keys() & {"messages", "prompt"}:
                outer = {name: value for name, value in record.values.items() if name not in (key, "method")}
                return Record(record.place, outer | inner)
    return record


def _pair_branches(records: Iterable[Record]) -> Iterator[Record]:
    """The AdaCAD authors give each example two lines: process 0 with its context, and 1 without."""

    def values(record: Record) -> dict[str, Any]:
        return record.values if isinstance(record.values, dict) else {}

    def example(record: Record) -> tuple[bool, object]:
        paired = values(record).keys() >= {"context_string", "assigned_process"}
        return paired, values(record).get("input_index") if paired else None

    for (paired, index), group in groupby(records, example):
        if not paired:
            yield from group
            continue
        lines = list(group)
        branches = {str(values(line)["assigned_process"]): values(line) for line in lines}
        if len(lines) != 2 or branches.keys() != {"0", "1"}:
            reason = f"input_index {index} needs two adjacent lines, with assigned_process 0 and 1."
            yield Record(lines[0].place, Unreadable(reason))
        else:
            prompts = {
                "prompt": branches["0"]["context_string"],
                "contrast_prompt": branches["1"]["context_string"],
            }
            yield Record(lines[0].place, branches["0"] | prompts)
