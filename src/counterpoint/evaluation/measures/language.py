"""Measures whether an answer is in its question's language."""

import re
from collections.abc import Sequence

from counterpoint.datasets.rows import Row
from counterpoint.evaluation.measures.tools import Tools, asked, conversation, source
from counterpoint.evaluation.runs import Metric, Prediction, SystemRun
from counterpoint.languages import CLOSE_LANGUAGES, detected_language, is_known

SAME_LANGUAGE = Metric("same_language", "in the question's language")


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
    if not is_known(wanted):
        return None
    if not prediction["text"].strip():
        return False
    written = detected_language(prediction["text"])
    return None if written is None else written == wanted


def same_language(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Add whether each answer is in its question's language. If either cannot be told, leave the row out."""
    for run in runs:
        run.add_each(SAME_LANGUAGE, _is_same)
