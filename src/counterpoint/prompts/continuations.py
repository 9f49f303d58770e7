"""Tokenises a prompt and the continuations to score after it, as lm-evaluation-harness does."""

from collections.abc import Mapping, Sequence
from typing import Any

from counterpoint.errors import InputError
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.fitting import BranchPrompter, fit_prompts, naming_the_remedy
from counterpoint.request import Request, TokenQuery, is_list_of

# Tokenised after its prompt, a continuation can be a little longer than by itself.
JOIN_TOKENS = 2


def split_continuations(
    request: Request,
    prompters: Sequence[BranchPrompter],
    template_arguments: Mapping[str, Any],
    continuations: Sequence[str],
    *,
    truncate: bool,
    has_encoder: bool,
) -> tuple[list[list[int]], list[list[int]]]:
    """Return the token ids of each branch's prompt, and of each continuation, which all branches share.

    With `truncate`, the context is cut to leave room for the longest continuation.
    """
    builder = prompters[0].builder
    with naming_the_remedy(can_truncate=False):
        for text in continuations:
            prompters[0].check_text(text, "continuation")
    if request.prompt is None:
        continuations = builder.encoder.shield(continuations)

    room = 0
    if truncate and not has_encoder:
        room = JOIN_TOKENS + max((len(_alone(builder, text)) for text in continuations), default=0)
    fitted = fit_prompts(
        request, prompters, template_arguments, least_room=room, wanted_room=room if truncate else None
    )
    if has_encoder:
        targets = [_alone(builder, text) for text in continuations]
        with naming_the_remedy(can_truncate=False):
            for prompter in prompters:
                prompter.check_fits(0, max(map(len, targets), default=0))
        return fitted.tokens, targets

    # Space that ends the prompt belongs to the next word's token, so it moves to the continuation.
    stem = fitted.texts[0].rstrip()
    space = fitted.texts[0][len(stem) :]
    with naming_the_remedy(can_truncate=not truncate and RequestContext(request).length > 0):
        prompts = [
            prompter.tokens(request, text.removesuffix(space))
            for prompter, text in zip(prompters, fitted.texts, strict=True)
        ]
        targets = [
            _tokens_after(builder, request, stem, len(prompts[0]), space + text) if text else []
            for text in continuations
        ]
        for prompter, prompt in zip(prompters, prompts, strict=True):
            # A continuation's last token is predicted but never fed.
            prompter.check_fits(len(prompt), max(map(len, targets), default=1) - 1)
    return prompts, targets


def given_tokens(
    request: Request, prompters: Sequence[BranchPrompter], query: TokenQuery, has_encoder: bool
) -> tuple[list[list[int]], list[list[int]]]:
    """Return the same as `split_continuations`, for a query that is tokenised already."""
    for part in (query.prompt, query.continuation):
        if not is_list_of(part, int) or min(part, default=0) < 0:
            raise InputError("A TokenQuery takes two lists of token ids.")
    tokens = list(query.prompt) or [prompters[0].builder.start_token()]
    prompts = [tokens[-(prompter.branch.window or 0) :] for prompter in prompters]
    with naming_the_remedy(can_truncate=False):
        for prompter, prompt in zip(prompters, prompts, strict=True):
            prompter.check_fits(len(prompt), 0 if has_encoder else len(query.continuation) - 1)
    return prompts, [list(query.continuation)]


def _alone(builder: PromptBuilder, text: str) -> list[int]:
    return builder.encoder.encode(text, add_special_tokens=False)


def _tokens_after(builder: PromptBuilder, request: Request, stem: str, count: int, text: str) -> list[int]:
    """The tokens that `text` adds to the prompt `stem`, which has `count` tokens by itself."""
    if stem:
        tokens = builder.tokens(request, stem + text)[count:]
    else:
        tokens = _alone(builder, text)
        if tokens[:1] == [builder.start_token()]:
            tokens = tokens[1:]
    if not tokens:
        raise InputError(
            f"The continuation {text!r:.80} merges into the prompt's last token, so nothing is left to "
            "score. Start it with a space, or end the prompt at a word's end."
        )
    return tokens
