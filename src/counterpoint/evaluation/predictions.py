"""Asks a system what is not yet on disk, and saves each answer as it comes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from counterpoint.batch.identity import digest
from counterpoint.batch.progress import with_progress
from counterpoint.completion import Score
from counterpoint.datasets.output import Journal
from counterpoint.errors import describe
from counterpoint.evaluation.config import System
from counterpoint.evaluation.runs import Cell, Dataset, Prediction
from counterpoint.evaluation.systems import Stage, file_name, identity
from counterpoint.evaluation.tasks import Ask, WholeText
from counterpoint.evaluation.windows import DEFAULT_WINDOW, rolling_windows
from counterpoint.llm import LLM
from counterpoint.request import Query, Request, TokenQuery

CONFIDENCE_BINS = 20
Item = tuple[System, Ask]


class Ledger:
    """One system's predictions on one data set.

    Each is saved under its system's identity and its request, so no edit leaves it stale.
    """

    def __init__(
        self, dataset: Dataset, system: System, asks: Sequence[Ask | str], folder: Path, retry_errors: bool
    ) -> None:
        self.dataset, self.system, self.asks = dataset, system, asks
        settings = system.model_dump(
            include={"options", "template", "topic", "chat", "no_context", "mask_floor"}
        )
        name = file_name(system.method, [identity(system), dataset.task, _given(settings)])
        self.file = Path("predictions") / dataset.name.replace("/", "_") / f"{name}.jsonl"
        self._journal = Journal(folder / self.file)
        self._saved = {
            line.get("key"): line for line in self._journal if not (retry_errors and line.get("error"))
        }
        self._keys = [
            None if isinstance(ask, str) else digest([str(row.id), _given(asdict(ask))])
            for row, ask in zip(dataset.rows, asks, strict=True)
        ]

    def lacks(self, index: int) -> bool:
        return self._keys[index] is not None and self._keys[index] not in self._saved

    def save(self, index: int, answer: Prediction) -> None:
        key = self._keys[index]
        self._saved[key] = {"id": self.dataset.rows[index].id, **answer, "key": key}
        self._journal.append(self._saved[key])

    def cell(self) -> Cell:
        pairs = zip(self._keys, self.asks, strict=True)
        predictions = [self._saved[key] if key else {"error": ask} for key, ask in pairs]
        return Cell(self.dataset, self.system, predictions, self.file.as_posix())


def predict(
    dataset: Dataset, asks: Sequence[tuple[System, Sequence[Ask | str]]], stage: Stage, retry_errors: bool
) -> list[Cell]:
    """The systems share their models, and go through the rows side by side."""
    ledgers = [Ledger(dataset, system, own, stage.folder, retry_errors) for system, own in asks]
    # Two names for one system share a file, and so their predictions.
    writers = {ledger.file: ledger for ledger in ledgers}
    missing = [
        (ledger, index)
        for index in range(len(dataset.rows))
        for ledger in writers.values()
        if ledger.lacks(index)
    ]
    if missing:
        items = [(ledger.system, ledger.asks[index]) for ledger, index in missing]
        systems = [system for system, _ in asks]
        answers = stage.ask(systems, partial(answer_items, dataset.task, not stage.together), items)
        label = f"{dataset.name}, {systems[0].name if len(systems) == 1 else f'{len(systems)} systems'}"
        total = len(dataset.rows) * len(writers)
        for answer, (ledger, index) in zip(
            with_progress(answers, label, total, total - len(missing)), missing, strict=True
        ):
            ledger.save(index, answer)
    return [replace(writers[ledger.file].cell(), system=ledger.system) for ledger in ledgers]


def answer_items(task: str, timed: bool, llm: LLM, items: Sequence[Item]) -> Iterator[Prediction]:
    windows = {spec: llm.prepare(spec) or DEFAULT_WINDOW for spec in {system.method for system, _ in items}}
    wanted = [(system, _for_model(ask, llm, task, system.method)) for system, ask in items]
    generates = isinstance(wanted[0][1], Request)
    last = time.perf_counter()
    for answer in _generate(llm, [ask for _, ask in wanted]) if generates else _score(llm, wanted, windows):
        now = time.perf_counter()
        yield answer | ({"seconds": now - last} if timed else {})
        last = now


def _given(value: Any) -> Any:
    """Without unset fields, so that a field added by a later release changes no key."""
    if isinstance(value, dict):
        return {key: _given(item) for key, item in sorted(value.items()) if item is not None}
    return value


def _for_model(ask: Any, llm: LLM, task: str, method: str) -> Any:
    if isinstance(ask, Query):
        return replace(ask, request=_for_model(ask.request, llm, task, method))
    if not isinstance(ask, Request):
        return ask
    ask = replace(ask, method=method)
    if ask.prompt is None and ask.chat is not False and llm.tokenizer.chat_template:
        # The context methods turn thinking off, and the systems must differ by their methods alone.
        return replace(
            ask, chat_template_kwargs={"enable_thinking": False, **(ask.chat_template_kwargs or {})}
        )
    return replace(ask, first_line=True) if task == "qa" and ask.first_line is None else ask


def _generate(llm: LLM, requests: Sequence[Request]) -> Iterator[Prediction]:
    for completion in llm.generate_each(requests, trace=True):
        if completion.error:
            yield {"error": completion.error}
        else:
            unused = ("error", "logprobs", "citations")
            fields = {key: value for key, value in completion.to_dict().items() if key not in unused}
            confidences = [step.confidence for step in completion.trace or []]
            yield fields | {"tokens": len(completion.token_ids), "confidences": _histogram(confidences)}


def _score(
    llm: LLM, items: Sequence[tuple[System, Query | WholeText]], windows: Mapping[str, int]
) -> Iterator[Prediction]:
    def queries(system: System, ask: Query | WholeText) -> Sequence[Query | TokenQuery]:
        if isinstance(ask, Query):
            return [replace(ask, mask_floor=system.mask_floor)]
        tokens = llm.tokenizer.encode(ask.text, add_special_tokens=False, verbose=False)
        return [
            replace(window, method=system.method, mask_floor=system.mask_floor)
            for window in rolling_windows(tokens, windows[system.method])
        ]

    results = llm.score_each(query for item in items for query in queries(*item))
    for system, ask in items:
        parts = list(islice(results, len(queries(system, ask))))
        if error := next((part for part in parts if isinstance(part, Exception)), None):
            yield {"error": describe(error)}
            continue
        scores: list[Score] = [score for part in parts if isinstance(part, list) for score in part]
        logprobs = [score.logprob for score in scores]
        tokens = sum(score.tokens for score in scores)
        opened = [score.gates_opened for score in scores if score.gates_opened is not None]
        yield {
            "scores": logprobs if isinstance(ask, Query) else [sum(logprobs)],
            "lengths": [len(text.strip()) for text in ask.continuations] if isinstance(ask, Query) else None,
            "tokens": tokens,
            "gate_rate": sum(opened) / tokens if opened else None,
            "confidences": _histogram([value for score in scores for value in score.confidences]),
        }


def _histogram(confidences: Sequence[float]) -> list[int]:
    counts: list[int] = np.histogram(np.clip(confidences, 0, 1), CONFIDENCE_BINS, (0, 1))[0].tolist()
    return counts
