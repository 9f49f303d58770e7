"""Reads the labelled rows, races the candidates on them, and picks one only if its gain is clear."""

import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from counterpoint.batch.identity import digest
from counterpoint.datasets.rows import Row
from counterpoint.errors import InputError, warn
from counterpoint.evaluation.config import LOADING_KEYS, OPTION_KEYS, DataSettings, System, read_evaluation
from counterpoint.evaluation.intervals import Estimate
from counterpoint.evaluation.loading import load_task
from counterpoint.evaluation.measures import answers, scored
from counterpoint.evaluation.predictions import answer_items
from counterpoint.evaluation.runs import Prediction
from counterpoint.evaluation.systems import TOGETHER
from counterpoint.evaluation.tasks import Ask, Task, request_of
from counterpoint.evaluation.tuning.candidates import CONTEXT_METHODS, candidates
from counterpoint.evaluation.tuning.race import PLAIN, Standing, search, standings_of, tested_gains
from counterpoint.llm import LLM
from counterpoint.methods import Method
from counterpoint.prompts.context import RequestContext

LEAST_QUESTIONS = 20
SCORES = {"qa": answers.SCORES, "choice": scored.SCORES}
DEFAULT_METRICS = {"qa": "f1", "choice": "accuracy"}
SETTINGS = {*LOADING_KEYS, *OPTION_KEYS, *DataSettings.model_fields} - {
    "path", "name", "shuffle", "measures", "text_chars", "backend", "engine_args",
}  # fmt: skip


@dataclass(frozen=True)
class Tuning:
    """What `tune` found."""

    method: str
    """The spec to use: the winner if its gain is clear, and otherwise `plain`."""
    metric: str
    standings: list[Standing]
    winner: str
    """The best candidate whose gain is clear, or else the best of all besides `plain`."""
    plain_score: float
    winner_score: float
    gain: Estimate
    """Its interval is 95% for the first candidate, and wider for another, as one of many may be lucky."""
    out_of_time: bool
    """Whether rows were left unused."""

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON."""
        return asdict(self)


def tune(
    file: str | os.PathLike[str],
    model: str | os.PathLike[str],
    *,
    methods: Iterable[str | Method] = (),
    metric: str | None = None,
    minutes: float = 10,
    **settings: Any,
) -> Tuning:
    """Finds the best method and settings for `model` on the labelled questions in `file`.

    `methods` are the ones whose unset options are searched, by default the context methods. `metric` is
    maximised: `f1`, or `accuracy` for multiple choice, unless given. `minutes` count from when the models are
    loaded. `settings` are `eval`'s, for reading the file, wording the prompts, decoding and loading.
    """
    if not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise InputError(f"minutes cannot be {minutes!r}. Give a positive number.")
    if unknown := sorted(settings.keys() - SETTINGS):
        raise InputError(f"tune has no setting {unknown[0]!r}. It has: {', '.join(sorted(SETTINGS))}.")
    named = {"data": [os.fspath(file)], "model": os.fspath(model), "systems": [PLAIN], "shuffle": True}
    evaluation = read_evaluation(settings | named)
    task, system = load_task(evaluation.data[0]), evaluation.systems[0]
    metric = _checked_metric(task, metric)
    methods = [methods] if isinstance(methods, str | Method) else list(methods)
    specs = candidates(methods or _default_methods(task, system))
    if len(specs) < 2:
        raise InputError("Name a method to compare with plain.")
    systems = {spec: system.model_copy(update={"name": spec, "method": spec}) for spec in specs}
    asks = {spec: task.asks(candidate) for spec, candidate in systems.items()}
    questions = _questions(task.dataset.rows, asks.values())

    with LLM(system.model, **TOGETHER | system.loading) as llm:
        for spec in specs:
            llm.prepare(spec)
        trials = _Trials(llm, task, metric, systems, asks, questions)
        scores = search(specs, range(len(questions)), trials, time.monotonic() + minutes * 60)
        trials.check(scores[PLAIN])
    if trials.cut_off:
        print(f"Answers to {trials.cut_off} rows were cut off. Raise --max-tokens.", file=sys.stderr)
    for spec, errors in trials.errors.items():
        fate = "were left out" if spec == PLAIN else f"count as wrong for {spec}"
        warn(f"{len(errors)} rows failed, and {fate}. The first: {errors[0]}")
    gains = tested_gains(scores)
    clear = [spec for spec, gain in gains.items() if gain.sign > 0]
    winner = (clear or list(gains))[0]
    return Tuning(
        method=winner if clear else PLAIN,
        metric=metric,
        standings=standings_of(scores),
        winner=winner,
        plain_score=fmean(scores[PLAIN]),
        winner_score=fmean(scores[winner]),
        gain=gains[winner],
        out_of_time=trials.done < len(questions),
    )


def _checked_metric(task: Task, metric: str | None) -> str:
    name, kind = task.dataset.name, task.dataset.task
    if kind not in SCORES:
        raise InputError(
            f"tune needs questions with answers, or with choices, and {name} is of the task {kind}. "
            "Add an answer column, or compare methods with eval."
        )
    if (metric := metric or DEFAULT_METRICS[kind]) not in SCORES[kind]:
        raise InputError(f"{name} ({kind}) has no metric {metric!r}. Use {', '.join(SCORES[kind])}.")
    return metric


def _default_methods(task: Task, system: System) -> Sequence[str]:
    requests = (request_of(ask) for ask in task.asks(system) if not isinstance(ask, str))
    if not any(RequestContext(request).has_context for request in requests):
        raise InputError(
            f"{task.dataset.name} has no contexts, so the context methods cannot act. Name another method, "
            "such as --method lgcd:base=MODEL."
        )
    return CONTEXT_METHODS


def _questions(rows: Sequence[Row], asks: Iterable[Sequence[Ask | str]]) -> list[list[int]]:
    """The rows that every candidate can run, grouped by question, since repeats are no further evidence."""
    refusals = [next((ask for ask in row if isinstance(ask, str)), None) for row in zip(*asks, strict=True)]
    if refused := list(filter(None, refusals)):
        warn(f"{len(refused)} rows cannot run under every candidate, and were left out. {refused[0]}")
    # A file that asks one thing of many documents has as many questions as documents.
    for with_context in (False, True):
        groups = defaultdict(list)
        for index, row in enumerate(rows):
            if not refusals[index]:
                asked = row.question or row.messages or row.prompt
                groups[digest([asked, row.choices, with_context and row.context])].append(index)
        if len(groups) >= LEAST_QUESTIONS:
            return list(groups.values())
    raise InputError(
        f"tune needs {LEAST_QUESTIONS} different questions or more, and {len(groups)} can run. "
        "A gain of a few points takes some hundreds to confirm."
    )


@dataclass
class _Trials:
    llm: LLM
    task: Task
    metric: str
    systems: Mapping[str, System]
    asks: Mapping[str, Sequence[Any]]
    questions: Sequence[Sequence[int]]
    done: int = 0
    cut_off: int = 0
    errors: dict[str, list[str]] = field(default_factory=dict)

    def __call__(self, specs: Sequence[str], numbers: Sequence[int]) -> dict[str, list[float]]:
        groups = [self.questions[number] for number in numbers]
        # A row's candidates are neighbours, so that they share its prompt and the start of its answer.
        indexes = [index for group in groups for index in group]
        items = [(self.systems[spec], self.asks[spec][index]) for index in indexes for spec in specs]
        predictions = answer_items(self.task.dataset.task, False, self.llm, items)
        scores: dict[str, list[float]] = {spec: [] for spec in specs}
        for group in groups:
            rows = [self._scores(index, {spec: next(predictions) for spec in specs}) for index in group]
            if scored_rows := [row for row in rows if row]:
                for spec in specs:
                    scores[spec].append(fmean(row[spec] for row in scored_rows))
        self.done += len(numbers)
        print(f"{self.done} questions done, the last with {len(specs)} candidates.", file=sys.stderr)
        return scores

    def _scores(self, index: int, found: Mapping[str, Prediction]) -> dict[str, float]:
        self.cut_off += any(prediction.get("finish_reason") == "length" for prediction in found.values())
        row, score = self.task.dataset.rows[index], SCORES[self.task.dataset.task][self.metric]
        failed = [PLAIN] if "error" in found[PLAIN] else [spec for spec in found if "error" in found[spec]]
        for spec in failed:
            self.errors.setdefault(spec, []).append(f"{row.place}: {found[spec]['error']}")
        if PLAIN in failed:
            return {}
        return {spec: 0.0 if spec in failed else float(score(row, found[spec]) or 0) for spec in found}

    def check(self, results: Sized) -> None:
        if not len(results):
            raise InputError(f"Every row that was tried failed. The first: {self.errors[PLAIN][0]}")
