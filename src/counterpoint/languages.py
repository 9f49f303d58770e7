"""Tells which language a text is in."""

import functools
from collections import defaultdict
from typing import Any

from py3langid.langid import MODEL_FILE, LanguageIdentifier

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


def is_known(language: str | None) -> bool:
    """Whether `detected_language` can ever return this code."""
    return language in _identifier().nb_classes
