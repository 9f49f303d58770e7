"""What the built-in backend needs of a model, beyond what the planner does."""

from abc import abstractmethod

from counterpoint.models.base import Model
from counterpoint.models.info import Origin
from counterpoint.runners.base import Runner


class RunnerModel(Model):
    """A model that is loaded in this process. A new runtime subclasses this, `Runner` and `Cache`."""

    runner: Runner
    origin: Origin | None
    """`None` for a model that the user loaded, and may change between calls."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A short hash of the weights, which a probe is tied to. Loading in another dtype keeps it."""
