"""Asks a system what is not yet on disk, and saves each answer as it comes."""

import time
from collections.abc import Iterator, Sequence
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
from counterpoint.evaluation.cells import Cell, Dataset, Prediction
from counterpoint.evaluation.config import System
from counterpoint.evaluation.systems import Stage, file_name, identity
from counterpoint.evaluation.tasks import Ask, WholeText
from counterpoint.evaluation.windows import DEFAULT_WINDOW, rolling_windows
from counterpoint.llm import LLM
from counterpoint.request import Query, Request, TokenQuery

CONFIDENCE_BINS = 20


def predict(
    dataset: Dataset, system: System, asks: Sequence[Ask | str], stage: Stage, retry_errors: bool
) -> Cell:
    """A prediction is saved under its system's identity and its request, so no edit leaves it stale."""
    settings = system.model_dump(include={"options", "template", "topic", "chat", "no_context", "mask_floor"})
    name = file_name(system.method, [identity(system), dataset.task, _given(settings)])
    file = Path("predictions") / dataset.name.replace("/", "_") / f"{name}.jsonl"
    journal = Journal(stage.folder / file)
    saved = {line.get("key"): line for line in journal if not (retry_errors and line.get("error"))}
    keys = [
        None if isinstance(ask, str) else digest([str(row.id), _given(asdict(ask))])
        for row, ask in zip(dataset.rows, asks, strict=True)
    ]
    missing = [index for index, key in enumerate(keys) if key and key not in saved]
    if missing:
        answers = stage.ask(
            system, partial(_answer, system, dataset.task), [asks[index] for index in missing]
        )
        label, total = f"{dataset.name}, {system.name}", len(asks)
        for answer, index in zip(
            with_progress(answers, label, total, total - len(missing)), missing, strict=True
        ):
            saved[keys[index]] = line = {"id": dataset.rows[index].id, **answer, "key": keys[index]}
            journal.append(line)
    predictions = [saved[key] if key else {"error": ask} for key, ask in zip(keys, asks, strict=True)]
    return Cell(dataset, system, predictions, file.as_posix())


def _answer(system: System, task: str, llm: LLM, asks: Sequence[Ask]) -> Iterator[Prediction]:
    window = llm.prepare(system.method) or DEFAULT_WINDOW
    wanted = [_for_model(ask, llm, task) for ask in asks]
    generates = isinstance(wanted[0], Request)
    last = time.perf_counter()
    for answer in _generate(llm, system, wanted) if generates else _score(llm, system, wanted, window):
        now = time.perf_counter()
        yield answer | {"seconds": now - last}
        last = now


def _given(value: Any) -> Any:
    """Without unset fields, so that a field added by a later release changes no key."""
    if isinstance(value, dict):
        return {key: _given(item) for key, item in sorted(value.items()) if item is not None}
    return value


def _for_model(ask: Any, llm: LLM, task: str) -> Any:
    if isinstance(ask, Query):
        return replace(ask, request=_for_model(ask.request, llm, task))
    if not isinstance(ask, Request):
        return ask
    if ask.prompt is None and ask.chat is not False and llm.tokenizer.chat_template:
        # The context methods turn thinking off, and the systems must differ by their methods alone.
        return replace(
            ask, chat_template_kwargs={"enable_thinking": False, **(ask.chat_template_kwargs or {})}
        )
    return replace(ask, first_line=True) if task == "qa" and ask.first_line is None else ask


def _generate(llm: LLM, system: System, requests: Sequence[Request]) -> Iterator[Prediction]:
    for completion in llm.generate_each(requests, method=system.method, trace=True):
        if completion.error:
            yield {"error": completion.error}
        else:
            fields = {
                key: value for key, value in completion.to_dict().items() if key not in ("error", "logprobs")
            }
            confidences = [step.confidence for step in completion.trace or []]
            yield fields | {"tokens": len(completion.token_ids), "confidences": _histogram(confidences)}


def _score(llm: LLM, system: System, asks: Sequence[Query | WholeText], window: int) -> Iterator[Prediction]:
    def queries(ask: Query | WholeText) -> Sequence[Query | TokenQuery]:
        if isinstance(ask, Query):
            return [ask]
        return rolling_windows(
            llm.tokenizer.encode(ask.text, add_special_tokens=False, verbose=False), window
        )

    flat = (query for ask in asks for query in queries(ask))
    results = llm.score_each(flat, method=system.method, mask_floor=system.mask_floor)
    for ask in asks:
        parts = list(islice(results, len(queries(ask))))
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
