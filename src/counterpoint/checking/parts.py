"""Writes the prompts after which the model reads a text: with no documents, and with each part of them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from counterpoint.errors import PromptTooLongError
from counterpoint.prompts.encoder import TextEncoder
from counterpoint.sentences import Edges, sentence_spans

# How many tokens a model that states no window reads at once.
DEFAULT_WINDOW = 4096
# With less room than this beside the question, nothing could be judged.
LEAST_ROOM = 16


@dataclass(frozen=True)
class ReadingPlan:
    """A text's tokens, and the prompts to read them after."""

    tokens: Sequence[int]
    spans: Sequence[Edges]
    """Where each token starts and ends in the text."""
    bare_prompt: Sequence[int]
    """The prompt with no documents."""
    prompts: Sequence[Sequence[int]]
    """One with all the documents, or one for each part if they do not fit the window."""
    piece_length: int
    """How many of the text's tokens are read after a prompt at once. It is all of them, if they fit."""


def plan_reading(
    text: str,
    context: str,
    prompt_with: Callable[[str], list[int]],
    encoder: TextEncoder,
    window: int | None,
    *,
    after_space: bool,
) -> ReadingPlan:
    """Plans how a model with this `window` reads `text` after all of `context`, and after none of it.

    Args:
        text: An answer or a question.
        context: The documents, as one text.
        prompt_with: Returns the prompt's tokens for some context, or for none if that is empty.
        encoder: The model's.
        window: The most tokens that the model reads at once.
        after_space: Whether a space comes between the prompt and the text, as it does for a base model.
    """
    window = window or DEFAULT_WINDOW
    space = " " if after_space and not text[:1].isspace() else ""
    tokens, spans = encoder.encode_with_spans(space + text)
    spans = [(max(start - len(space), 0), end - len(space)) for start, end in spans]
    bare_prompt = prompt_with("")

    def prompt_leaving(room: int, part: str) -> list[int] | None:
        try:
            prompt = prompt_with(part)
        except PromptTooLongError:
            return None
        return prompt if len(prompt) + room <= window else None

    whole = prompt_leaving(len(tokens), context)
    if whole is not None and len(bare_prompt) + len(tokens) <= window:
        return ReadingPlan(tokens, spans, bare_prompt, [whole], max(len(tokens), 1))

    room = window - max(len(bare_prompt), len(prompt_with("x")))
    if room < LEAST_ROOM:
        raise PromptTooLongError(
            f"The question or conversation leaves no room for the documents in a window of {window} tokens. "
            "Shorten it."
        )
    piece_length = max(min(len(tokens), room // 2), 1)
    starts = [start for start, _ in sentence_spans(context, numbers=True)]

    def prompts_for(start: int, end: int) -> list[list[int]]:
        if not context[start:end].strip():
            return []
        if prompt := prompt_leaving(piece_length, context[start:end]):
            return [prompt]
        if end - start == 1:
            raise PromptTooLongError(f"A window of {window} tokens is too small to check this text in.")
        middle = _near_the_middle(starts, start, end)
        return prompts_for(start, middle) + prompts_for(middle, end)

    return ReadingPlan(tokens, spans, bare_prompt, prompts_for(0, len(context)), piece_length)


def _near_the_middle(sentence_starts: Sequence[int], start: int, end: int) -> int:
    """Where to halve a range: at the start of a sentence, unless the range lies within one."""
    middle = (start + end) // 2
    index = bisect_left(sentence_starts, middle)
    inside = [place for place in sentence_starts[max(index - 1, 0) : index + 1] if start < place < end]
    return min(inside, key=lambda place: abs(place - middle), default=middle)
