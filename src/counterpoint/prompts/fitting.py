"""Gives each branch its prompt, and holds it to its model's window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from counterpoint.errors import InputError, PromptTooLongError
from counterpoint.methods import Branch
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.request import Request

# No real text has more characters than this for each token, so a longer one is refused untokenised.
CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class BranchPrompter:
    """A branch, and what its prompt depends on."""

    branch: Branch
    builder: PromptBuilder
    model_name: str
    window: int | None


@dataclass(frozen=True)
class Prompts:
    texts: list[str]
    tokens: list[list[int]]
    context_characters: int
    """How much of the context they hold."""
    truncated_tokens: int = 0


def fit_prompts(
    request: Request,
    readers: Sequence[BranchPrompter],
    template_arguments: Mapping[str, Any],
    *,
    least_room: int,
    wanted_room: int | None,
) -> Prompts:
    """Leaves `least_room` tokens of each window free.

    With `wanted_room`, the context is cut to leave that many, or else half of what the question leaves.
    """

    def build(context: str) -> Prompts:
        texts = [prompt_text(request, reader, context, template_arguments) for reader in readers]
        tokens = [prompt_tokens(request, *pair) for pair in zip(readers, texts, strict=True)]
        return Prompts(texts, tokens, len(context))

    def room(prompts: Prompts) -> float:
        pairs = zip(readers, prompts.tokens, strict=True)
        return min((reader.window - len(own) for reader, own in pairs if reader.window), default=float("inf"))

    context = request.context_text
    windows = [reader.window for reader in readers if reader.window and not reader.branch.window]
    if wanted_room is None or not context or not windows:
        prompts = build(context)
    else:
        shortest = len(context) - len(context.lstrip()) + 1
        goal = max(least_room, min(wanted_room, room(build(context[:shortest])) // 2))
        # The longest start of the context that leaves the room, by bisection.
        low, high = shortest, min(len(context), min(windows) * CHARACTERS_PER_TOKEN // 2)
        if room(build(context[:high])) >= goal:
            low = high
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if room(build(context[:middle])) >= goal else (low, middle - 1)
        kept = build(context[:low])
        encoder = readers[0].builder.encoder
        cut = encoder.encode(encoder.shield(context[low:]), add_special_tokens=False)
        prompts = Prompts(kept.texts, kept.tokens, low, len(cut))

    for reader, tokens in zip(readers, prompts.tokens, strict=True):
        check_fits(request, reader, len(tokens), least_room, truncating=wanted_room is not None)
    return prompts


def check_fits(request: Request, reader: BranchPrompter, prompt: int, room: int, *, truncating: bool) -> None:
    if reader.window and prompt + room > reader.window:
        size = f"{prompt} tokens" + (f" and {room} more must follow" if room > 1 else "")
        raise _too_long(request, reader, size, truncating=truncating)


def prompt_text(
    request: Request, reader: BranchPrompter, context: str, template_arguments: Mapping[str, Any]
) -> str:
    wanted = reader.branch.context
    passage = wanted if isinstance(wanted, str) else context if wanted else reader.branch.stand_in
    if request.prompt is None:
        return reader.builder.text(request, passage, template_arguments)
    if request.passages:
        return request.prompt_with(passage)
    if isinstance(wanted, str):
        raise InputError(
            f"The {reader.branch.name} branch puts a passage in place of the context, and a verbatim prompt "
            "has no such place. Send a question and a context."
        )
    return request.prompt if wanted else request.contrast_prompt or ""


def prompt_tokens(request: Request, reader: BranchPrompter, text: str) -> list[int]:
    last = reader.branch.window
    if reader.window and not last and len(text) > reader.window * CHARACTERS_PER_TOKEN:
        raise _too_long(request, reader, f"{len(text)} characters", truncating=False)
    tokens = reader.builder.tokens(request, text)
    return tokens[-last:] if last else tokens


def _too_long(request: Request, reader: BranchPrompter, size: str, *, truncating: bool) -> PromptTooLongError:
    if request.context_text and not truncating:
        remedy = "Shorten the context, or pass --truncate (truncate=True in Python) to cut its end."
    else:
        remedy = "Shorten it: truncate cuts only a context, never a question or a verbatim prompt."
    return PromptTooLongError(
        f"The {reader.branch.name} branch's prompt has {size}, and the window of {reader.model_name} "
        f"holds {reader.window} tokens with the answer. {remedy}"
    )
