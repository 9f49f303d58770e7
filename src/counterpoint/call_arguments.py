"""Turns the arguments of an `LLM`'s calls into requests."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, TypeGuard

from counterpoint.documents.excerpts import context_items, document_texts
from counterpoint.errors import InputError
from counterpoint.methods import parse_method
from counterpoint.options import read_options
from counterpoint.request import CheckRequest, Request, RequestArguments, RequestFields


def is_list(request: object) -> TypeGuard[Iterable[str | Request]]:
    """Whether a call was given many requests, and not one."""
    return isinstance(request, Iterable) and not isinstance(request, str | Mapping)


def check_arguments(arguments: RequestArguments) -> None:
    """A mistake in what all requests share is raised once, not reported for each."""
    read_options(
        {name: value for name, value in arguments.items() if name not in RequestFields.__annotations__}
    )
    method = arguments.get("method")
    if method is not None:
        parse_method(method)


def read_shared_files(arguments: RequestArguments) -> None:
    """Reads the files of a context that many requests share, once for them all."""
    if any(isinstance(item, os.PathLike) for item in context_items(arguments.get("context"))):
        arguments["context"] = document_texts(arguments["context"])


def as_request(item: object, arguments: Mapping[str, Any]) -> Request:
    """The item as a `Request`, with the call's `arguments` in the fields that it leaves unset."""
    if not isinstance(item, str | Request | None):
        raise InputError(
            f"Expected a question or a Request, not {item!r:.80}. A conversation goes in messages=."
        )
    request = item if isinstance(item, Request) else Request(item)
    unset = {field.name for field in fields(request) if getattr(request, field.name) is None}
    return replace(request, **{name: value for name, value in arguments.items() if name in unset})


def as_check(item: object, arguments: Mapping[str, Any]) -> CheckRequest:
    """The item as a `CheckRequest`, filled in as by `as_request`."""
    if isinstance(item, Mapping) and "answer" in item:
        given = {name: item[name] for name in ("question", "messages", "context") if name in item}
        item = CheckRequest(item["answer"], Request(**{"context": item.get("documents"), **given}))
    if isinstance(item, str):
        item = CheckRequest(item)
    if not (isinstance(item, CheckRequest) and isinstance(item.answer, str)):
        raise InputError(f"Expected the text of an answer, or a CheckRequest, not {item!r:.80}.")
    return CheckRequest(item.answer, as_request(item.request, arguments))


def method_asked(item: object, arguments: RequestArguments) -> object:
    """The method that a failed item asked for, as it was given."""
    return getattr(item, "method", None) or arguments.get("method") or ""
