"""`POST /v1/check`: the body, and its translation for the library."""

from typing import Annotated

from pydantic import Field

from counterpoint.request import CheckRequest, Request
from counterpoint.server.body import Count, DocumentObject, List, Salt, Spec, StrictModel
from counterpoint.server.settings import ServerSettings
from counterpoint.server.translate import read_documents
from counterpoint.server.turns import ChatMessage, read_messages


class CheckBody(StrictModel):
    """An answer and its documents, with the question or the conversation if there is one."""

    answer: str
    documents: List[str | DocumentObject]
    question: str | None = None
    messages: Annotated[List[ChatMessage], Field(min_length=1, max_length=10_000)] | None = None
    check_threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    retrieve: Count | None = None
    cache_salt: Salt | None = None
    model: Spec | None = None
    """Clients send it with everything. The server has one model, so it is ignored."""


def read_check(raw: bytes, settings: ServerSettings) -> tuple[CheckRequest, str | None, list[str]]:
    """Parses a body. Returns what to check, the cache salt, and notes on what was not read."""
    body = CheckBody.read(raw, settings.limits)
    documents, notes = read_documents(body.documents, settings)
    messages = read_messages(body.messages or [], settings.limits)
    request = Request(
        body.question,
        messages=messages or None,
        context=documents,
        check_threshold=body.check_threshold,
        retrieve=body.retrieve,
    )
    return CheckRequest(body.answer, request), body.cache_salt, notes
