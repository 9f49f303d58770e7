"""Changes what each context says: another answer of the same kind, the model's own, or none."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import regex

from counterpoint.batch.progress import with_progress
from counterpoint.datasets.rows import Row
from counterpoint.errors import InputError
from counterpoint.evaluation.builders.rows import Built
from counterpoint.evaluation.measures.squad import squad_normalise
from counterpoint.request import Request
from counterpoint.words import UNSPACED

if TYPE_CHECKING:
    from counterpoint.llm import LLM

ANSWER_TOKENS = 32
# How many of the other rows are tried for each row.
DRAWS = 100
NOT_IN_CONTEXT = "their answer does not stand in their context"
NOT_A_CHOICE = "a new answer is not among their choices"
_MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_NUMBERS = "one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twenty|thirty|hundred|thousand"
_BY_FORM = {
    "year": r"(1\d|20)\d\d",
    "date": rf"(?=.*\b({_MONTHS})\b)(?=.*\d).*|({_MONTHS})|\d{{1,4}}([-/.])\d\d?\3\d{{1,4}}",
    "number": rf"[-+]?[\d.,]+|({_NUMBERS})",
}
_BY_QUESTION = {
    "person": r"\b(who|whom|whose)\b",
    "place": r"\bwhere\b|\b(what|which) (city|country|state|town|county|continent|island)\b",
}
_HEAD_NOUN = r"\b(?:what|which) (?!is|was|are|were|did|does|do|has|have|the|kind|type)(\w+)|'s (\w+)\W*$"


def _kind_of(row: Row, answer: str) -> str:
    """Name the kind of an answer by its form, or else by what an English question asks for."""
    for kind, pattern in _BY_FORM.items():
        if regex.fullmatch(pattern, answer, regex.I):
            return kind
    question = (row.question or "").lower()
    for kind, pattern in _BY_QUESTION.items():
        if regex.search(pattern, question):
            return kind
    if any(map(str.isdigit, answer)):
        return "quantity"
    noun = regex.search(_HEAD_NOUN, question)
    if noun:
        return f"{noun[1] or noun[2]} (asked)"
    return "name" if answer[0].isupper() else "phrase"


def _mentions(answers: Sequence[str]) -> regex.Pattern[str]:
    """Whole words only, and the longest alias first. `5` is not in `15` or `5.2`."""
    spaced = rf"[\w--[{UNSPACED}\p{{Hangul}}]]"
    aliases = "|".join(
        r"\s+".join(map(regex.escape, answer.split())) for answer in sorted(answers, key=len, reverse=True)
    )
    return regex.compile(
        rf"(?<!{spaced}|\d[.,])(?:{aliases or '(?!)'})(?!{spaced}|[.,]\d)", regex.I | regex.V1
    )


def _stated(row: Row) -> str | None:
    """Return the answer as the context words it, or `None` if it cannot be swapped."""
    found = _mentions(row.answers).search("\n\n".join(row.context))
    return " ".join(found[0].split()) if found and not row.choices else None


def _unswappable(row: Row) -> Built:
    return Built(row, left_out=NOT_A_CHOICE if row.choices else NOT_IN_CONTEXT)


def _with_answer(row: Row, answer: str) -> dict[str, object]:
    context = "\n\n".join(row.context)
    return {
        "context": _mentions(row.answers).sub(lambda _: answer, context),
        "answers": [answer],
        "original_answers": row.answers,
        "original_context": context,
    }


def swap(rows: Sequence[Row], seed: int = 0, kind_column: str | None = None) -> Iterator[Built]:
    """Replace each row's answer, in its context too, with another row's answer of the same kind.

    The new answer stands nowhere in the row's question or context. `kind_column` gives the user's own kinds.
    """
    if kind_column and all(row.label(kind_column) is None for row in rows):
        raise InputError(f"There is no column {kind_column!r} to take the kinds from.")
    stated = [_stated(row) for row in rows]
    kinds = [
        answer and ((kind_column and row.label(kind_column)) or _kind_of(row, answer))
        for row, answer in zip(rows, stated, strict=True)
    ]
    pools: dict[str | None, dict[str, str]] = defaultdict(dict)
    for kind, answer in zip(kinds, stated, strict=True):
        if answer:
            pools[kind].setdefault(squad_normalise(answer), answer)
    generator = random.Random(seed)
    for row, kind in zip(rows, kinds, strict=True):
        pool = pools[kind]
        drawn = generator.sample(list(pool), min(len(pool), DRAWS))
        fresh = (pool[candidate] for candidate in _new_to(row, drawn))
        if not kind:
            yield _unswappable(row)
        elif answer := next(fresh, None):
            yield Built(row, _with_answer(row, answer) | {"kind": kind.removesuffix(" (asked)")})
        else:
            yield Built(row, left_out="no other row has an answer of their kind")


def _new_to(row: Row, candidates: Sequence[str]) -> Iterator[str]:
    """Yield the normalised answers that overlap with nothing in the row, not even with a part of a word."""
    text = squad_normalise(" ".join([row.question or "", *row.context]))
    golds = [gold for gold in map(squad_normalise, row.answers) if gold]
    for candidate in candidates:
        if candidate not in text and not any(gold in candidate or candidate in gold for gold in golds):
            yield candidate


def irrelevant(rows: Sequence[Row], seed: int = 0) -> Iterator[Built]:
    """Give each row another row's context, which states none of its answers."""
    contexts = list(dict.fromkeys("\n\n".join(row.context) for row in rows if row.context))
    generator = random.Random(seed)
    for row in rows:
        original, mentions = "\n\n".join(row.context), _mentions(row.answers)
        drawn = generator.sample(contexts, min(len(contexts), DRAWS))
        unrelated = (other for other in drawn if other != original and not mentions.search(other))
        if context := next(unrelated, None):
            yield Built(row, {"context": context, "original_context": original})
        else:
            yield Built(row, left_out="no other row has a context without their answer")


def agree(rows: Sequence[Row], llm: "LLM") -> Iterator[Built]:
    """Ask `llm` each question with no context, and put its answer in the context in place of the gold."""
    usable = [row for row in rows if _stated(row)]
    yield from (_unswappable(row) for row in rows if not _stated(row))
    chat = bool(llm.tokenizer.chat_template)
    requests = (
        Request(
            f"{row.question}\nReply with the answer alone, in a few words." if chat else row.question,
            chat_template_kwargs={"enable_thinking": False} if chat else None,
        )
        for row in usable
    )
    completions = llm.generate_each(requests, method="plain", max_tokens=ANSWER_TOKENS, first_line=True)
    for completion, row in zip(with_progress(completions, "answering", len(usable)), usable, strict=True):
        answer = completion.text.strip().removesuffix(".")
        if completion.finish_reason == "stop" and squad_normalise(answer):
            yield Built(row, _with_answer(row, answer))
        else:
            yield Built(row, left_out=f"the model gave no answer that ends within {ANSWER_TOKENS} tokens")
