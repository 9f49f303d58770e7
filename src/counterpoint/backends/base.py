"""The interface of a backend: it holds the models and the engine, and makes jobs from plans."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from transformers import PreTrainedTokenizerBase

from counterpoint.checking.checker import Checker
from counterpoint.completion import Score
from counterpoint.config import EngineConfig
from counterpoint.engine.base import BaseJob, Engine
from counterpoint.methods import Method
from counterpoint.output.handle import OutputHandle, TextHandle
from counterpoint.planning.plan import GenerationPlan, ScoringPlan
from counterpoint.planning.planner import BackendCapabilities


@dataclass(frozen=True)
class RunnerChoice:
    """Which runner a model is on, and why."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})"


@dataclass(frozen=True)
class Stats:
    """The engine's present load, and its work since it was made."""

    running: int
    waiting: int
    kv_bytes: int
    """Held by running requests."""
    prefix_bytes: int
    """Kept from finished requests, for reuse."""
    kv_limit: int
    preemptions: int
    passes: int
    tokens_fed: int
    tokens_reused: int
    tokens_drafted: int
    drafts_accepted: int


class Backend(BackendCapabilities):
    """What stands behind an `LLM`. `BackendCapabilities` has the part that the planner uses."""

    can_score: ClassVar[bool]
    """Whether it can score given text."""
    has_logits_cache: ClassVar[bool]
    """Whether it takes `output_memory`."""
    engine: Engine

    @classmethod
    @abstractmethod
    def start(cls, model: object, tokenizer: PreTrainedTokenizerBase | None, config: EngineConfig) -> Self:
        """Loads a model. The arguments are those of `LLM`."""

    @classmethod
    def arguments_for(cls, methods: Sequence[Method], arguments: Mapping[str, Any]) -> dict[str, Any]:
        """`LLM`'s keywords, with whatever this backend must know of the methods before it starts."""
        return dict(arguments)

    @abstractmethod
    def generation_job(self, planned: GenerationPlan, streamed: bool) -> BaseJob[TextHandle]:
        """A job for `engine` that writes one text."""

    @abstractmethod
    def scoring_job(self, planned: ScoringPlan) -> BaseJob[OutputHandle[list[Score]]]:
        """A job for `engine` that scores continuations."""

    @property
    @abstractmethod
    def checker(self) -> Checker:
        """Makes the jobs that check given answers. Raises `InputError` if this backend cannot run them."""

    @abstractmethod
    def runners(self) -> dict[str, RunnerChoice]:
        """The runner of each model that is loaded, by the model's name."""

    @abstractmethod
    def stats(self) -> Stats:
        """The engine's figures at this moment."""
