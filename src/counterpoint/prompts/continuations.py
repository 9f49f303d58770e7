"""Tokenises a prompt and the continuations to score after it, as lm-evaluation-harness does."""

from collections.abc import Mapping, Sequence
from typing import Any

from counterpoint.errors import InputError
from counterpoint.prompts.fitting import BranchPrompter, check_fits, fit_prompts, prompt_tokens
from counterpoint.request import Request, TokenQuery, is_list_of

# Tokenised after its prompt, a continuation can be a little longer than by itself.
JOIN_TOKENS = 2


def split_continuations(
    request: Request,
    readers: Sequence[BranchPrompter],
    template_arguments: Mapping[str, Any],
    continuations: Sequence[str],
    *,
    truncate: bool,
    has_encoder: bool,
) -> tuple[list[list[int]], list[list[int]]]:
    """Returns each branch's prompt and each continuation, which is the same for every branch."""
    builder = readers[0].builder
    if request.prompt is None:
        continuations = builder.encoder.shield(continuations)

    def alone(text: str) -> list[int]:
        return builder.encoder.encode(text, add_special_tokens=False)

    room = (
        0
        if has_encoder or not truncate
        else JOIN_TOKENS + max(map(len, map(alone, continuations)), default=0)
    )
    fitted = fit_prompts(
        request, readers, template_arguments, least_room=room, wanted_room=room if truncate else None
    )
    if has_encoder:
        targets = [alone(text) for text in continuations]
        for reader in readers:
            check_fits(request, reader, 0, max(map(len, targets), default=0), truncating=True)
        return fitted.tokens, targets

    # Space that ends the prompt belongs to the next word's token, so it moves to the continuation.
    stem = fitted.texts[0].rstrip()
    space = fitted.texts[0][len(stem) :]
    prompts = [
        prompt_tokens(request, reader, text.removesuffix(space))
        for reader, text in zip(readers, fitted.texts, strict=True)
    ]
    targets = []
    for text in continuations:
        if not text:
            tokens = []
        elif stem:
            tokens = builder.tokens(request, stem + space + text)[len(prompts[0]) :]
        else:
            tokens = alone(space + text)
            tokens = tokens[tokens[0] == builder.start_token() :]
        if text and not tokens:
            raise InputError(
                f"The continuation {text!r:.80} merges into the prompt's last token, so nothing is left to "
                "score. Start it with a space, or end the prompt at a word's end."
            )
        targets.append(tokens)
    for reader, prompt in zip(readers, prompts, strict=True):
        # A continuation's last token is predicted but never fed.
        check_fits(request, reader, len(prompt), max(map(len, targets), default=1) - 1, truncating=truncate)
    return prompts, targets


def given_tokens(
    request: Request, readers: Sequence[BranchPrompter], query: TokenQuery, has_encoder: bool
) -> tuple[list[list[int]], list[list[int]]]:
    """The same for a query that is tokenised already."""
    parts = query.prompt, query.continuation
    if not all(is_list_of(part, int) and min(part, default=0) >= 0 for part in parts):
        raise InputError("A TokenQuery takes two lists of token ids.")
    tokens = list(query.prompt) or [readers[0].builder.start_token()]
    prompts = [tokens[-(reader.branch.window or 0) :] for reader in readers]
    for reader, prompt in zip(readers, prompts, strict=True):
        room = 0 if has_encoder else len(query.continuation) - 1
        check_fits(request, reader, len(prompt), room, truncating=False)
    return prompts, [list(query.continuation)]
