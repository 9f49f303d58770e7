"""Migrates the requests of runs and evaluations of format version 1, so that they finish as they began."""

from dataclasses import replace

from counterpoint.request import Request

# Where version 1 looked for context in messages. Its predictions are keyed on this list.
RELEASED_DELIMITERS = (
    ("<context>", "</context>"),
    (f"\n{'-' * 21}\n", f"\n{'-' * 21}\n"),
    (f"\n{'-' * 20}\n", f"\n{'-' * 20}\n"),
    (f"more context below.\n{'-' * 12}\n", f"\n{'-' * 12}\n"),
    ("documents for the context:\n\n  ", "\n\n  Instruction: Based on the above documents"),
    (f"make up an answer.\n{'-' * 16}\n", ""),
    ("don't try to make up an answer.\n\n", "\n\nQuestion:"),
)


def with_released_delimiters(request: Request) -> Request:
    """Return a row's request so that it looks for context in its messages only where version 1 did."""
    if request.messages is None or request.context or request.template or request.find_context is False:
        return request
    pairs = (*(request.context_between or ()), *RELEASED_DELIMITERS)
    return replace(request, context_between=pairs, context_in_tools=True, find_context=None)
