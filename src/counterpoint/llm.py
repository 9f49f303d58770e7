"""The LLM class: load a model, then generate, stream, score or check text."""

from __future__ import annotations

import asyncio
import gc
import os
import warnings
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack, overload

import torch
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from counterpoint.backends.base import Backend, RunnerChoice, Stats
from counterpoint.backends.dispatcher import Dispatcher
from counterpoint.backends.registry import BACKENDS
from counterpoint.call_arguments import (
    as_check,
    as_request,
    check_arguments,
    is_list,
    method_asked,
    read_shared_files,
)
from counterpoint.checking.fitting import ProbeReport, check_labels, fit_probe, gather_examples
from counterpoint.checking.probe import check_is_probe_folder
from counterpoint.completion import Check, Completion, Piece, Score, Usage
from counterpoint.config import EngineArguments, read_engine_config
from counterpoint.engine.base import BaseJob
from counterpoint.errors import CounterpointWarning, InputError, describe, warn_of_idle_gate
from counterpoint.methods import Method, parse_method
from counterpoint.models.info import ModelInfo
from counterpoint.output.handle import OutputHandle, TextHandle
from counterpoint.output.reasoning import UNWANTED_REASONING
from counterpoint.output.stream import AsyncStream, Stream
from counterpoint.planning.checks import UNMARKED_DOCUMENTS
from counterpoint.request import (
    CheckRequest,
    LabelledAnswer,
    Query,
    Request,
    RequestArguments,
    TokenQuery,
)

T = TypeVar("T")
OneRequest = str | Request | None
AnswerToCheck = str | CheckRequest | Mapping[str, Any]
"""A mapping has an `answer`, and perhaps a `question`, `messages`, and `context` or `documents`."""


class LLM:
    """A model, and the one engine that serves every request to it. Threads and coroutines may share it.

    Its calls take a `Request`'s fields as keywords. Each applies to every request that does not set it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | torch.nn.Module,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **arguments: Unpack[EngineArguments],
    ) -> None:
        """`model` is a hub id, a folder, a GGUF file, or a loaded model with its `tokenizer`.

        The keywords, such as `dtype` and `kv_memory`, are the fields of `counterpoint.config.EngineConfig`.
        """
        config = read_engine_config(arguments)
        self._open_dispatcher: Dispatcher | None = Dispatcher(
            BACKENDS[config.backend].start(model, tokenizer, config)
        )

    @classmethod
    def from_backend(cls, backend: Backend) -> Self:
        """An `LLM` over a backend that is already running, such as the one inside `vllm serve`."""
        llm = cls.__new__(cls)
        llm._open_dispatcher = Dispatcher(backend)
        return llm

    def close(self) -> None:
        """Frees the models and their caches. Unfinished requests fail, and so does any later call."""
        if self._open_dispatcher is not None:
            self._open_dispatcher.close()
            self._open_dispatcher = None
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _dispatcher(self) -> Dispatcher:
        if self._open_dispatcher is None:
            raise InputError("This LLM is closed. Make a new one.")
        return self._open_dispatcher

    @property
    def info(self) -> ModelInfo:
        """The model's sizes, window and end tokens."""
        return self._dispatcher.backend.main.info

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's tokenizer."""
        return self._dispatcher.backend.main.tokenizer

    @property
    def runner(self) -> RunnerChoice:
        """Which runner the model is on, and why."""
        return self.runners[self.info.name]

    @property
    def runners(self) -> dict[str, RunnerChoice]:
        """The runner of every model loaded so far, amateurs included, by the model's name."""
        return self._dispatcher.backend.runners()

    @property
    def stats(self) -> Stats:
        """The engine's present load, and its work since it was made."""
        return self._dispatcher.backend.stats()

    @property
    def max_batch(self) -> int:
        """How many requests run at once."""
        return self._dispatcher.engine.max_batch

    @property
    def healthy(self) -> bool:
        """False once it is closed, or once its engine has stopped for good under an async call."""
        return self._open_dispatcher is not None and self._open_dispatcher.stepper.failure is None

    def clear_prefixes(self) -> None:
        """Frees the caches and outputs that were kept from finished requests."""
        self._dispatcher.engine.clear_prefixes()

    def prepare(self, method: str | Method) -> int | None:
        """Loads the models and adapters that a method names, or raises why it cannot run on this model.

        Returns the smallest window among its branches, in tokens.
        """
        return self._dispatcher.planner.prepare(parse_method(method))

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, request: OneRequest = None, /, **arguments: Unpack[RequestArguments]
    ) -> Completion: ...

    @overload
    def generate(
        self, request: Iterable[str | Request], /, **arguments: Unpack[RequestArguments]
    ) -> list[Completion]: ...

    def generate(
        self, request: OneRequest | Iterable[str | Request] = None, /, **arguments: Unpack[RequestArguments]
    ) -> Completion | list[Completion]:
        """Answers a question or a `Request`, or a list of them in order.

        One request raises if it fails. In a list, one that fails has `finish_reason == "error"` and an
        `error`, and the rest go on.
        """
        if is_list(request):
            completions = list(self.generate_each(request, **arguments))
            _warn_of_problems(completions)
            return completions
        check_arguments(arguments)
        (job,) = self._dispatcher.text_jobs(as_request(request, arguments), streamed=False)
        completion = self._dispatcher.run(job)
        _warn_of_problems([completion])
        return completion

    def generate_each(
        self, requests: Iterable[str | Request], /, **arguments: Unpack[RequestArguments]
    ) -> Iterator[Completion]:
        """Yields each request's result in order, reading only a little ahead. A failure has an `error`."""
        check_arguments(arguments)
        read_shared_files(arguments)

        def plan(item: object) -> BaseJob[TextHandle] | Completion:
            try:
                return self._dispatcher.text_jobs(as_request(item, arguments), streamed=False)[0]
            except Exception as error:
                return _failed(method_asked(item, arguments), error)

        items = self._dispatcher.engine.run_in_order(map(plan, requests))
        return (_completion_of(item) for item in items)

    def stream(self, request: OneRequest = None, /, **arguments: Unpack[RequestArguments]) -> Stream:
        """Yields one answer in pieces, which join to `generate`'s text. Open streams are batched together."""
        check_arguments(arguments)
        (job,) = self._dispatcher.text_jobs(as_request(request, arguments), streamed=True)
        engine = self._dispatcher.engine
        engine.add(job)
        return Stream(job.output, engine.step, partial(engine.cancel, job))

    @overload
    async def agenerate(  # type: ignore[overload-overlap]
        self, request: OneRequest = None, /, **arguments: Unpack[RequestArguments]
    ) -> Completion: ...

    @overload
    async def agenerate(
        self, request: Iterable[str | Request], /, **arguments: Unpack[RequestArguments]
    ) -> list[Completion]: ...

    async def agenerate(
        self, request: OneRequest | Iterable[str | Request] = None, /, **arguments: Unpack[RequestArguments]
    ) -> Completion | list[Completion]:
        """`generate`, without blocking the event loop. Cancelling the task cancels its requests."""
        check_arguments(arguments)
        await asyncio.to_thread(read_shared_files, arguments)
        dispatcher = self._dispatcher
        # Each step looks at every request that has been started, so a long list waits here.
        started = asyncio.Semaphore(2 * self.max_batch)

        async def answer(item: object) -> Completion:
            async with started:
                (stream,) = await dispatcher.start_streams(as_request(item, arguments))
                return await stream.read_to_end()

        async def answer_or_fail(item: object) -> Completion:
            try:
                return await answer(item)
            except Exception as error:
                return _failed(method_asked(item, arguments), error)

        if is_list(request):
            completions = await asyncio.gather(*map(answer_or_fail, request))
            _warn_of_problems(completions)
            return completions
        completion = await answer(request)
        _warn_of_problems([completion])
        return completion

    async def astream(
        self, request: OneRequest = None, /, **arguments: Unpack[RequestArguments]
    ) -> AsyncGenerator[Piece, None]:
        """`stream`, for `async for`. The last piece has the `completion`."""
        check_arguments(arguments)
        (stream,) = await self.astream_samples(request, **arguments)
        with closing(stream):
            async for piece in stream:
                if piece.completion:
                    _warn_of_problems([piece.completion])
                yield piece

    async def astream_samples(
        self,
        request: OneRequest = None,
        /,
        *,
        n: int = 1,
        fill_up_to: int | None = None,
        **arguments: Unpack[RequestArguments],
    ) -> list[AsyncStream]:
        """Starts `n` answers to one request, and returns a stream for each. Bad input raises here.

        With `fill_up_to`, any request that sets no `max_tokens` runs to its end as a chat answer does, but to
        no more than that many tokens.
        """
        check_arguments(arguments)
        for name, count in (("n", n), ("fill_up_to", 1 if fill_up_to is None else fill_up_to)):
            if not isinstance(count, int) or count < 1:
                raise InputError(f"{name} cannot be {count!r}. Give a positive whole number.")
        return await self._dispatcher.start_streams(as_request(request, arguments), n, fill_up_to)

    def run_engine_during(self, function: Callable[[], T]) -> T:
        """Calls `function` on another thread, and runs the model for its async calls on this one.

        On a CPU, a model is fastest on the thread that loaded it. Returns what `function` returns.
        """
        return self._dispatcher.stepper.run_during(function)

    def score(
        self,
        request: str | Request,
        continuations: Sequence[str],
        *,
        mask_floor: float | None = None,
        **arguments: Unpack[RequestArguments],
    ) -> list[float]:
        """Returns the log-probability of each continuation under the method, with no candidate mask.

        `mask_floor` keeps the mask, and gives a masked token that log-probability.
        """
        check_arguments(arguments)
        job = self._dispatcher.scoring_job(as_request(request, arguments), continuations, mask_floor)
        return [score.logprob for score in self._dispatcher.run(job)]

    def score_each(
        self,
        queries: Iterable[Query | TokenQuery],
        /,
        *,
        mask_floor: float | None = None,
        **arguments: Unpack[RequestArguments],
    ) -> Iterator[list[Score] | Exception]:
        """Scores many queries in one batch. Yields each one's scores in order, or the error that it met."""
        check_arguments(arguments)

        def plan(query: Query | TokenQuery) -> BaseJob[OutputHandle[list[Score]]]:
            floor = mask_floor if query.mask_floor is None else query.mask_floor
            if isinstance(query, TokenQuery):
                request = as_request(Request(prompt="", method=query.method), arguments)
                return self._dispatcher.scoring_job(request, query, floor)
            return self._dispatcher.scoring_job(
                as_request(query.request, arguments), query.continuations, floor
            )

        return self._dispatcher.run_each(plan, queries)

    def check(self, answer: AnswerToCheck, /, **arguments: Unpack[RequestArguments]) -> Check:
        """Says how far the documents support each sentence of an answer, whoever wrote it.

        Give the documents as `context`, and a `question` or `messages` if there is one. `probe`, `verifier`
        and `check_threshold` apply as they do to `generate(check=True)`.
        """
        check_arguments(arguments)
        return self._dispatcher.run(self._dispatcher.backend.checker.job(as_check(answer, arguments)))

    async def acheck(self, answer: AnswerToCheck, /, **arguments: Unpack[RequestArguments]) -> Check:
        """`check`, without blocking the event loop. Cancelling the task cancels the work."""
        check_arguments(arguments)
        return await self._dispatcher.check(as_check(answer, arguments))

    def check_each(
        self, answers: Iterable[AnswerToCheck], /, **arguments: Unpack[RequestArguments]
    ) -> Iterator[Check]:
        """Yields each answer's check in order, reading only a little ahead. A failure has an `error`."""
        check_arguments(arguments)
        read_shared_files(arguments)
        checker = self._dispatcher.backend.checker
        checker.prepare(arguments.get("probe"), arguments.get("verifier"))
        outcomes = self._dispatcher.run_each(lambda item: checker.job(as_check(item, arguments)), answers)
        return (
            Check(False, 0.0, [], error=describe(outcome)) if isinstance(outcome, Exception) else outcome
            for outcome in outcomes
        )

    def fit_probe(
        self, answers: Iterable[LabelledAnswer], output: str | os.PathLike[str], *, made_up: bool = False
    ) -> ProbeReport:
        """Fits a probe for this model on labelled answers, and writes it into the folder `output`.

        `made_up` says that the answers come from `made_up_answers`, and are not real ones.
        """
        checker, folder = self._dispatcher.backend.checker, Path(output).expanduser()
        check_is_probe_folder(folder)
        labelled = [check_labels(item) for item in answers]
        readings = self._dispatcher.run_each(checker.job_for_fitting, labelled)
        examples = gather_examples(labelled, tqdm(readings, "Reading", len(labelled), disable=None))
        probe, report = fit_probe(examples, checker.model.info, checker.fingerprint, made_up=made_up)
        probe.save(folder)
        return report


def _completion_of(item: BaseJob[TextHandle] | Completion) -> Completion:
    if isinstance(item, Completion):
        return item
    outcome = item.output.outcome()
    return _failed(item.output.spec.method, outcome) if isinstance(outcome, Exception) else outcome


def _failed(method: object, error: Exception) -> Completion:
    return Completion("", [], "error", str(method), Usage(), error=describe(error))


def _warn_of_problems(completions: Sequence[Completion]) -> None:
    """Warns of failed requests, and of each method whose gate stayed shut throughout."""
    failed = [index for index, completion in enumerate(completions) if completion.error]
    if failed:
        error = completions[failed[0]].error
        message = f"{len(failed)} of {len(completions)} requests failed. At index {failed[0]}: {error}"
        warnings.warn(message, CounterpointWarning, stacklevel=3)
    for note in (UNMARKED_DOCUMENTS, UNWANTED_REASONING):
        if any(note in completion.notes for completion in completions):
            warnings.warn(note, CounterpointWarning, stacklevel=3)
    gate_rates = defaultdict(list)
    for completion in completions:
        if completion.gate_rate is not None:
            gate_rates[completion.method].append(completion.gate_rate)
    for method, rates in gate_rates.items():
        if not any(rates):
            warn_of_idle_gate(method)
