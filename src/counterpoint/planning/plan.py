"""A request that is ready to run: its method, and each branch's weights and prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from counterpoint.methods import Asked, Branch, Method
from counterpoint.models.base import Model
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.output.spec import GenerationSpec
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.prompts.fitting import BranchPrompter
from counterpoint.request import Request
from counterpoint.sampling.sampler import Sampler


@dataclass(frozen=True)
class BranchPlan:
    """One branch, the weights that run it, and its prompt."""

    branch: Branch
    model: Model
    adapter: Any
    """What `model` gave for the branch's adapter, or `None` for the model as it is."""
    builder: PromptBuilder
    prompt: Sequence[int] = ()

    @property
    def prompter(self) -> BranchPrompter:
        """What `prompts` needs in order to write this branch's prompt."""
        return BranchPrompter(self.branch, self.builder, self.model.info.name, self.model.info.window)

    @property
    def first_tokens(self) -> Sequence[int]:
        """What the decoder reads before the answer. With an encoder, the prompt goes there instead."""
        return self.model.info.decoder_start if self.model.info.has_encoder else self.prompt


@dataclass(frozen=True)
class Plan:
    """A method with its defaults settled, and its branches, the main one first."""

    method: Method
    branches: Sequence[BranchPlan]
    cache_salt: str | None
    is_private: bool
    """Whether no later request can have this salt, so that its caches are not worth keeping."""

    @property
    def prompters(self) -> list[BranchPrompter]:
        """One for each branch."""
        return [branch.prompter for branch in self.branches]

    def with_prompts(self, prompts: Sequence[Sequence[int]]) -> Self:
        """The same plan, with a prompt for each branch."""
        pairs = zip(self.branches, prompts, strict=True)
        return replace(self, branches=[replace(branch, prompt=prompt) for branch, prompt in pairs])


@dataclass(frozen=True)
class GenerationPlan:
    """All that a job needs in order to write one text."""

    plan: Plan
    spec: GenerationSpec
    sampler: Sampler
    request: Request
    context_characters: int
    """How much of the request's context the prompts hold. It is less than all after `truncate`."""


@dataclass(frozen=True)
class ScoringPlan:
    """Continuations to score after a plan's prompts. `mask_floor` is as in `LLM.score`."""

    plan: Plan
    continuations: Sequence[Sequence[int]]
    mask_floor: float | None
    texts: TokenTexts
    asked: Asked
