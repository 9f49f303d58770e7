"""Builds each row's request from its own options, and tells those from data columns of the same names."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from counterpoint.datasets.rows import Row, how_to_leave_unread
from counterpoint.errors import InputError
from counterpoint.methods import parse_method
from counterpoint.options import DecodingOptions, read_options
from counterpoint.planning.checks import check_request
from counterpoint.prompts.templates import find_template
from counterpoint.request import Request

# A number above these is a measurement or a count. OpenAI's API takes no higher temperature.
MAX_IN_A_COLUMN = {"temperature": 2, "beams": 20}


def request_for(row: Row, defaults: Mapping[str, Any]) -> Request | str:
    """Return the row's request, or why it has none. The row's options win over `defaults`."""
    if row.error:
        return row.error
    given = {name: value for name, value in defaults.items() if value is not None}
    try:
        request = row.worded_request(context=row.documents or None, **given | dict(row.options))
        check_request(request)
    except InputError as error:
        advice = [how_to_leave_unread(name) for name, value in row.options.items() if _is_bad(name, value)]
        return " ".join([f"{row.place}: {error}", *advice])
    return request


def check_options_are_meant(row: Row, chosen_columns: Mapping[str, str]) -> None:
    """Refuse the whole run if a cell would pass as an option, but is plainly data.

    The column's other cells are then data too. A column among `chosen_columns` is always taken as an option.
    """
    for name, value in row.options.items():
        is_data = _is_named_stop(row) if name == "stop" else _is_out_of_range(name, value)
        if is_data and name not in chosen_columns:
            raise InputError(
                f"{row.place}: the column {name} would set the decoding option {name} to "
                f"{value!r:.60}. {how_to_leave_unread(name)} If it is the option, pass --column "
                f"{name}={name}."
            )


def _is_out_of_range(name: str, value: Any) -> bool:
    with suppress(ValueError, TypeError, OverflowError):
        return name in MAX_IN_A_COLUMN and not 0 <= float(value) <= MAX_IN_A_COLUMN[name]
    return False


def _is_named_stop(row: Row) -> bool:
    """Whether a stop string is a name from the row's own text, as in a timetable. END is no name."""
    text = "\n".join([row.question or "", *row.context, *row.answers])
    names = [stop for stop in row.options["stop"] if re.fullmatch(r"\w[\w .'-]+\w", stop)]
    names = [name for name in names if not (name.isupper() or name.islower())]
    return any(re.search(rf"\b{re.escape(name)}\b", text) for name in names)


def _is_bad(name: str, value: Any) -> bool:
    try:
        if name in DecodingOptions.model_fields:
            read_options({name: value})
        elif name == "method":
            parse_method(value)
        else:
            find_template(value)
    except InputError:
        return True
    return False
