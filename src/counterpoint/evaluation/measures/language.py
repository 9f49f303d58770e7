"""Tells the language of a row or an answer, and measures whether the two are the same."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from counterpoint.datasets.rows import Row
from counterpoint.evaluation.measures.tools import Tools, asked, conversation, source
from counterpoint.evaluation.runs import Metric, Prediction, SystemRun

SAME_LANGUAGE = Metric("same_language", "in the question's language")
# Below this probability, py3langid is often wrong on names and on phrases of a few words.
LEAST_PROBABILITY = 0.7
# py3langid confuses each of these with the language beside it, so they count as that language.
CLOSE_LANGUAGES = {
    "wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar", "pcm": "en", "ms": "id", "nb": "no", "nn": "no",
}  # fmt: skip
NO_LANGUAGE = "zxx"


@functools.cache
def _identifier() -> Any:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def detected_language(text: str) -> str | None:
    """Return the code of the text's language, or `None` if the text is too short to tell."""
    probabilities: dict[str, float] = defaultdict(float)
    for code, probability in _identifier().rank(text):
        probabilities[CLOSE_LANGUAGES.get(code, code)] += probability
    best = max(probabilities, key=probabilities.__getitem__)
    return best if probabilities[best] >= LEAST_PROBABILITY and best != NO_LANGUAGE else None


def stated_language(row: Row) -> str | None:
    """Return the language in the row's `language` column, if that holds a code such as de or pt-BR."""
    code = re.split(r"[-_]", row.language or "")[0].lower()
    code = CLOSE_LANGUAGES.get(code, code)
    return code if len(code) == 2 else None


def _question_language(row: Row) -> str | None:
    """The language that the row states, or else that of the user's latest turn that is long enough."""
    turns = [message["content"] for message in conversation(row) if message["role"] == "user"]
    texts = [*reversed(turns), " ".join(turns)] if turns else [asked(row) or source(row)]
    detected = filter(None, map(detected_language, texts))
    return stated_language(row) or next(detected, None)


def _is_same(row: Row, prediction: Prediction) -> bool | None:
    wanted = _question_language(row)
    if wanted not in _identifier().nb_classes:
        return None
    if not prediction["text"].strip():
        return False
    written = detected_language(prediction["text"])
    return None if written is None else written == wanted


def same_language(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Add whether each answer is in its question's language. If either cannot be told, leave the row out."""
    for run in runs:
        run.add_each(SAME_LANGUAGE, _is_same)
