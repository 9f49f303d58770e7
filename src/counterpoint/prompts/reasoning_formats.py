"""How each family of models marks its reasoning. A format is recognised by the model's chat template."""

import re
from dataclasses import dataclass
from typing import Literal

from transformers import PreTrainedTokenizerBase

Phase = Literal["undecided", "thinking", "answering"]
"""Where a text stands. It is undecided while it could still open with reasoning."""

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""What a tokenizer's response template may call the reasoning."""


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning that stands between `start` and `end`, before the answer."""

    start: str
    end: str
    answer_start: str = ""
    """What the model writes before its answer, whether or not it has reasoned."""

    def phase_after(self, prompt: str) -> Phase:
        """Where the text that follows a chat prompt begins."""
        return "thinking" if prompt.rstrip().endswith(self.start) else "undecided"

    def skipping(self, prompt: str) -> str:
        """What to add to a chat prompt so that the answer comes next, with no reasoning."""
        phase = self.phase_after(prompt)
        if phase == "thinking":
            # The blank line is in the templates that break the line after the start.
            return self.end + ("\n\n" if prompt.endswith("\n") else "") + self.answer_start
        return self.answer_start if phase == "undecided" else ""

    def answer_offset(self, written: str) -> int:
        """Where the answer starts in text that holds the end of the reasoning, or else 0."""
        before, end, _ = written.partition(self.end)
        return len(before + end) if end else 0

    def has_token(self, spelling: str) -> bool:
        """Whether a special token is one of the marks, and so must reach the code that looks for them."""
        return bool(spelling) and any(spelling in mark for mark in (self.start, self.end, self.answer_start))


class ChannelFormat(ReasoningFormat):
    """gpt-oss's Harmony format. A turn is a series of messages, each with a header that names a channel."""

    def phase_after(self, prompt: str) -> Phase:
        """A header comes first, unless the prompt ends in the middle of an answer."""
        return "undecided" if prompt.rstrip().endswith("<|start|>assistant") else "answering"

    def answer_offset(self, written: str) -> int:
        """Where the first message that is not reasoning starts, or else 0."""
        header = re.search(r"<\|channel\|>(?!analysis).*?<\|message\|>", written)
        return header.end() if header else 0


THINK_TAGS = ReasoningFormat("<think>", "</think>")
HARMONY = ChannelFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
REASONING_FORMATS = (
    HARMONY,
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    THINK_TAGS,  # Qwen, DeepSeek, GLM, OLMo, Nemotron and others
)


def reasoning_format(tokenizer: PreTrainedTokenizerBase) -> ReasoningFormat | None:
    """Return how the model marks its reasoning, or `None` if its templates show no sign of any."""
    template = str(tokenizer.chat_template)
    for known in REASONING_FORMATS:
        if known.start in template or known.end in template:
            return known
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for name in REASONING_FIELDS:
        marks = [fields.get(name, {}).get(edge) for edge in ("open", "close")]
        if all(isinstance(mark, str) and mark.strip() for mark in marks):
            return ReasoningFormat(*(mark.strip() for mark in marks))
    return None
