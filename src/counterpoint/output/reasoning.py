"""Separates a thinking model's reasoning from its answer."""

from typing import Literal

from counterpoint.output.stops import start_of_overlap

THINK_START, THINK_END = "<think>", "</think>"

Phase = Literal["undecided", "thinking", "answering"]
"""Where a text stands. It is undecided while it could still open with `<think>`."""


class ReasoningSplitter:
    """Splits a leading `<think>...</think>` from the answer, and trims the space around the tags.

    Its state is immutable, so `copy` forks it.
    """

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._held = ""
        self._trim = phase == "thinking"

    def add(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning and the new answer. What could still become a tag is held back."""
        text, self._held = self._held + text, ""
        if self._phase == "undecided":
            if text.lstrip().startswith(THINK_START):
                self._phase, self._trim = "thinking", True
                text = text.lstrip().removeprefix(THINK_START)
            elif THINK_START.startswith(text.lstrip()):
                self._held = text
                return "", ""
            else:
                self._phase = "answering"
        if self._trim:
            text = text.lstrip()
            self._trim = not text
        if self._phase == "answering":
            return "", text
        reasoning, ended, answer = text.partition(THINK_END)
        if ended:
            self._phase, self._trim = "answering", True
            return reasoning.rstrip(), self.add(answer)[1]
        reasoning = text[: start_of_overlap(text, THINK_END)].rstrip()
        self._held = text[len(reasoning) :]
        return reasoning, ""

    def flush(self) -> tuple[str, str]:
        """Returns the reasoning and the answer that were held back, once no more will come."""
        held, self._held = self._held, ""
        return (held.rstrip(), "") if self._phase == "thinking" else ("", held)
