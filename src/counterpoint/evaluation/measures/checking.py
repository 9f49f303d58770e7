"""Figures on systems that check their answers or may decline: support, citations and `answerable`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from counterpoint.checking.statistics import auroc
from counterpoint.datasets.columns import look_up
from counterpoint.datasets.rows import Row
from counterpoint.datasets.values import read_structure
from counterpoint.errors import InputError
from counterpoint.evaluation.runs import Corpus, Metric, SystemRun

SUPPORTED = Metric("supported", "judged supported", diagnostic=True)
FIRST_SOURCE = Metric("first_source", "first source is evidence")
CITATION_PRECISION = Metric("citation_precision", "citation precision")
CITATION_RECALL = Metric("citation_recall", "citation recall")
ANSWERABLE_AUROC = Metric("answerable_auroc", "AUROC of answerable")


class Evidence(NamedTuple):
    """A gold source: a document's place among the row's, a sentence, or both."""

    document: int | None
    text: str

    def is_cited_by(self, source: dict[str, Any]) -> bool:
        """Whether a cited span is this evidence. The two may split sentences differently."""
        ours, theirs = " ".join(source["text"].split()), " ".join(self.text.split())
        # A title or a name alone also lies within the gold sentence.
        is_most_of_it = ours in theirs and 2 * len(ours) >= len(theirs)
        return self.document in (None, source["document"]) and (theirs in ours or is_most_of_it)


def gold_evidence(row: Row) -> list[Evidence]:
    """Return what the row's `evidence` column lists. Raises `InputError` for a cell that cannot be read."""
    cell = next(iter(look_up(row.cells, "evidence")), None)
    if type(cell) is int or (isinstance(cell, str) and cell.strip() and not cell.lstrip().startswith("[")):
        cell = [int(cell) if str(cell).strip().isdecimal() else cell]
    found = []
    for item in read_structure(f"{row.place}: evidence", cell) or []:
        match item:
            case int():
                found.append(Evidence(item, ""))
            case str() | {"text": str()} if not isinstance(item, dict) or "document" not in item:
                found.append(Evidence(None, item if isinstance(item, str) else item["text"]))
            case [int() as document, str() as text] | {"document": int() as document, "text": str() as text}:
                found.append(Evidence(document, text))
            case _:
                raise InputError(
                    f"{row.place}: its evidence holds {item!r:.60}. Give sentences, documents' places "
                    "from 0, or [place, sentence] pairs."
                )
    return found


def add_checking(run: SystemRun) -> None:
    """Adds the figures that the run's options allow, and none if it neither checks nor abstains."""
    run.add_each(SUPPORTED, lambda _, found: found["check"]["supported"] if found.get("check") else None)
    first, precision, recall = {}, {}, {}
    for index, row, prediction in run.answers():
        gold = gold_evidence(row) if prediction.get("check") and not row.unanswerable else []
        if not gold:
            continue
        sources = [source for sentence in prediction["check"]["sentences"] for source in sentence["sources"]]
        cited = list({(source["document"], source["start"]): source for source in sources}.values())
        hits = [any(evidence.is_cited_by(source) for evidence in gold) for source in cited]
        first[index] = bool(hits) and hits[0]
        precision[index] = sum(hits) / len(hits) if hits else None
        recall[index] = sum(any(map(evidence.is_cited_by, cited)) for evidence in gold) / len(gold)
    run.add(FIRST_SOURCE, first)
    run.add(CITATION_PRECISION, precision)
    run.add(CITATION_RECALL, recall)
    _add_answerable(run)


def _add_answerable(run: SystemRun) -> None:
    scores = {
        index: found["answerable"] for index, _, found in run.answers() if found.get("answerable") is not None
    }
    has_answer = {index: not run.dataset.rows[index].unanswerable for index in scores}

    def statistic(rows: Sequence[int]) -> float:
        return auroc([scores[index] for index in rows], [has_answer[index] for index in rows])

    if len(set(has_answer.values())) == 2:
        run.columns[ANSWERABLE_AUROC] = Corpus(frozenset(scores), statistic)
