"""Ordinary decoding, as a method."""

from dataclasses import dataclass

from counterpoint.methods.base import Method, Ruling, Step


@dataclass(frozen=True, kw_only=True)
class Plain(Method):
    """Ordinary decoding, with no contrast."""

    name = "plain"

    def rule(self, step: Step) -> Ruling:
        """Return the model's log-probabilities unchanged."""
        return Ruling(step.logprobs[0])
