"""Separates a thinking model's reasoning from its answer, in text that arrives in pieces."""

import re

from counterpoint.output.stops import start_of_overlap
from counterpoint.prompts.reasoning_formats import ChannelFormat, Phase, ReasoningFormat

UNWANTED_REASONING = (
    "The model reasoned although enable_thinking is false, because its chat template cannot switch that off. "
    "Reasoning can quote the context, which weakens a contrast with a branch that lacks it, and citations. "
    "For those, prefer a model that can answer directly."
)


class ReasoningSplitter:
    """Takes all text for the answer. Subclasses find reasoning. The state is immutable: `copy` forks it."""

    def add(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning and the new answer. What could still become a mark is held back."""
        return "", text

    def flush(self) -> tuple[str, str]:
        """Returns the reasoning and the answer that were held back, once no more will come."""
        return "", ""


class TagSplitter(ReasoningSplitter):
    """Splits leading reasoning, such as `<think>...</think>`, from the answer, and trims around the tags."""

    def __init__(self, tags: ReasoningFormat, phase: Phase) -> None:
        self._tags = tags
        self._phase = phase
        self._held = ""
        self._trim = phase == "thinking"

    def add(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning and the new answer."""
        start, end = self._tags.start, self._tags.end
        text, self._held = self._held + text, ""
        if self._phase == "undecided":
            if text.lstrip().startswith(start):
                self._phase, self._trim = "thinking", True
                text = text.lstrip().removeprefix(start)
            elif start.startswith(text.lstrip()):
                self._held = text
                return "", ""
            else:
                self._phase = "answering"
        if self._trim:
            text = text.lstrip()
            self._trim = not text
        if self._phase == "answering":
            return "", text
        reasoning, ended, answer = text.partition(end)
        if ended:
            self._phase, self._trim = "answering", True
            return reasoning.rstrip(), self.add(answer)[1]
        reasoning = text[: start_of_overlap(text, end)].rstrip()
        self._held = text[len(reasoning) :]
        return reasoning, ""

    def flush(self) -> tuple[str, str]:
        """Returns the start of a tag that was never finished."""
        held, self._held = self._held, ""
        return (held.rstrip(), "") if self._phase == "thinking" else ("", held)


class ChannelSplitter(ReasoningSplitter):
    """Reads Harmony's messages: a header, `<|message|>`, the text and `<|end|>`.

    The channel `analysis` is reasoning, and any other is the answer. Of a header, only the tool that a
    message calls is kept. It is undecided while it reads a header.
    """

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._held = ""

    def add(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning and the new answer."""
        text, self._held = self._held + text, ""
        if self._phase == "undecided":
            header, ended, text = text.partition("<|message|>")
            if not ended:
                self._held = header
                return "", ""
            recipient = re.search(r"to=[^\s<]+", header)
            self._phase = "thinking" if "<|channel|>analysis" in header and not recipient else "answering"
            return self.add(f"{recipient[0]} {text}" if recipient else text)
        is_reasoning = self._phase == "thinking"
        message, ended, rest = text.partition("<|end|>")
        if ended:
            self._phase = "undecided"
            reasoning, answer = self.add(rest)
        else:
            message = text[: start_of_overlap(text, "<|end|>")]
            self._held, reasoning, answer = text[len(message) :], "", ""
        return (message + reasoning, answer) if is_reasoning else (reasoning, message + answer)

    def flush(self) -> tuple[str, str]:
        """Drops a header that was cut off. Text that never had a header is the answer."""
        held, self._held = self._held, ""
        if self._phase == "undecided" and "<|" in held:
            return "", ""
        return (held, "") if self._phase == "thinking" else ("", held)


def splitter_for(reasoning: ReasoningFormat | None, phase: Phase) -> ReasoningSplitter:
    """A new splitter for a text in that format, which begins in that phase."""
    if reasoning is None:
        return ReasoningSplitter()
    return ChannelSplitter(phase) if isinstance(reasoning, ChannelFormat) else TagSplitter(reasoning, phase)
