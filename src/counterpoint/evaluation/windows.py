"""Splits a long text into windows to score."""

from collections.abc import Sequence

from counterpoint.request import TokenQuery

# For a model that states no window of its own.
DEFAULT_WINDOW = 2048


def rolling_windows(tokens: Sequence[int], window: int) -> list[TokenQuery]:
    """Scores each token once, as lm-eval does. Only the last window sees more than one earlier token."""
    spans = [(start, min(start + window, len(tokens))) for start in range(0, len(tokens), window)]
    return [TokenQuery(tokens[max(end - window - 1, 0) : start], tokens[start:end]) for start, end in spans]
