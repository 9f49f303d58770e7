"""JSON Lines and JSON, and the two shapes of record that need unpacking."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

from counterpoint.datasets.columns import Columns
from counterpoint.datasets.records import Record, Unreadable, as_record, bounded_lines, open_text
from counterpoint.errors import InputError, first_line, needing_extra


def read_json(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_array or path.suffix.lower() == ".json":
            records = _document(file, is_array, columns)
        else:
            records = _lines(file)
        yield from _pair_branches(map(_unwrap_logged, records))


def _lines(file: TextIO) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(file), 1):
        # Files joined end to end keep each one's byte-order mark.
        if text := line.strip().removeprefix("\ufeff"):
            try:
                yield as_record(f"line {number}", json.loads(text))
            except (ValueError, RecursionError) as error:
                reason = f"not JSON ({getattr(error, 'msg', error)}). Give one object a line."
                yield Record(f"line {number}", Unreadable(reason))


def _document(file: TextIO, is_array: bool, columns: Columns) -> Iterator[Record]:
    with needing_extra("eval", "Reading a JSON document"):
        import ijson

    as_bytes = SimpleNamespace(read=lambda size: file.read(size).encode())
    number = 0
    try:
        prefix = "item" if is_array else _list_inside(ijson.parse(as_bytes, multiple_values=True), columns)
        file.seek(0)
        for number, item in enumerate(ijson.items(as_bytes, prefix, multiple_values=True, use_float=True), 1):
            yield as_record(f"item {number}", item)
    except ijson.JSONError as error:
        where = f" after item {number}" if number else ""
        raise InputError(f"{file.name} is not valid JSON{where}: {first_line(error)}") from None


def _list_inside(events: Iterable[tuple[str, str, Any]], columns: Columns) -> str:
    """Where the rows are, in a document such as `{"version": 1, "data": [...]}`."""
    lists: dict[str, None] = {}
    for prefix, event, value in events:
        if (prefix, event) == ("", "end_map"):
            break
        if event == "map_key" and prefix == "" and value in ("messages", "context_string", "body", "request"):
            return ""
        if event not in ("start_array", "end_array") and "." not in prefix and columns.header_score([prefix]):
            return ""
        if event == "map_key" and prefix.count(".") == 1 and columns.header_score([value]):
            lists[prefix] = None
    found = [prefix for prefix in lists if prefix.endswith(".item")]
    if len(found) > 1:
        names = " and ".join(repr(prefix.removesuffix(".item")) for prefix in found)
        raise InputError(f"The JSON document has rows under {names}. Save one of those lists by itself.")
    return found[0] if found else ""


def _unwrap_logged(record: Record) -> Record:
    """A log keeps the request under `body` or `request`, beside HTTP's own `method`."""
    if isinstance(record.values, dict):
        for key in ("body", "request"):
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
            prompt, contrast_prompt = (branches[process]["context_string"] for process in "01")
            yield Record(
                lines[0].place, branches["0"] | {"prompt": prompt, "contrast_prompt": contrast_prompt}
            )
