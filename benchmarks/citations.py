"""Measures how often the top citation of a right answer is the gold passage, beside BM25.

Each question's passage is shuffled among the four others of the file that BM25 ranks highest for the
question, and that do not state its answer. A text states an answer if it passes the `substring` test.
"""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bm25s
import numpy as np

from counterpoint import LLM, Citation, Completion, Request
from counterpoint.evaluation.intervals import proportion
from counterpoint.evaluation.measures.squad import squad_normalise, substring
from counterpoint.prompts.context import RequestContext

PASSAGES = 5


@dataclass(frozen=True)
class Question:
    """A request whose documents include the `gold` passage, and its right `answers`."""

    request: Request
    gold: str
    answers: list[str]

    def is_answered_by(self, text: str) -> bool:
        """Whether the text states one of the right answers."""
        return any(substring(text, answer) for answer in self.answers)

    def answering_sentence(self, completion: Completion) -> Citation:
        """Return the cited sentence that states the answer, or else the first."""
        assert completion.citations
        stating = [citation for citation in completion.citations if self.is_answered_by(citation.text)]
        return (stating or completion.citations)[0]


def ranked(passages: list[str], query: str) -> list[str]:
    """Return the passages in BM25's order for the query, best first."""
    index = bm25s.BM25()
    index.index([squad_normalise(passage).split() for passage in passages], show_progress=False)
    scores = index.get_scores(squad_normalise(query).split() or [""])
    return [passages[place] for place in np.argsort(-scores, kind="stable")]


def with_distractors(row: dict[str, Any], passages: list[str]) -> Question:
    """Return the row's question, with its passage shuffled among the closest ones that lack its answer."""
    documents = [row["context"]]
    for passage in ranked(passages, row["question"]):
        if passage != row["context"] and not any(substring(passage, answer) for answer in row["answers"]):
            documents.append(passage)
        if len(documents) == PASSAGES:
            break
    shuffled = random.Random(row["id"]).sample(documents, PASSAGES)
    request = Request(row["question"], context=shuffled, template="qa", method="adacad", max_tokens=24)
    return Question(request, row["context"], row["answers"])


def report(name: str, outcomes: list[bool]) -> None:
    """Print the share of true outcomes, with its 95% interval."""
    share = proportion(np.array(outcomes, float))
    print(f"{name}: {share.value:.1%} ({share.low:.1%} to {share.high:.1%}) of {share.rows}", flush=True)


def answer(llm: LLM, questions: list[Question], cite: bool) -> tuple[list[Completion], float]:
    """Return the completions, and how many tokens the model read for each on average."""
    llm.clear_prefixes()
    before = llm.stats.tokens_fed
    completions = llm.generate([question.request for question in questions], cite=cite)
    return completions, (llm.stats.tokens_fed - before) / len(questions)


def compare_with_bm25(questions: list[Question], completions: list[Completion]) -> None:
    """Print how often the citations, and BM25, put the gold passage first."""
    outcomes = []
    for question, completion in zip(questions, completions, strict=True):
        sentence = question.answering_sentence(completion)
        documents = RequestContext(question.request).documents
        cited = [documents[span.document] for span in sentence.sources]
        by_answer = ranked(documents, sentence.text)[0]
        by_both = ranked(documents, f"{question.request.question} {sentence.text}")[0]
        outcomes.append(
            {
                "The top citation is gold": cited[:1] == [question.gold],
                "Nothing is cited": not cited,
                "Another passage is cited too, or instead": bool(set(cited) - {question.gold}),
                "BM25's best for the answer is gold": by_answer == question.gold,
                "BM25's best for the question and the answer is gold": by_both == question.gold,
            }
        )
    for name in outcomes[0]:
        report(name, [outcome[name] for outcome in outcomes])


def cite_two_copies(llm: LLM, questions: list[Question]) -> None:
    """Print what is cited when the gold passage stands twice, so that neither copy is needed."""
    requests = []
    for question in questions:
        context = RequestContext(question.request)
        documents = context.documents
        documents[(documents.index(question.gold) + 2) % PASSAGES] = question.gold
        requests.append(context.with_documents(documents))
    found, unsourced = [], []
    for question, completion in zip(questions, llm.generate(requests, cite=True), strict=True):
        if question.is_answered_by(completion.text):
            sentence = question.answering_sentence(completion)
            found.append(bool(sentence.sources) and sentence.sources[0].text == question.gold)
            unsourced.append(sentence.uses_context and not sentence.sources)
    report("With two copies, the top citation is one of them", found)
    report("The documents together, but no source", unsourced)


def main() -> None:
    """Run the measurement that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON Lines with id, question, context and answers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--doubled", type=int, default=20, help="right answers to redo with two gold copies")
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.file.read_bytes().splitlines()]
    passages = list(dict.fromkeys(row["context"] for row in rows))
    questions = [with_distractors(row, passages) for row in rows[arguments.skip :][: arguments.rows]]
    llm = LLM(arguments.model, max_batch=8, compact_weights=False)

    completions, tokens = answer(llm, questions, cite=False)
    pairs = zip(questions, completions, strict=True)
    right = [question for question, completion in pairs if question.is_answered_by(completion.text)]
    print(f"{len(right)} of {len(questions)} answers are right.", flush=True)
    if not right:
        return
    cited, tokens_citing = answer(llm, right, cite=True)
    print(f"Tokens read for one request: {tokens:.0f}, and with cite {tokens_citing:.0f}.")
    compare_with_bm25(right, cited)
    if arguments.doubled:
        cite_two_copies(llm, right[: arguments.doubled])


if __name__ == "__main__":
    main()
