"""The requests that a benchmark times."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from counterpoint.errors import InputError
from counterpoint.planning import choose_method
from counterpoint.request import Request

FIELDS = ("question", "context", "topic", "prompt", "contrast_prompt")
BARE_PROMPT_TOKENS = 20


@dataclass(frozen=True)
class Selection:
    count: int
    skip: int
    template: str | None
    use_context: bool
    min_chars: int
    max_chars: int | None


def read_requests(path: Path, selection: Selection) -> list[Request]:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as lines:
            found = (
                _request(path, number, line, selection)
                for number, line in enumerate(lines, 1)
                if line.strip()
            )
            fitting = (request for request in found if _fits(request, selection))
            requests = list(islice(fitting, selection.skip, selection.skip + selection.count))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as JSON Lines in UTF-8.") from None
    if len(requests) < selection.count:
        raise InputError(
            f"{path} has {len(requests)} fitting rows after --skip, and {selection.count} are needed, one of "
            "them for the warm-up. Lower --requests, or widen --min-chars and --max-chars."
        )
    return requests


def _request(path: Path, number: int, line: str, selection: Selection) -> Request:
    try:
        row = json.loads(line)
        if not isinstance(row, dict):
            raise InputError("Expected a JSON object.")
        named = {key.strip().lower(): value for key, value in row.items()}
        fields: dict[str, Any] = {name: named.get(name) for name in FIELDS}
        if not selection.use_context:
            fields["context"] = fields["contrast_prompt"] = None
        only_a_document = fields["context"] and not (fields["question"] or fields["prompt"])
        request = Request(**fields, template=selection.template or ("summary" if only_a_document else None))
        choose_method(request)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {number}: not JSON ({error.msg}). Give one object a line.") from None
    except InputError as error:
        raise InputError(f"{path}, line {number}: {error}") from None
    return request


def _fits(request: Request, selection: Selection) -> bool:
    size = len(request.context_text or request.prompt or request.question or "")
    return selection.min_chars <= size <= (selection.max_chars or size)


def share_one_document(
    requests: list[Request], tokenizer: PreTrainedTokenizerBase, size: int
) -> list[Request]:
    """Asks every question of one document, made of the rows' contexts in turn."""
    text = "\n\n".join(request.context_text for request in requests if request.context_text)
    tokens = tokenizer.encode(f"{text}\n\n", add_special_tokens=False, verbose=False)
    if not text:
        raise InputError("--shared-context makes its document from the rows' contexts, and they have none.")
    document = str(tokenizer.decode((tokens * (size // len(tokens) + 1))[:size]))
    return [replace(request, context=document) for request in requests]


def random_requests(tokenizer: PreTrainedTokenizerBase, size: int) -> Iterator[Request]:
    """Prompts of random words, each of which is one token."""
    generator = random.Random(0)
    ordinary = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids))
    texts = (
        str(tokenizer.decode([token])).strip()
        for token in generator.sample(ordinary, min(len(ordinary), 4000))
    )
    words = [text for text in texts if text.isalnum()]
    words = [
        word for word in words if len(tokenizer.encode(f" {word}", add_special_tokens=False)) == 1
    ] or words
    while True:
        prompt = generator.choices(words, k=size)
        yield Request(prompt=" ".join(prompt), contrast_prompt=" ".join(prompt[-BARE_PROMPT_TOKENS:]))
