"""The front door."""

from __future__ import annotations

import asyncio
import os
import typing
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal, TypeVar, Unpack, overload

import torch
from transformers import PreTrainedTokenizerBase

from counterpoint.backends.base import Backend, RunnerChoice, Stats
from counterpoint.backends.builtin import OwnBackend
from counterpoint.backends.builtin_store import OwnLibrary
from counterpoint.backends.vllm.launch import refuse_own_arguments, start_vllm
from counterpoint.completion import Completion, Score, Usage
from counterpoint.engine.background import BackgroundStepper
from counterpoint.engine.base import Task
from counterpoint.engine.jobs.score import Scoring
from counterpoint.errors import CounterpointWarning, InputError, describe, warn_of_idle_gate
from counterpoint.methods import Method, parse_method
from counterpoint.models.info import ModelInfo
from counterpoint.models.loading import LoadSettings
from counterpoint.options import Options, read_options
from counterpoint.output.async_stream import AsyncStream
from counterpoint.output.handle import Writing
from counterpoint.output.stream import Stream
from counterpoint.prompts.templates import Template
from counterpoint.request import Message, Query, Request, TokenQuery
from counterpoint.runners.budget import read_size
from counterpoint.runners.transformers.linear import Quantization
from counterpoint.runners.transformers.selection import RunnerName

T = TypeVar("T")

MAX_STEP_TOKENS = 1024


class Arguments(Options, total=False):
    """A `Request`'s fields, as keywords. Each applies to every request that does not set it."""

    question: str | None
    context: str | Sequence[str] | None
    template: str | Template | None
    topic: str | None
    messages: Sequence[Message] | None
    prompt: str | None
    contrast_prompt: str | None
    context_between: Sequence[tuple[str, str]] | None
    context_in_tools: bool | None
    chat: bool | None
    method: str | Method | None
    cache_salt: str | None


class LLM:
    """A model, and the one engine that serves every request to it. Threads may share it."""

    def __init__(
        self,
        model: str | os.PathLike[str] | torch.nn.Module,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        revision: str | None = None,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        device_map: str | dict[str, Any] | None = None,
        max_model_len: int | None = None,
        kv_memory: int | str | None = None,
        trust_remote_code: bool = False,
        runner: RunnerName = "auto",
        quantization: Quantization | None = None,
        compact_weights: bool = True,
        max_batch: int = 64,
        max_step_tokens: int = MAX_STEP_TOKENS,
        speculation: bool = True,
        prefix_memory: int | str | None = None,
        output_memory: int | str = 0,
        backend: Literal["counterpoint", "vllm"] = "counterpoint",
        engine_args: Mapping[str, Any] | None = None,
    ) -> None:
        """`model` is a hub id, a folder, or a loaded model with its `tokenizer`.

        `compact_weights` keeps a 16-bit checkpoint in 16 bits on a CPU, which suits small batches.
        `max_batch` requests run at once, and one step feeds about `max_step_tokens` tokens.
        `prefix_memory` is how much of `kv_memory` finished requests' caches may keep for reuse.
        `output_memory` keeps that much of the latest logits, so that requests for one text share them.
        `engine_args` go to vLLM, if that is the `backend`.
        """
        if runner not in typing.get_args(RunnerName):
            raise InputError(f"Unknown runner {runner!r}. Use auto, packed, stock or paged.")
        if quantization not in (None, "int8"):
            raise InputError(f"Unknown quantization {quantization!r}. Use int8, or leave it out.")
        sizes = {"max_batch": max_batch, "max_step_tokens": max_step_tokens, "max_model_len": max_model_len}
        for name, size in sizes.items():
            if size is not None and not (isinstance(size, int) and size > 0):
                raise InputError(f"{name} cannot be {size!r}. Give a positive whole number.")
        prefixes = None if prefix_memory is None else read_size("prefix_memory", prefix_memory, least=0)
        outputs = read_size("output_memory", output_memory, least=0)
        budget = None if kv_memory is None else read_size("kv_memory", kv_memory)
        settings = LoadSettings(revision, dtype, device, device_map, trust_remote_code)
        if backend == "vllm":
            own_only = {
                "tokenizer": tokenizer,
                "device_map": device_map,
                "runner": runner != "auto",
                "quantization": quantization,
                "compact_weights": not compact_weights,
                "max_step_tokens": max_step_tokens != MAX_STEP_TOKENS,
                "prefix_memory": prefix_memory is not None,
                "output_memory": outputs,
            }
            refuse_own_arguments([name for name, given in own_only.items() if given])
            self._backend: Backend = start_vllm(
                model, settings, max_model_len, budget, max_batch, engine_args or {}
            )
        elif backend != "counterpoint":
            raise InputError(f"Unknown backend {backend!r}. Use counterpoint or vllm.")
        elif engine_args:
            raise InputError("engine_args are for vLLM. Set the backend to vllm, or leave them out.")
        else:
            library = OwnLibrary(
                model,
                tokenizer,
                settings,
                runner=runner,
                quantization=quantization,
                compact_weights=compact_weights,
                max_model_len=max_model_len,
                kv_memory=budget,
            )
            self._backend = OwnBackend(
                library,
                max_batch=max_batch,
                max_step_tokens=max_step_tokens,
                speculation=speculation,
                prefix_memory=prefixes,
                output_memory=outputs,
            )
        self._attach(self._backend)

    def _attach(self, backend: Backend) -> None:
        self._backend = backend
        self._library = self._backend.library
        self._main: ModelInfo = self._library.main
        self._planner = self._backend.planner
        self._engine = self._backend.engine
        self._stepper = BackgroundStepper(self._engine)
        # Threads of its own, so that the event loop's other work does not queue behind long prompts.
        self._planning_threads = ThreadPoolExecutor(thread_name_prefix="planner")

    @classmethod
    def from_backend(cls, backend: Backend) -> LLM:
        """An `LLM` over a backend that is already running, such as the one inside `vllm serve`."""
        llm = cls.__new__(cls)
        llm._attach(backend)
        return llm

    @property
    def info(self) -> ModelInfo:
        """The model's sizes, window and end tokens."""
        return self._main

    @property
    def max_batch(self) -> int:
        """How many requests run at once."""
        return self._engine.max_batch

    @property
    def healthy(self) -> bool:
        """False once the engine has stopped for good under an async call."""
        return self._stepper.failure is None

    def run_engine_during(self, function: Callable[[], T]) -> T:
        """Calls `function` on another thread, and does the work of its async calls on this one."""
        return self._stepper.run_during(function)

    async def astream_samples(
        self,
        request: str | Request | None = None,
        /,
        *,
        n: int = 1,
        fill_up_to: int | None = None,
        **arguments: Unpack[Arguments],
    ) -> list[AsyncStream]:
        """Starts `n` answers to one request, and returns a stream for each."""
        _check_arguments(arguments)
        plan = partial(
            self._planner.samples, _as_request(request, arguments), n, streamed=True, fill_up_to=fill_up_to
        )
        jobs = await asyncio.get_running_loop().run_in_executor(self._planning_threads, plan)
        return [self._stepper.submit(job) for job in jobs]

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._main.tokenizer

    @property
    def has_encoder(self) -> bool:
        return self._main.has_encoder

    @property
    def runner(self) -> RunnerChoice:
        """Which runner the model is on, and why."""
        return self.runners[self._main.name]

    @property
    def runners(self) -> dict[str, RunnerChoice]:
        """The same for every model loaded so far, amateurs included."""
        return self._backend.runners()

    @property
    def stats(self) -> Stats:
        return self._backend.stats()

    def clear_prefixes(self) -> None:
        """Frees the caches and outputs that were kept from finished requests."""
        self._engine.clear_prefixes()

    def prepare(self, method: str | Method) -> int | None:
        """Loads the models and adapters that a method names, or raises why it cannot run on this model.

        Returns the smallest window among its branches, in tokens.
        """
        return self._planner.prepare(parse_method(method))

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, request: str | Request | None = None, /, **arguments: Unpack[Arguments]
    ) -> Completion: ...

    @overload
    def generate(
        self, request: Iterable[str | Request], /, **arguments: Unpack[Arguments]
    ) -> list[Completion]: ...

    def generate(
        self,
        request: str | Request | Iterable[str | Request] | None = None,
        /,
        **arguments: Unpack[Arguments],
    ) -> Completion | list[Completion]:
        """Answers a question or a `Request`, or a list of them in order.

        One request raises if it fails. In a list, one that fails has `finish_reason == "error"` and an
        `error`, and the rest go on.
        """
        _check_arguments(arguments)
        if isinstance(request, str | Mapping) or not isinstance(request, Iterable):
            job = self._planner.decoding(_as_request(request, arguments), streamed=False)
            self._run([job])
            if job.error:
                raise job.error
            assert job.completion is not None
            _warn_of_idle_gates([job.completion])
            return job.completion

        completions = list(self.generate_each(request, **arguments))
        if failures := [(index, item.error) for index, item in enumerate(completions) if item.error]:
            index, error = failures[0]
            message = f"{len(failures)} of {len(completions)} requests failed. At index {index}: {error}"
            warnings.warn(message, CounterpointWarning, stacklevel=2)
        _warn_of_idle_gates(completions)
        return completions

    def generate_each(
        self, requests: Iterable[str | Request], /, **arguments: Unpack[Arguments]
    ) -> Iterator[Completion]:
        """Yields each request's result in order, reading only a little ahead. A failure has an `error`."""
        _check_arguments(arguments)
        plans = self._engine.in_order(self._plan_or_fail(item, arguments) for item in requests)
        return (_outcome(plan) if isinstance(plan, Writing) else plan for plan in plans)

    def stream(self, request: str | Request | None = None, /, **arguments: Unpack[Arguments]) -> Stream:
        """Yields one answer in pieces, which join to `generate`'s text. Open streams are batched together."""
        _check_arguments(arguments)
        job = self._planner.decoding(_as_request(request, arguments), streamed=True)
        return Stream(self._engine, job, lambda completion: _warn_of_idle_gates([completion]))

    def score(
        self,
        request: str | Request,
        continuations: Sequence[str],
        *,
        mask_floor: float | None = None,
        **arguments: Unpack[Arguments],
    ) -> list[float]:
        """The log-probability of each continuation under the method, with no candidate mask.

        `mask_floor` keeps the mask, and gives a masked token that log-probability.
        """
        _check_arguments(arguments)
        job = self._planner.scoring(_as_request(request, arguments), continuations, mask_floor)
        self._run([job])
        if job.error:
            raise job.error
        return [score.logprob for score in job.scores]

    def score_each(
        self,
        queries: Iterable[Query | TokenQuery],
        /,
        *,
        mask_floor: float | None = None,
        **arguments: Unpack[Arguments],
    ) -> Iterator[list[Score] | Exception]:
        """Scores many queries in one batch. Yields each one's scores in order, or the error that it met."""
        _check_arguments(arguments)

        def plan(query: Query | TokenQuery) -> Scoring | Exception:
            try:
                floor = mask_floor if query.mask_floor is None else query.mask_floor
                if isinstance(query, TokenQuery):
                    request = Request(prompt="", method=query.method)
                    return self._planner.scoring(_as_request(request, arguments), query, floor)
                request = _as_request(query.request, arguments)
                return self._planner.scoring(request, query.continuations, floor)
            except Exception as error:
                return error

        plans = self._engine.in_order(map(plan, queries))
        return (job.error or job.scores if isinstance(job, Scoring) else job for job in plans)

    def _plan_or_fail(self, item: object, arguments: Arguments) -> Writing | Completion:
        try:
            return self._planner.decoding(_as_request(item, arguments), streamed=False)
        except Exception as error:
            return _failed(getattr(item, "method", None) or arguments.get("method") or "", error)

    def _run(self, jobs: Sequence[Task]) -> None:
        try:
            for job in jobs:
                self._engine.add(job)
            for job in jobs:
                while not job.done:
                    self._engine.step()
        finally:
            for job in jobs:
                if not job.done:
                    self._engine.cancel(job)


def _check_arguments(arguments: Arguments) -> None:
    """A mistake in what all requests share is raised once, not reported for each."""
    others = Arguments.__annotations__.keys() - Options.__annotations__.keys()
    read_options({name: value for name, value in arguments.items() if name not in others})
    if (method := arguments.get("method")) is not None:
        parse_method(method)


def _as_request(item: object, arguments: Mapping[str, Any]) -> Request:
    if not isinstance(item, str | Request | None):
        raise InputError(
            f"Expected a question or a Request, not {item!r:.80}. A conversation goes in messages=."
        )
    request = item if isinstance(item, Request) else Request(item)
    unset = {field.name for field in fields(request) if getattr(request, field.name) is None}
    return replace(request, **{name: value for name, value in arguments.items() if name in unset})


def _outcome(job: Writing) -> Completion:
    if job.error:
        return _failed(job.brief.method, job.error)
    assert job.completion is not None
    return job.completion


def _failed(method: object, error: Exception) -> Completion:
    return Completion("", [], "error", str(method), Usage(), error=describe(error))


def _warn_of_idle_gates(completions: Iterable[Completion]) -> None:
    rates = defaultdict(list)
    for completion in completions:
        if completion.gate_rate is not None:
            rates[completion.method].append(completion.gate_rate)
    for method in (method for method, own in rates.items() if not any(own)):
        warn_of_idle_gate(method)
