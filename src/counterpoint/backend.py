"""What stands behind an `LLM`: weights, a planner that makes jobs, and the engine that runs them."""

from dataclasses import dataclass

from counterpoint.engine.engine import Engine
from counterpoint.library import Library
from counterpoint.planning import Planner


@dataclass(frozen=True)
class Backend:
    library: Library
    planner: Planner
    engine: Engine
