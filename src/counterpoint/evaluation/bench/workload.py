"""The requests that a benchmark times."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from transformers import PreTrainedTokenizerBase

from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Source
from counterpoint.errors import InputError
from counterpoint.planning.checks import choose_method
from counterpoint.prompts.context import RequestContext
from counterpoint.request import Request

BARE_PROMPT_TOKENS = 20


@dataclass(frozen=True)
class RowSelection:
    """Which rows of a file to time: `count` of those within the lengths, after the first `skip` of them."""

    count: int
    skip: int
    template: str | None
    use_context: bool
    min_chars: int
    max_chars: int | None


def read_requests(source: Source, selection: RowSelection) -> list[Request]:
    """Return the selected rows as requests. Raise `InputError` if the file has too few."""
    found = (_request(row, selection) for row in source)
    fitting = (request for request in found if _fits(request, selection))
    requests = list(islice(fitting, selection.skip, selection.skip + selection.count))
    if len(requests) < selection.count:
        raise InputError(
            f"{source.name} has {len(requests)} fitting rows after --skip, and {selection.count} are "
            "needed, one of them for the warm-up. Lower --requests, or widen --min-chars and --max-chars."
        )
    return requests


def _request(row: Row, selection: RowSelection) -> Request:
    if row.error:
        raise InputError(row.error)
    try:
        request = row.worded_request(template=selection.template)
        request = request if selection.use_context else RequestContext(request).without()
        choose_method(request)
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None
    return request


def _fits(request: Request, selection: RowSelection) -> bool:
    size = RequestContext(request).length or len(request.prompt or request.question or "")
    return selection.min_chars <= size <= (selection.max_chars or size)


def share_one_document(
    requests: list[Request], tokenizer: PreTrainedTokenizerBase, size: int
) -> list[Request]:
    """Return the requests with one shared context of `size` tokens, made of their contexts in turn."""
    contexts = [RequestContext(request).text() for request in requests]
    text = "\n\n".join(filter(None, contexts))
    tokens = tokenizer.encode(f"{text}\n\n", add_special_tokens=False, verbose=False)
    if not text:
        raise InputError("--shared-context makes its document from the rows' contexts, and they have none.")
    document = str(tokenizer.decode((tokens * (size // len(tokens) + 1))[:size]))
    return [replace(request, context=document) for request in requests]


def random_requests(tokenizer: PreTrainedTokenizerBase, size: int) -> Iterator[Request]:
    """Yield prompts of `size` random words of one token each. The contrast prompt is their end."""
    generator = random.Random(0)
    ordinary = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids))
    sample = generator.sample(ordinary, min(len(ordinary), 4000))
    texts = [str(tokenizer.decode([token])).strip() for token in sample]
    words = [text for text in texts if text.isalnum()]
    single = [word for word in words if len(tokenizer.encode(f" {word}", add_special_tokens=False)) == 1]
    while True:
        prompt = generator.choices(single or words, k=size)
        yield Request(prompt=" ".join(prompt), contrast_prompt=" ".join(prompt[-BARE_PROMPT_TOKENS:]))
