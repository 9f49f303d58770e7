"""Measures how often the top citation of a right answer is the gold passage, beside BM25.

Each question's passage is shuffled among the four others of the file that BM25 ranks highest for the
question, and that do not state its answer.
"""

import argparse
import json
import random
from collections.abc import Iterable
from operator import eq
from pathlib import Path
from typing import Any

import bm25s
import numpy as np

from counterpoint import LLM, Citation, Completion, Request
from counterpoint.evaluation.intervals import proportion
from counterpoint.evaluation.measures.answers import contains, normalise

Row = dict[str, Any]


def ranking(passages: list[str], query: str) -> list[int]:
    index = bm25s.BM25()
    index.index([normalise(own).split() for own in passages], show_progress=False)
    return list(np.argsort(-index.get_scores(normalise(query).split() or [""]), kind="stable"))


def states(text: str, row: Row) -> bool:
    return any(contains(text, answer) for answer in row["answers"])


def documents_for(row: Row, passages: list[str]) -> list[str]:
    ranked = (passages[at] for at in ranking(passages, row["question"]))
    others = [own for own in ranked if own != row["context"] and not states(own, row)][:4]
    return random.Random(row["id"]).sample([row["context"], *others], 5)


def answering_sentence(done: Completion, row: Row) -> Citation:
    assert done.citations
    return next((own for own in done.citations if states(own.text, row)), done.citations[0])


def report(name: str, values: Iterable[object]) -> None:
    found = proportion(np.array(list(values), float))
    print(f"{name}: {found.value:.1%} ({found.low:.1%} to {found.high:.1%}) of {found.rows}", flush=True)


def counted(llm: LLM, requests: list[Request], cite: bool) -> tuple[list[Completion], int]:
    llm.clear_prefixes()
    fed = llm.stats.tokens_fed
    return llm.generate(requests, cite=cite), llm.stats.tokens_fed - fed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON Lines with id, question, context and answers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument(
        "--doubled", type=int, default=20, help="right answers to redo with two gold passages"
    )
    arguments = parser.parse_args()
    everything = [json.loads(line) for line in arguments.file.read_bytes().splitlines()]
    passages = list(dict.fromkeys(row["context"] for row in everything))
    rows = everything[arguments.skip : arguments.skip + arguments.rows]
    requests = [Request(row["question"], context=documents_for(row, passages), max_tokens=24) for row in rows]
    llm = LLM(arguments.model, max_batch=8, compact_weights=False)

    written, fed = counted(llm, requests, cite=False)
    right = [
        (row, own) for row, own, done in zip(rows, requests, written, strict=True) if states(done.text, row)
    ]
    print(f"{len(right)} of {len(rows)} answers are right.", flush=True)
    cited, fed_citing = counted(llm, [own for _, own in right], cite=True)
    print(f"Tokens read for one request: {fed / len(rows):.0f}, and with cite {fed_citing / len(right):.0f}.")
    golds = [own.documents.index(row["context"]) for row, own in right]
    sentences = [answering_sentence(done, row) for done, (row, _) in zip(cited, right, strict=True)]
    tops = [own.sources[0].document if own.sources else None for own in sentences]
    report("The top citation is gold", map(eq, tops, golds))
    report("Nothing is cited", [top is None for top in tops])
    others = (
        {span.document for span in own.sources} - {gold} for own, gold in zip(sentences, golds, strict=True)
    )
    report("Another passage is cited too, or instead", map(bool, others))
    for name, query in {"the answer": "{1}", "the question and the answer": "{0} {1}"}.items():
        pairs = zip(right, sentences, strict=True)
        found = [ranking(own.documents, query.format(own.question, said.text))[0] for (_, own), said in pairs]
        report(f"BM25's best for {name} is gold", map(eq, found, golds))

    if not arguments.doubled:
        return
    doubled = []
    for (row, own), gold in list(zip(right, golds, strict=True))[: arguments.doubled]:
        documents = own.documents
        documents[(gold + 2) % 5] = row["context"]
        doubled.append(own.with_documents(documents))
    outcomes = []
    for (row, _), done in zip(right, llm.generate(doubled, cite=True), strict=False):
        if states(done.text, row):
            said = answering_sentence(done, row)
            outcomes.append((bool(said.sources) and said.sources[0].text == row["context"], said))
    report("With two copies, the top citation is one of them", [hit for hit, _ in outcomes])
    report(
        "The documents together, but no source", [own.uses_context and not own.sources for _, own in outcomes]
    )


if __name__ == "__main__":
    main()
