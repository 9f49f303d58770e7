"""What stands behind an `LLM`: weights, a planner that makes jobs, and the engine that runs them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from counterpoint.engine.base import Loop
from counterpoint.planning.planner import Planner
from counterpoint.planning.store import Library


@dataclass(frozen=True)
class RunnerChoice:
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


class Backend(ABC):
    library: Library[Any, Any]
    planner: Planner[Any, Any]
    engine: Loop

    @abstractmethod
    def runners(self) -> dict[str, RunnerChoice]: ...

    @abstractmethod
    def stats(self) -> Stats: ...
