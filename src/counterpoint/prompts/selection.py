"""Settles which documents a request's prompts hold: it reads the files, and applies `retrieve`."""

from dataclasses import replace

from counterpoint.documents.excerpts import document_texts
from counterpoint.errors import InputError
from counterpoint.prompts.context import RequestContext
from counterpoint.request import Request

NO_MATCH = "No passage shares a word with the question, so the model read only the first ones."
NOT_RETRIEVED = "retrieve picks among documents that are given apart, so the marked context was read whole."


def with_documents_read(request: Request) -> Request:
    """Return the request with each of its files read, so that no later step reads one again."""
    if request.context is None:
        return request
    return replace(request, context=document_texts(request.context))


def with_passages_picked(request: Request, count: int | None, answer: str = "") -> tuple[Request, list[str]]:
    """Return the request with only the `count` passages that best fit it, and notes for the user.

    `answer` is one that is to be checked, whose words count too.
    """
    source = RequestContext(request)
    if count is None or not source.has_context:
        return request, []
    if source.passages or request.contrast_prompt is not None:
        return request, [NOT_RETRIEVED]
    # A follow-up such as "And when?" leans on the question before it, which counts half as much.
    earlier = [turn["content"] for turn in source.turns if turn["role"] == "user"][-2:-1]
    query = " ".join([source.question, source.question, *earlier, request.topic or "", answer])
    if not query.strip():
        raise InputError("retrieve picks the passages that fit a question or a topic, and there is none.")

    from counterpoint.documents.retrieval import pick_passages  # bm25s is slow to import

    passages, any_fits = pick_passages(document_texts(request.context), query, count)
    return replace(request, context=passages), [] if any_fits else [NO_MATCH]
