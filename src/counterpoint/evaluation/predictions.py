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
from counterpoint.evaluation.runs import Dataset, Prediction, SystemRun
from counterpoint.evaluation.systems import Stage, file_name, identity
from counterpoint.evaluation.tasks import CHAT_MAX_TOKENS, Ask, WholeText
from counterpoint.evaluation.windows import DEFAULT_WINDOW, rolling_windows
from counterpoint.llm import LLM
from counterpoint.prompts.templates import with_papers_wording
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
        """`asks` holds what each row is asked, or why it cannot be. `folder` is the output folder."""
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
        """Whether the row at `index` has yet to be asked."""
        return self._keys[index] is not None and self._keys[index] not in self._saved

    def save(self, index: int, answer: Prediction) -> None:
        """Writes the answer to the row at `index` to disk."""
        key = self._keys[index]
        self._saved[key] = {"id": self.dataset.rows[index].id, **answer, "key": key}
        self._journal.append(self._saved[key])

    def run(self) -> SystemRun:
        """The predictions of all the rows, once none is lacking."""
        pairs = zip(self._keys, self.asks, strict=True)
        predictions = [self._saved[key] if key else {"error": ask} for key, ask in pairs]
        return SystemRun(self.dataset, self.system, predictions, self.file.as_posix())


def predict(
    dataset: Dataset, asks: Sequence[tuple[System, Sequence[Ask | str]]], stage: Stage, retry_errors: bool
) -> list[SystemRun]:
    """Each system's run on the data set. The systems share their models, and take the rows side by side."""
    ledgers = [Ledger(dataset, system, wanted, stage.folder, retry_errors) for system, wanted in asks]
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
        answers = with_progress(answers, label, total, total - len(missing), stage.activity)
        for answer, (ledger, index) in zip(answers, missing, strict=True):
            ledger.save(index, answer)
    return [replace(writers[ledger.file].run(), system=ledger.system) for ledger in ledgers]


def answer_items(task: str, timed: bool, llm: LLM, items: Sequence[Item]) -> Iterator[Prediction]:
    """Each item's prediction, in order. With `timed`, it holds the seconds since the one before."""
    windows = {spec: llm.prepare(spec) for spec in {system.spec for system, _ in items}}
    wanted = [(system, _for_model(ask, system, task, llm, windows[system.spec])) for system, ask in items]
    generates = isinstance(wanted[0][1], Request)
    answers = _generate(llm, [ask for _, ask in wanted]) if generates else _score(llm, wanted, windows)
    last = time.perf_counter()
    for answer, (_, ask) in zip(answers, items, strict=True):
        now = time.perf_counter()
        # A request names a method only where its row has no context for the system's.
        if getattr(getattr(ask, "request", ask), "method", None):
            answer["without_context"] = True
        yield answer | ({"seconds": now - last} if timed else {})
        last = now


def _given(value: Any) -> Any:
    """Without unset fields, so that a field added by a later release changes no key."""
    if isinstance(value, dict):
        return {key: _given(item) for key, item in sorted(value.items()) if item is not None}
    return value


def _for_model(ask: Any, system: System, task: str, llm: LLM, window: int | None) -> Any:
    """Adds the method, and the defaults that depend on whether the model is asked through a chat template."""
    if isinstance(ask, Query):
        return replace(ask, request=_for_model(ask.request, system, task, llm, window))
    if not isinstance(ask, Request):
        return ask
    ask = replace(ask, method=ask.method or system.spec)
    if system.released_method:
        ask = with_papers_wording(ask)
    if ask.prompt is not None or ask.chat is False or not llm.tokenizer.chat_template:
        return replace(ask, first_line=True) if task == "qa" and ask.first_line is None else ask
    # The context methods turn thinking off, and the systems must differ by their methods alone.
    ask = replace(ask, chat_template_kwargs={"enable_thinking": False, **(ask.chat_template_kwargs or {})})
    if task not in CHAT_MAX_TOKENS or "max_tokens" in system.options or system.released_method:
        return ask
    thinks = ask.chat_template_kwargs["enable_thinking"]
    room = CHAT_MAX_TOKENS["long" if thinks else task]
    if ask.truncate and window:
        # Truncation takes the answer's room from the context.
        room = max(ask.max_tokens, min(room, window // 4))
    return replace(ask, max_tokens=room)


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
    llm: LLM, items: Sequence[tuple[System, Query | WholeText]], windows: Mapping[str, int | None]
) -> Iterator[Prediction]:
    def queries(system: System, ask: Query | WholeText) -> Sequence[Query | TokenQuery]:
        if isinstance(ask, Query):
            return [replace(ask, mask_floor=system.mask_floor)]
        tokens = llm.tokenizer.encode(ask.text, add_special_tokens=False, verbose=False)
        return [
            replace(window, method=ask.method or system.spec, mask_floor=system.mask_floor)
            for window in rolling_windows(tokens, windows[system.spec] or DEFAULT_WINDOW)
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
