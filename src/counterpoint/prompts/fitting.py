"""Gives each branch its prompt, and holds it to its model's window.

Tokenising takes over a hundred bytes of memory for each character. So text is measured before it is
tokenised, and the work follows the size of the window, however much text a request holds.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from counterpoint.errors import InputError, PromptTooLongError
from counterpoint.methods import Branch
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.truncation import count_cut_tokens, truncation_notes
from counterpoint.request import Request, TokenPrompt

# No real text has more characters than this for each token, so a longer one is refused untokenised.
CHARACTERS_PER_TOKEN = 64
# The most characters in a prompt for a model that states no window, such as BLOOM, T5 or Mamba.
MAX_CHARACTERS_WITHOUT_WINDOW = 2_000_000
# A text up to this length is tokenised at once. A longer one is first tried in part.
QUICK_CHARACTERS = 100_000
# A text's start can have this many more tokens than the same characters have inside the whole text.
EDGE_TOKENS = 64


@dataclass(frozen=True)
class BranchPrompter:
    """Makes one branch's prompt. `window` is the most tokens that its model, `model_name`, can read.

    Its `PromptTooLongError`s give only the cause, so call it inside `naming_the_remedy`.
    """

    branch: Branch
    builder: PromptBuilder
    model_name: str
    window: int | None

    def text(self, source: RequestContext, context: str, template_arguments: Mapping[str, Any]) -> str:
        """Return the branch's prompt as text, where `context` is what the main branch reads as context."""
        request, wanted = source.request, self.branch.context
        if isinstance(wanted, str):
            context = wanted
        elif not wanted:
            context = self.branch.stand_in
            if self.branch.chat_stand_in is not None and self.builder.is_chat(request):
                context = self.branch.chat_stand_in
        if request.prompt is None:
            self.check_characters(_characters_beside_context(source))
            return self.builder.write(source, context, template_arguments)
        if source.passages:
            return str(source.turns_with(context)[0]["content"])
        if isinstance(wanted, str):
            raise InputError(
                f"The {self.branch.name} branch puts a passage in place of the context, and a verbatim "
                "prompt has no such place. Send a question and a context."
            )
        return request.prompt if wanted else request.contrast_prompt or ""

    def tokens(self, request: Request, text: str) -> list[int]:
        """Return the token ids that the branch reads of the prompt `text`."""
        self.check_text(text)
        tokens = self.builder.tokens(request, text)
        return tokens[-self.branch.window :] if self.branch.window else tokens

    def check_characters(self, count: int, part: str = "prompt") -> None:
        """Refuse a number of characters that no text could fit into the window."""
        if not self.window and count > MAX_CHARACTERS_WITHOUT_WINDOW:
            raise InputError(
                f"The {part} has over {MAX_CHARACTERS_WITHOUT_WINDOW:,} characters, the limit for a model "
                f"that states no window. Shorten it, or give {self.model_name} one with --max-model-len."
            )
        if self.window and not self.branch.window and count > self.window * CHARACTERS_PER_TOKEN:
            raise self._too_long(f"at least {count} characters", part)

    def check_text(self, text: str, part: str = "prompt") -> None:
        """Refuse a text that is far too long for the window, without tokenising all of it."""
        self.check_characters(len(text), part)
        if not self.window or self.branch.window or isinstance(text, TokenPrompt):
            return
        length = max(QUICK_CHARACTERS, 6 * self.window)
        while length < len(text):
            start = self.builder.encoder.encode(text[:length], add_special_tokens=False)
            if len(start) > self.window + EDGE_TOKENS:
                raise self._too_long(f"more than {len(start) - EDGE_TOKENS} tokens", part)
            length *= 2

    def check_fits(self, prompt_tokens: int, room: int) -> None:
        """Refuse a prompt of this many tokens unless `room` more fit after it."""
        if self.window and prompt_tokens + room > self.window:
            following = f" and {room} more must follow" if room > 1 else ""
            raise self._too_long(f"{prompt_tokens} tokens{following}", "prompt")

    def _too_long(self, size: str, part: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"The {self.branch.name} branch's {part} has {size}, and the window of {self.model_name} "
            f"holds {self.window} tokens with the answer."
        )


@dataclass(frozen=True)
class FittedPrompts:
    """A request's prompts, as text and as token ids for each branch, and what was cut to make them fit."""

    texts: list[str]
    tokens: list[list[int]]
    context_characters: int
    """How many characters of the context they hold."""
    truncated_tokens: int = 0
    """How many tokens were cut from the context. It is an estimate if the cut was very long."""
    notes: tuple[str, ...] = ()
    """Sentences for the user, on which documents were cut short and which were not read."""


def fit_prompts(
    request: Request,
    prompters: Sequence[BranchPrompter],
    template_arguments: Mapping[str, Any],
    *,
    least_room: int,
    wanted_room: int | None,
) -> FittedPrompts:
    """Return each branch's prompt, or raise `PromptTooLongError` unless `least_room` tokens can follow it.

    With `wanted_room`, the context's end is cut to leave that many tokens, or half of the room that the
    rest of the prompt leaves if that is less. With `None`, nothing is cut.
    """
    source = RequestContext(request)

    def build(length: int) -> FittedPrompts:
        context = source.text(length)
        prompts = FittedPrompts([], [], len(context))
        for prompter in prompters:
            prompts.texts.append(prompter.text(source, context, template_arguments))
            prompts.tokens.append(prompter.tokens(request, prompts.texts[-1]))
        return prompts

    def room(length: int) -> int:
        pairs = zip(prompters, build(length).tokens, strict=True)
        return min(prompter.window - len(tokens) for prompter, tokens in pairs if prompter.window)

    windows = [prompter.window for prompter in prompters if prompter.window and not prompter.branch.window]
    with naming_the_remedy(can_truncate=source.length > 0 and wanted_room is None):
        if wanted_room is not None and source.length and windows:
            # The shortest context ends with its first character that is not space.
            opening = source.text(CHARACTERS_PER_TOKEN)
            shortest = len(opening) - len(opening.lstrip()) + 1
            longest = min(source.length, min(windows) * CHARACTERS_PER_TOKEN // 2)
            goal = max(least_room, min(wanted_room, room(shortest) // 2))
            length = _longest_that_leaves(goal, room, shortest, longest)
        else:
            length = source.length
            for prompter in prompters:
                if prompter.branch.context is True:
                    prompter.check_characters(length)
        prompts = build(length)
        for prompter, tokens in zip(prompters, prompts.tokens, strict=True):
            prompter.check_fits(len(tokens), least_room)

    if length >= source.length:
        return prompts
    cut_tokens = count_cut_tokens(source, length, prompters[0].builder.encoder)
    return replace(prompts, truncated_tokens=cut_tokens, notes=truncation_notes(source, length))


@contextmanager
def naming_the_remedy(*, can_truncate: bool) -> Iterator[None]:
    """Add what to do to a `PromptTooLongError`. `can_truncate` says whether `truncate` might help."""
    try:
        yield
    except PromptTooLongError as error:
        if can_truncate:
            remedy = "Shorten the context, or pass --truncate (truncate=True in Python) to cut its end."
        else:
            remedy = "Shorten it: truncate cuts only a context, never a question or a verbatim prompt."
        raise PromptTooLongError(f"{error} {remedy}") from None


def _longest_that_leaves(goal: int, room: Callable[[int], int], low: int, high: int) -> int:
    """Bisects for the longest context, of `low` to `high` characters, whose `room` is at least `goal`."""

    def fits(length: int) -> bool:
        try:
            return room(length) >= goal
        except PromptTooLongError:
            return False

    if fits(high):
        return high
    while low < high:
        middle = (low + high + 1) // 2
        if fits(middle):
            low = middle
        else:
            high = middle - 1
    return low


def _characters_beside_context(source: RequestContext) -> int:
    """The length of the question, the topic and the messages, without their passages."""
    request = source.request
    count = len(request.question or "") + len(request.topic or "")
    for turn in source.turns:
        # A chat template may drop the reasoning of earlier answers.
        reasoning = turn["content"].rfind("</think>") if turn["role"] == "assistant" else 0
        count += len(turn["content"]) - max(reasoning, 0)
    return count - sum(passage.end - passage.start for passage in source.passages)
