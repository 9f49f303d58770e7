"""Fits and measures `check` and `abstain`. docs/results.md has the figures, and says what each means.

    python benchmarks/checking.py DATA WORK [STEP]...

DATA holds ragtruth.jsonl, hotpot-retrieved.jsonl, squad2.jsonl, nq.jsonl, triviaqa.jsonl and xquad-*.jsonl.
The model's readings are kept in WORK, so a second run is quick. Rows fall into two halves by a hash. The step
`weights` prints the weights to put in the source, from the development half. The others report on the rest.
"""

import hashlib
import json
import pickle
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import regex
import torch
import typer

from counterpoint import LLM, LabelledAnswer, Request
from counterpoint.checking import answerable, support
from counterpoint.checking.corruption import made_up_answers
from counterpoint.checking.fitting import fit_probe, gather_examples
from counterpoint.checking.probe import Probe
from counterpoint.checking.review import ReadAnswer
from counterpoint.checking.sources import DocumentIndex
from counterpoint.checking.statistics import auroc, logistic_regression
from counterpoint.checking.verifiers import load_verifier
from counterpoint.datasets.source import Source
from counterpoint.evaluation.intervals import proportion
from counterpoint.evaluation.measures.checking import gold_evidence
from counterpoint.options import ABSTAIN_THRESHOLD, CHECK_THRESHOLD
from counterpoint.words import find_words

Record = dict[str, Any]
TASKS = ("qa", "summary", "data2txt")
OTHER_LANGUAGES = ("xquad-de", "xquad-es", "xquad-zh", "xquad-ar")
# A retriever's wrong passages are on the topic, as only hotpot-retrieved's are, so it counts four times.
FITTED_SETS = ("hotpot-retrieved",) * 4 + ("nq", "triviaqa", *OTHER_LANGUAGES)
NLI = "cross-encoder/nli-MiniLM2-L6-H768"
RESAMPLES = 200


def is_test(key: object) -> bool:
    """Whether a row, or a group of rows, lies in the half that nothing was tuned on."""
    return hashlib.sha256(str(key).encode()).digest()[-1] % 2 == 1


def labelled(row: Record) -> LabelledAnswer:
    """A row of RAGTruth as the library takes it."""
    request = Request(row["question"], context=row["documents"])
    return LabelledAnswer(row["answer"], request, unsupported=row["unsupported"])


@dataclass
class Bench:
    """A model, the data and the cache of readings. `groups` limits RAGTruth, as in `main`."""

    model: str
    data: Path
    work: Path
    groups: int | None

    @cached_property
    def llm(self) -> LLM:
        """The model, loaded when it is first needed."""
        return LLM(self.model, max_batch=4, compact_weights=False, prefix_memory="1GB")

    def ragtruth(self, *, test: bool) -> list[Record]:
        """One half of RAGTruth, in a shuffled order that keeps each group together."""
        rows = [json.loads(line) for line in (self.data / "ragtruth.jsonl").read_bytes().splitlines()]
        rows = [row for row in rows if is_test(row["group"]) == test]
        rows.sort(key=lambda row: hashlib.sha256(row["group"].encode()).hexdigest())
        if self.groups is None:
            return rows
        faulty = [
            dict.fromkeys(r["group"] for r in rows if r["unsupported"] and r["task"] == t) for t in TASKS
        ]
        kept = [group for groups in faulty for group in list(groups)[: self.groups]]
        return [row for row in rows if row["group"] in kept]

    def read(self, answers: Sequence[LabelledAnswer]) -> list[ReadAnswer]:
        """Each answer as the model read it."""
        self.work.mkdir(parents=True, exist_ok=True)
        files = [
            self.work / hashlib.sha256(repr((self.model, item)).encode()).hexdigest() for item in answers
        ]
        missing = {file: item for file, item in zip(files, answers, strict=True) if not file.exists()}
        if missing:
            dispatcher = self.llm._dispatcher
            readings = dispatcher.run_each(dispatcher.backend.checker.job_for_fitting, missing.values())
            for file, reading in zip(missing, readings, strict=True):
                if isinstance(reading, Exception):
                    raise reading
                file.write_bytes(pickle.dumps(reading))
        return [pickle.loads(file.read_bytes()) for file in files]

    def probe(self, answers: Sequence[LabelledAnswer], *, made_up: bool = False) -> Probe:
        """What `counterpoint probe` would fit on these answers."""
        return fit_probe(gather_examples(answers, self.read(answers)), self.llm.info, "", made_up=made_up)[0]


class Sentences:
    """Every sentence of some rows of RAGTruth, with its label. Greetings and refusals count too."""

    def __init__(self, bench: Bench, rows: Sequence[Record]) -> None:
        self.rows, self.readings = rows, bench.read([labelled(row) for row in rows])
        pairs = [(n, sentence) for n, reading in enumerate(self.readings) for sentence in reading.sentences]
        self.sentences = [sentence for _, sentence in pairs]
        self.row = np.array([n for n, _ in pairs])
        self.task, self.group = (np.array([rows[n][key] for n in self.row]) for key in ("task", "group"))
        self.supported = np.array(
            [
                not any(a < found.end and b > found.start for a, b in rows[n]["unsupported"])
                for n, found in pairs
            ]
        )

    def by_overlap(self) -> np.ndarray:
        """The baseline: less for each word that the documents lack."""
        known = [set(regex.findall(r"\w+", " ".join(row["documents"]).lower())) for row in self.rows]
        texts = [
            self.rows[n]["answer"][s.start : s.end] for n, s in zip(self.row, self.sentences, strict=True)
        ]
        words = [regex.findall(r"\w+", text.lower()) for text in texts]
        return np.array([-sum(w not in known[n] for w in ws) for n, ws in zip(self.row, words, strict=True)])

    def by_check(self, probe: Probe | None = None) -> np.ndarray:
        """Each sentence's `support`."""
        return np.array(
            [
                s.support(probe.log_odds(s) if probe else s.log_odds) if s.signals else 1.0
                for s in self.sentences
            ]
        )

    def area(self, scores: np.ndarray, chosen: np.ndarray) -> list[float]:
        """The AUROC on each task, over the `chosen` sentences."""
        parts = [chosen[self.task[chosen] == task] for task in TASKS]
        return [auroc(scores[part].tolist(), self.supported[part].tolist()) for part in parts]

    def show_area(self, name: str, scores: np.ndarray) -> None:
        """Prints the AUROC by task, and its mean's lead over the baseline with an interval over groups."""
        baseline, rng = self.by_overlap(), random.Random(0)
        members = [np.flatnonzero(self.group == group) for group in dict.fromkeys(self.group)]
        samples = [np.concatenate(rng.choices(members, k=len(members))) for _ in range(RESAMPLES)]
        leads = [np.mean(self.area(scores, part)) - np.mean(self.area(baseline, part)) for part in samples]
        areas, everything = self.area(scores, np.arange(len(scores))), np.arange(len(scores))
        lead = np.mean(areas) - np.mean(self.area(baseline, everything))
        low, high = np.percentile(leads, [2.5, 97.5])
        print(
            f"{name}: {np.round(areas, 3)}, mean {np.mean(areas):.3f}, "
            f"lead {lead:+.3f} ({low:+.3f} to {high:+.3f})"
        )

    def show_verdicts(self, supports: np.ndarray) -> None:
        """Prints how often each verdict is wrong, and how well the probabilities are calibrated."""
        for threshold in (CHECK_THRESHOLD, 0.95):
            passed = supports >= threshold
            print(
                f"  at {threshold}: {np.mean(~passed):.1%} flagged, wrong when supported "
                f"{np.mean(~self.supported[passed]):.1%}, wrong when unsupported "
                f"{np.mean(self.supported[~passed]):.1%}, caught {np.mean(~passed[~self.supported]):.1%}"
            )
        bands = np.digitize(supports, [0.5, 0.8, 0.9, 0.95])
        for band in np.unique(bands):
            part = bands == band
            print(
                f"  {part.sum()} sentences: said {supports[part].mean():.3f}, "
                f"were {self.supported[part].mean():.3f}"
            )
        for task in TASKS:
            part = self.task == task
            print(f"  {task}: said {supports[part].mean():.3f}, were {self.supported[part].mean():.3f}")
        is_clean = np.array([not row["unsupported"] for row in self.rows])
        by_row = [supports[self.row == number] for number in range(len(self.rows))]
        flagged = np.array([values.min() < CHECK_THRESHOLD for values in by_row])
        chances = np.array([values.prod() for values in by_row])
        f1, f1_of_all = (
            2 * (found & ~is_clean).sum() / (found.sum() + (~is_clean).sum())
            for found in (flagged, flagged | True)
        )
        print(
            f"  answers: F1 {f1:.3f} ({f1_of_all:.3f} for flagging all), said {chances.mean():.3f}, were "
            f"{is_clean.mean():.3f}, wrong when supported {np.mean(~is_clean[~flagged]):.1%}, wrong when "
            f"unsupported {np.mean(is_clean[flagged]):.1%}"
        )


def show_fit(name: str, signals: Sequence[dict[str, float]], labels: Sequence[bool]) -> None:
    """Prints a logistic regression's weights."""
    features = torch.tensor([list(values.values()) for values in signals], dtype=torch.float64)
    slopes, bias = logistic_regression(features, torch.tensor(labels), penalty=3)
    print(
        name, round(bias, 2), {key: round(w, 2) for key, w in zip(signals[0], slopes.tolist(), strict=True)}
    )


def questions(bench: Bench, name: str, *, test: bool) -> list[tuple[DocumentIndex, str, bool]]:
    """Documents, a question, and whether they answer it. Swapped contexts stand in for those that do not."""
    rows = [row for row in Source(bench.data / f"{name}.jsonl") if is_test(row.id) == test]
    indexes = [DocumentIndex(dict(enumerate(row.context))) for row in rows]
    found = [
        (index, row.question or "", not row.unanswerable) for index, row in zip(indexes, rows, strict=True)
    ]
    if all(has_answer for _, _, has_answer in found):
        swapped = [(indexes[number - len(rows) // 2], found[number][1], False) for number in range(30)]
        return found[:100] + swapped
    return found


def weights(bench: Bench) -> None:
    """Fits the weights in `checking/support.py` and `checking/answerable.py`."""
    rows = Sentences(bench, bench.ragtruth(test=False))
    claims = [(found.signals, label) for found, label in zip(rows.sentences, rows.supported, strict=True)]
    show_fit(
        support.__name__,
        [signals for signals, _ in claims if signals],
        [y for signals, y in claims if signals],
    )
    asked = [item for name in FITTED_SETS for item in questions(bench, name, test=False)]
    signals = [answerable.answerable_signals(index, question) for index, question, _ in asked]
    show_fit(answerable.__name__, signals, [has_answer for _, _, has_answer in asked])


def sentences(bench: Bench) -> None:
    """`check` with no probe."""
    test = Sentences(bench, bench.ragtruth(test=True))
    print(f"{len(test.rows)} answers, {len(test.sentences)} sentences, {(~test.supported).sum()} unsupported")
    test.show_area("Word overlap", test.by_overlap())
    test.show_area("No probe", test.by_check())
    test.show_verdicts(test.by_check())


def probes(bench: Bench) -> None:
    """`check` with a probe from the development half, and with one that never saw the task."""
    test, development = Sentences(bench, bench.ragtruth(test=True)), bench.ragtruth(test=False)
    supports = test.by_check(bench.probe([labelled(row) for row in development]))
    test.show_area(f"A probe from {len(development)} answers", supports)
    test.show_verdicts(supports)
    # Each fifth of the test half is judged by a probe that learnt from all the other answers.
    fifths = {group: number % 5 for number, group in enumerate(dict.fromkeys(test.group))}
    for fifth in range(5):
        others = [row for row in test.rows if fifths[row["group"]] != fifth]
        probe = bench.probe([labelled(row) for row in development + others])
        supports = np.where([fifths[group] == fifth for group in test.group], test.by_check(probe), supports)
    test.show_area(f"Probes from about {len(development + others)} answers", supports)
    for task in TASKS:
        probe = bench.probe([labelled(row) for row in development if row["task"] != task])
        supports = np.where(test.task == task, test.by_check(probe), supports)
    test.show_area("A probe from the other two tasks", supports)


def unlabelled(bench: Bench) -> None:
    """`check` with a probe from the development half's documents alone."""
    test = Sentences(bench, bench.ragtruth(test=True))
    answers = made_up_answers([row["documents"] for row in bench.ragtruth(test=False)], count=60)
    supports = test.by_check(bench.probe(answers, made_up=True))
    test.show_area(f"A probe from {len(answers)} made-up answers", supports)
    test.show_verdicts(supports)


def verifier(bench: Bench) -> None:
    """`check` with a small NLI model."""
    test, nli = Sentences(bench, bench.ragtruth(test=True)), load_verifier(NLI, torch.device("cpu"))
    supports = []
    for row, reading in zip(test.rows, test.readings, strict=True):
        index, claims = DocumentIndex(dict(enumerate(row["documents"]))), reading.claims
        edges = [(claim.start, claim.end) for claim in claims]
        verified = nli.log_odds(index, "", reading.text, edges).tolist() if claims else []
        joined = iter(nli.joined([claim.log_odds for claim in claims], verified))
        supports += [found.support(next(joined)) if found.signals else 1.0 for found in reading.sentences]
    test.show_area(f"No verifier, on {len(test.rows)} answers", test.by_check())
    test.show_area(NLI, np.array(supports))
    test.show_verdicts(np.array(supports))


def sources(bench: Bench) -> None:
    """How often the first source of "The answer is X." is an evidence sentence."""
    ours: list[bool] = []
    theirs: list[bool] = []
    for row in Source(bench.data / "hotpot-retrieved.jsonl"):
        if row.answers and is_test(row.id):
            index, gold = DocumentIndex(dict(enumerate(row.context))), gold_evidence(row)
            claim, question = find_words(f"The answer is {row.answers[0]}."), find_words(row.question or "")
            first = [vars(source) for source in index.sources(claim, question)[:1]]
            closest = [
                {"document": s.document, "text": index.text(s)} for s in index.closest(claim + question, 1)
            ]
            for hits, cited in ((ours, first), (theirs, closest)):
                hits.append(any(evidence.is_cited_by(source) for source in cited for evidence in gold))
    for name, hits in (
        ("Words of the answer and the question, by rarity", theirs),
        ("The first source", ours),
    ):
        print(f"{name}: {proportion(np.array(hits, dtype=float))}")


def abstain(bench: Bench) -> None:
    """The AUROC of `answerable`, and the two kinds of mistake at two thresholds."""
    for name in ("hotpot-retrieved", "squad2", "nq", "triviaqa", *OTHER_LANGUAGES):
        asked = questions(bench, name, test=True)
        labels = np.array([has_answer for _, _, has_answer in asked])
        chances = np.array([answerable.answerable(index, question) for index, question, _ in asked])
        shared = [
            index.share({word.stem for word in find_words(question) if word.has_content}, index.stems)
            for index, question, _ in asked
        ]
        print(
            f"{name}, {len(asked)} rows, {(~labels).sum()} unanswerable: AUROC "
            f"{auroc(chances.tolist(), labels.tolist()):.3f}, "
            f"word overlap {auroc(shared, labels.tolist()):.3f}"
        )
        for threshold in (ABSTAIN_THRESHOLD, 0.8):
            print(
                f"  at {threshold}: answered wrongly {np.mean(chances[~labels] >= threshold):.1%}, "
                f"declined wrongly {np.mean(chances[labels] < threshold):.1%}"
            )


def cost(bench: Bench) -> None:
    """The time that `check=True` adds to an answer. Run it on an idle machine."""
    llm = LLM(bench.model)
    llm.generate("Why?", context="It is cold.", check=True, max_tokens=8)
    rows = bench.ragtruth(test=True)[::4]
    for task in ("qa", "summary"):
        seconds = {False: 0.0, True: 0.0}
        for number, row in enumerate([row for row in rows if row["task"] == task][:4]):
            for check in (bool(number % 2), not number % 2):
                llm.clear_prefixes()
                start = time.perf_counter()
                llm.generate(row["question"], context=row["documents"], check=check, max_tokens=64)
                seconds[check] += time.perf_counter() - start
        print(f"{task}: checking adds {seconds[True] / seconds[False] - 1:.1%}")


STEPS = {
    step.__name__: step for step in (weights, sentences, probes, unlabelled, verifier, sources, abstain, cost)
}


def main(
    data: Path,
    work: Path,
    steps: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(STEPS)}. By default all.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    groups: Annotated[
        int | None, typer.Option(help="For each task, use this many groups of answers that hold a fault.")
    ] = None,
) -> None:
    """Runs the steps in order."""
    bench = Bench(model, data, work, groups)
    for name in steps or STEPS:
        STEPS[name](bench)


if __name__ == "__main__":
    typer.run(main)
