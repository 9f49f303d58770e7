"""What a job is to write."""

from dataclasses import dataclass

from counterpoint.completion import Usage
from counterpoint.methods import Asked, Method
from counterpoint.models.info import ModelInfo
from counterpoint.options import DecodingOptions
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.output.reasoning import ReasoningSplitter, splitter_for
from counterpoint.prompts.omissions import Omissions
from counterpoint.prompts.reasoning_formats import Phase


@dataclass(frozen=True)
class GenerationSpec:
    """The method, the options and the limits of one answer, and what is needed to turn it into text."""

    method: Method
    options: DecodingOptions
    max_tokens: int
    """The option or its default, or less if a window or the KV budget ends first."""
    model: ModelInfo
    texts: TokenTexts
    prompt: tuple[int, ...]
    """The main branch's."""
    asked: Asked
    continues_text: bool
    """Whether the answer follows the prompt directly, and so keeps a space at its start."""
    phase: Phase
    """Whether the answer opens with reasoning."""
    usage: Usage
    """The counts that are known before the first token."""
    notes: tuple[str, ...]
    omissions: Omissions | None
    """Set if the answer is to be cited."""
    thinking_is_off: bool
    """Whether the chat template was asked for no reasoning."""

    def reasoning_splitter(self) -> ReasoningSplitter:
        """A new splitter for the answer. Text that follows a verbatim prompt is not split."""
        return splitter_for(self.texts.reasoning if self.asked.chat else None, self.phase)
