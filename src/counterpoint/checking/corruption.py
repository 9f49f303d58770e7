"""Makes labelled answers from documents alone, by quoting their sentences and spoiling some of them."""

import math
import random
from collections.abc import Sequence

from counterpoint.errors import InputError
from counterpoint.request import LabelledAnswer, Request
from counterpoint.sentences import Edges, sentences
from counterpoint.words import Word, find_words

DEFAULT_COUNT = 200
LEAST_CONTEXTS = 10
SENTENCES_IN_A_CONTEXT = 10
ANSWERS_FOR_A_CONTEXT = 2
SENTENCES_IN_AN_ANSWER = 4
SPOILED_SHARE = 0.4
WORDS_IN_A_SENTENCE = range(5, 41)


def made_up_answers(rows: Sequence[Sequence[str]], count: int = DEFAULT_COUNT) -> list[LabelledAnswer]:
    """Return up to `count` labelled answers, made from `rows` of documents. They are the same each time."""
    contexts: dict[str, list[str]] = {}
    for documents in dict.fromkeys(map(tuple, rows)):
        found = [sentence for document in documents for sentence in sentences(document)]
        for start in range(0, len(found), SENTENCES_IN_A_CONTEXT):
            part = [" ".join(sentence.split()) for sentence in found[start : start + SENTENCES_IN_A_CONTEXT]]
            if quotable := [
                sentence for sentence in part if len(find_words(sentence)) in WORDS_IN_A_SENTENCE
            ]:
                contexts[" ".join(part)] = quotable
    if len(contexts) < LEAST_CONTEXTS:
        raise InputError(
            f"These documents are too short to fit a probe on. Give at least {LEAST_CONTEXTS} paragraphs of "
            f"{SENTENCES_IN_A_CONTEXT} sentences, or labelled answers."
        )
    rng = random.Random(0)
    every_sentence = [sentence for quotable in contexts.values() for sentence in quotable]
    answers = []
    for context in rng.sample(list(contexts), min(len(contexts), math.ceil(count / ANSWERS_FOR_A_CONTEXT))):
        foreign = [
            sentence for sentence in rng.sample(every_sentence, LEAST_CONTEXTS) if sentence not in context
        ]
        for _ in range(ANSWERS_FOR_A_CONTEXT if foreign else 0):
            answer, unsupported = _made_up_answer(contexts[context], foreign, rng)
            answers.append(LabelledAnswer(answer, Request(context=[context]), unsupported=unsupported))
    return answers[:count]


def _made_up_answer(
    quotable: Sequence[str], foreign: Sequence[str], rng: random.Random
) -> tuple[str, list[Edges]]:
    """Return an answer, and the places in it that the documents do not support.

    `quotable` are sentences of the documents, and `foreign` are sentences that the documents lack.
    """
    answer, unsupported = "", []
    for sentence in rng.sample(quotable, min(len(quotable), SENTENCES_IN_AN_ANSWER)):
        sentence = _shortened(sentence, rng)
        answer += " " if answer else ""
        if rng.random() < SPOILED_SHARE:
            (start, end), replacement = _spoil(sentence, rng.choice(foreign), rng)
            sentence = sentence[:start] + replacement + sentence[end:]
            # Where sentences are much alike, a change can give one that the documents have after all.
            if sentence not in quotable:
                unsupported.append((len(answer) + start, len(answer) + start + len(replacement)))
        answer += sentence if not sentence[-1].isalnum() else f"{sentence}."
    return answer, unsupported


def _shortened(sentence: str, rng: random.Random) -> str:
    """Leaves out a clause or an aside, so that a supported sentence is not always a perfect copy."""
    clauses = sentence.split(", ")
    if len(clauses) > 2 or (len(clauses) == 2 and len(clauses[0]) > len(clauses[1])):
        del clauses[rng.randrange(1, len(clauses))]
    return ", ".join(clauses)


def _spoil(sentence: str, foreign: str, rng: random.Random) -> tuple[Edges, str]:
    """One change that makes the sentence unsupported: which characters go, and what takes their place."""
    words, foreign_words = find_words(sentence), find_words(foreign)
    changes = [((0, len(sentence)), foreign)]
    if len(words) > 1:
        second_half = foreign[foreign_words[len(foreign_words) // 2].start :]
        changes.append(((words[len(words) // 2].start, len(sentence)), second_half))
    if numbers := [word for word in words if sentence[word.start : word.end].isdecimal()]:
        number = rng.choice(numbers)
        changes.append(((number.start, number.end), str(int(number.form[-18:]) + rng.randint(1, 9))))
    names = _names(words)
    other_names = [word for word in _names(foreign_words) if all(word.form != name.form for name in names)]
    if names and other_names:
        name, other = rng.choice(names), rng.choice(other_names)
        changes.append(((name.start, name.end), foreign[other.start : other.end]))
    return rng.choice(changes)


def _names(words: Sequence[Word]) -> list[Word]:
    return [word for word in words[1:] if word.is_capitalised and word.has_content]
