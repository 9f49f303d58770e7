"""How likely it is that the documents answer a question, from the words that the two share.

The weights are a logistic regression, which `benchmarks/checking.py` fits. docs/results.md has the method.
"""

import math
from itertools import combinations_with_replacement

from counterpoint.checking.claims import is_courtesy
from counterpoint.checking.overlap import NEARBY_SENTENCES
from counterpoint.checking.sources import DocumentIndex
from counterpoint.errors import InputError
from counterpoint.prompts.context import RequestContext
from counterpoint.request import Request
from counterpoint.sentences import sentences
from counterpoint.words import Word, find_words

DECLINING_TEXT = "The documents do not answer this question."
# An answer often joins two sentences. The best pair is looked for among this many.
PAIRED_SENTENCES = 8
# Where a question has names and this many documents have different titles, one title is usually in the
# question to about this share. Otherwise titles, such as "Chapter 2", count for nothing.
LEAST_TITLES, USUAL_TITLE_SHARE = 3, 0.75
_REQUESTS = frozenset({"please", "tell", "explain", "describe", "elaborate", "briefly"})

BIAS = -2.88
WEIGHTS = {"covered": 6.7, "names_found": 1.45, "title_asked": 4.06}


def question_of(request: Request) -> str:
    """Return what a request asks. Raises `InputError` if it asks nothing, as a summary does."""
    if request.question:
        return request.question
    source = RequestContext(request)
    question = source.question
    if all(question != turn["content"] for turn in source.turns):
        # A framework has put instructions around the documents, and those are no part of the question.
        question = "".join(_with_question_marks(question)[-1:])
    if not question.strip():
        raise InputError(
            "abstain needs a question, and this request has none that can be told from its documents. Give a "
            "question or messages, with the documents apart."
        )
    return question


def _with_question_marks(text: str) -> list[str]:
    return [sentence for sentence in sentences(text) if sentence.endswith(("?", "\uff1f", "\u061f"))]


def _asking_words(message: str) -> list[Word]:
    """A message's words, less its greetings and the words that only ask for an answer."""
    kept = " ".join(sentence for sentence in sentences(message) if not is_courtesy(sentence))
    return [word for word in find_words(kept) if word.form not in _REQUESTS]


def answerable_signals(index: DocumentIndex, question: str) -> dict[str, float]:
    """Return the value of each signal in `WEIGHTS`."""
    words = _asking_words(question)
    stems = {word.stem for word in words if word.has_content}
    nearby = index.closest(words, NEARBY_SENTENCES)
    pairs = combinations_with_replacement(nearby[:PAIRED_SENTENCES], 2)
    most_shared = max((len(stems & (one.stems | two.stems)) for one, two in pairs), default=0)
    names = [word for word in words[1:] if word.is_number or (word.is_capitalised and word.has_content)]
    titles = {sentence.stems for sentence in index.sentences if sentence.is_title}
    title_asked = max((len(title & stems) / len(title) for title in titles), default=0.0)
    return {
        # A greeting, or a follow-up such as "Why?", has no words to look for, so nothing speaks against it.
        "covered": most_shared / len(stems) if stems else 1.0,
        "names_found": all(any(name.stem in sentence.stems for sentence in nearby) for name in names),
        "title_asked": title_asked - USUAL_TITLE_SHARE if names and len(titles) >= LEAST_TITLES else 0.0,
    }


def answerable(index: DocumentIndex, question: str) -> float:
    """Return the probability that the documents answer the question. With no documents it is 0."""
    if not index.sentences:
        return 0.0
    # A message may add instructions to its question, whose words no document need hold.
    readings = {question, " ".join(_with_question_marks(question)) or question}
    return 1 / (1 + math.exp(-max(_log_odds(answerable_signals(index, text)) for text in readings)))


def _log_odds(signals: dict[str, float]) -> float:
    return BIAS + math.fsum(WEIGHTS[name] * value for name, value in signals.items())
