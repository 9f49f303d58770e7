"""Lays a traced answer out for the report, in parts that a reader sees as whole."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from counterpoint.evaluation.runs import Prediction
from counterpoint.prompts.reasoning_formats import REASONING_FORMATS

# The least effect for each shade, weakest first.
SHADES = (0.05, 0.2, 0.5)
END = "(end)"
_SPECIAL_TOKEN = re.compile(r"<\S+>")


@dataclass(frozen=True)
class ShadedPart:
    """One token, or all those of one character, or all that ended the answer."""

    text: str
    steps: Sequence[dict[str, Any]]

    @property
    def strongest(self) -> dict[str, Any]:
        """The step at which the method moved the most probability."""
        return max(self.steps, key=lambda step: step["effect"])

    @property
    def shade(self) -> int:
        """From 0, for no shade, up to the number of `SHADES`."""
        return sum(self.strongest["effect"] >= least for least in SHADES)

    @property
    def replaced(self) -> str:
        """What plain decoding would have chosen in its place, or nothing if it agreed."""
        others = [step["plain_text"] for step in self.steps if step["plain_token_id"] != step["token_id"]]
        if not others:
            return ""
        if _SPECIAL_TOKEN.fullmatch(others[0]):
            return END
        return "(another character)" if "\ufffd" in others[0] else str(others[0]).replace("\n", "↵")


def shaded_parts(prediction: Prediction) -> list[ShadedPart]:
    """Return a prediction's parts, or none with no trace. A stop string or an end token becomes `END`."""
    trace = prediction.get("trace") or []
    written = "".join(step["text"] for step in trace)
    end = len(written)
    if trace and prediction.get("finish_reason") == "stop":
        offsets = [known.answer_offset(written) for known in REASONING_FORMATS]
        after_reasoning = max(offsets) if prediction.get("reasoning") else 0
        start = written.find(prediction["text"], after_reasoning)
        end = start + len(prediction["text"]) if start >= 0 else end - len(trace[-1]["text"])
    parts, steps, position = [], [], 0
    for step in trace:
        steps.append(step)
        if step["text"] and position < end:
            parts.append(ShadedPart(step["text"][: end - position], steps))
            steps, position = [], position + len(step["text"])
    is_ended = steps and prediction.get("finish_reason") == "stop"
    return [*parts, ShadedPart(END, steps)] if is_ended else parts
