"""Translates what every route's body holds, the decoding options and the documents, for the library."""

import json
from collections.abc import Sequence
from typing import Any

from counterpoint.documents.document import Document, TitledText
from counterpoint.methods import Method
from counterpoint.methods.base import Lookahead
from counterpoint.options import DecodingOptions
from counterpoint.server.body import DocumentObject, RequestBody
from counterpoint.server.errors import ApiError, check_limit, refusal
from counterpoint.server.settings import ServerSettings

# What OpenAI's API samples at when a request gives no temperature.
SAMPLING_TEMPERATURE = 1.0
MAX_SCHEMA_CHARACTERS = 1_000_000


def decoding_options(body: RequestBody, method: Method, settings: ServerSettings) -> dict[str, Any]:
    """The body's decoding options over the operator's defaults. Refuses what is over a limit."""
    given = body.model_dump(include=set(DecodingOptions.model_fields), exclude_none=True, by_alias=True)
    options = {**settings.options, **(settings.checking if given.get("check") else {}), **given}
    # OpenAI's top_p of 0 keeps the best token, and other servers' top_k of -1 keeps all.
    if body.top_p == 0:
        options["top_p"] = 1e-9
    if body.top_k == -1:
        options["top_k"] = 0
    if "stop" in given:  # forms send an empty field as an empty string
        options["stop"] = [
            stop for stop in ([body.stop] if isinstance(body.stop, str) else given["stop"]) if stop
        ]
    answer_format = body.response_format
    if answer_format and answer_format.json_schema and answer_format.type != "json_schema":
        raise refusal("response_format.json_schema", "needs the type json_schema. Set it, or drop this.")
    check_schema_size("response_format", given.get("response_format"))

    limits, beams = settings.limits, options.get("beams", 1)
    check_limit("max_tokens", options.get("max_tokens", 1), limits.max_output_tokens, "--max-output-tokens")
    check_limit("beams", beams, limits.max_beams, "--max-beams")
    if isinstance(method, Lookahead):
        check_limit("candidates", method.width, limits.max_beams, "--max-beams")

    asks_to_sample = _option_that_samples(body.n, options)
    if asks_to_sample and "temperature" not in given and not options.get("temperature"):
        if beams > 1 or isinstance(method, Lookahead):
            search = "beam search" if beams > 1 else method.name
            raise refusal(asks_to_sample, f"asks for sampling, and {search} cannot sample. Drop it.")
        options["temperature"] = SAMPLING_TEMPERATURE
    return options


def check_schema_size(param: str, schemas: object) -> None:
    """Refuses JSON schemas that are too long to compile into a grammar quickly."""
    length = len(json.dumps(schemas, ensure_ascii=False))
    if length > MAX_SCHEMA_CHARACTERS:
        message = f"{param} has {length} characters, and the limit is {MAX_SCHEMA_CHARACTERS}. Shorten it."
        raise ApiError(400, message, param=param, code="limit_exceeded")


def _option_that_samples(n: int, options: dict[str, Any]) -> str | None:
    """The name of a field that is set, and that would do nothing unless the request sampled."""
    if n > 1:
        return "n"
    if 1e-9 < options.get("top_p", 1) < 1:
        return "top_p"
    if options.get("top_k", 0) > 1:
        return "top_k"
    return "min_p" if 0 < options.get("min_p", 0) < 1 else None


def read_documents(
    documents: Sequence[str | DocumentObject], settings: ServerSettings
) -> tuple[list[Document], list[str]]:
    """A body's documents, or none if all are blank, and notes on what was not read."""
    check_limit("documents", len(documents), settings.limits.max_documents, "--max-documents")
    read = []
    unread: dict[str, None] = {}
    for index, document in enumerate(documents):
        if isinstance(document, str):
            read.append(Document(document))
            continue
        read.append(_as_document(document, f"documents.{index}"))
        for name, value in (document.model_extra or {}).items():
            if value is not None:
                unread[name] = None
    note = (
        f"The model was not shown these fields of the documents: {', '.join(unread):.200}. Put them in data."
    )
    # Blank ones stay among the others, as citations count from the start of the list.
    return read if any(document.text.strip() for document in read) else [], [note] if unread else []


def wording(body: RequestBody, has_documents: bool, settings: ServerSettings) -> dict[str, Any]:
    """The request's `template` and `topic`. The operator's template words only requests with documents."""
    if body.template is not None and body.given_documents is None:
        raise refusal("template", "words the documents and the question. Send documents, or drop it.")
    template = body.template or (settings.template if has_documents else None)
    return {"template": template, "topic": body.topic}


def finite(value: Any) -> Any:
    """A client's JSON with null for each NaN and infinity, which Python writes and a response cannot hold."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def _as_document(document: DocumentObject, place: str) -> Document:
    """Its text starts with its title, so that a citation's offsets count in all that the model read."""
    fields = document.data if isinstance(document.data, dict) else {}
    title = document.title or fields.get("title")
    id = document.id if isinstance(document.id, str | int | None) else json.dumps(document.id)
    given = document.metadata
    metadata = {"metadata": given} if given is not None and not isinstance(given, dict) else given or {}
    kept = finite((document.model_extra or {}) | metadata) or None
    return TitledText(_document_text(document, place), title if isinstance(title, str) else None, id, kept)


def _document_text(document: DocumentObject, place: str) -> str:
    if document.text is None and document.data is None:
        raise ApiError(400, f"{place} must be a string, or have text or data.", param=place)
    data = _as_lines(document.data) if isinstance(document.data, dict) else document.data
    text = "\n".join(filter(None, (document.text, data)))
    return f"{document.title}\n{text}" if document.title and text.strip() else text


def _as_lines(data: dict[str, Any]) -> str:
    written = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in data.items()
        if value is not None and str(value).strip()
    }
    # So that {data: {title, text}} reads as {title, text} does.
    lines = [written.pop(name) for name in ("title", "text") if name in written]
    lines += [f"{name}: {value}" for name, value in written.items()]
    return "\n".join(lines)
