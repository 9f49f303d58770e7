"""Runs requests on the `LLM`, in any protocol: the queue, the cache's privacy, metrics and the log."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from counterpoint.completion import Check, Piece
from counterpoint.errors import GenerationError
from counterpoint.llm import LLM
from counterpoint.methods import Method
from counterpoint.options import DecodingOptions, read_options
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.output.stream import AsyncStream
from counterpoint.prompts.context import RequestContext
from counterpoint.request import PRIVATE, CheckRequest, Request, TokenPrompt
from counterpoint.sampling.grammar import Grammars
from counterpoint.server.catalog import Catalog, MethodChoice
from counterpoint.server.errors import ApiError, as_api_error, check_limit, log_failure, logger
from counterpoint.server.metrics import Metrics
from counterpoint.server.settings import ServerSettings
from counterpoint.server.tools import ToolFormat

RequestOutcome = Literal["finished", "cancelled", "failed"]
HOW_TO_MARK = "If it has documents, send them as documents, or put them between <context> and </context>."


@dataclass(frozen=True)
class ServedPrompt:
    """One prompt of a request, ready for the library."""

    request: Request
    """Its method has the real paths of adapters and models."""
    method: Method
    """The same method, with the operator's names for them."""
    context_source: str | None
    """Where the context came from, such as `documents`."""
    lacked_context: bool
    """Whether it runs without the context method that was asked for, because it has no context."""


@dataclass(frozen=True)
class ServedChoice:
    """One answer that is being written, and what its response says of it. It holds none of the prompt."""

    stream: AsyncStream
    options: DecodingOptions
    spec: str
    """The method that runs, with the operator's names in it."""
    context_source: str | None
    notes: Sequence[str]


class RunningRequest:
    """The choices of one request. Their pieces wait here, so that a slow client holds no cache or place."""

    def __init__(self, choices: Sequence[ServedChoice], on_end: Callable[["RunningRequest"], None]) -> None:
        self.choices = choices
        self.outcome: RequestOutcome = "finished"
        self.error: Exception | None = None
        self.first_token_at: float | None = None
        self.token_count = 0
        self._pieces: asyncio.Queue[tuple[int, Piece] | None] = asyncio.Queue()
        self._task = asyncio.create_task(self._collect_all(on_end))

    async def __aiter__(self) -> AsyncIterator[tuple[int, Piece]]:
        """Yields each piece with the index of its choice, and then raises the failure, if there was one."""
        while (item := await self._pieces.get()) is not None:
            yield item
        if self.error:
            raise self.error

    def cancel(self) -> None:
        """Ends the choices that are unfinished. The engine frees their caches after its present step."""
        for choice in self.choices:
            choice.stream.close()

    async def _collect_all(self, on_end: Callable[["RunningRequest"], None]) -> None:
        await asyncio.gather(*(self._collect(index) for index in range(len(self.choices))))
        if self.error:
            self.outcome = "failed"
        on_end(self)
        self._pieces.put_nowait(None)

    async def _collect(self, index: int) -> None:
        finished = False
        try:
            async for piece in self.choices[index].stream:
                self.first_token_at = self.first_token_at or time.monotonic()
                self.token_count += len(piece.token_ids)
                finished = piece.completion is not None
                self._pieces.put_nowait((index, piece))
        except Exception as error:
            self.error = self.error or error
            self.cancel()
        if not finished:
            self.outcome = "cancelled"


class Service:
    """One model, served under the operator's settings. Every protocol's handler calls it."""

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm, self.settings = llm, settings
        self.catalog = Catalog(llm, settings)
        if settings.checking:
            llm.check("", **settings.checking)  # loads a probe and a verifier now, or says why it cannot
        self.token_texts = TokenTexts(llm.tokenizer)
        self.grammars = Grammars(llm.tokenizer, llm.info.vocabulary_size, llm.info.eos)
        self.tool_format = ToolFormat(llm.tokenizer, self.token_texts, self.grammars)
        self.metrics = Metrics(lambda: llm.stats, lambda: self.healthy, self.catalog.default.name)
        self._capacity = llm.max_batch + settings.limits.max_queue
        self._unfinished = 0
        self._model_runs = True
        self._trial_run: asyncio.Task[None] | None = None

    @property
    def healthy(self) -> bool:
        """False once the engine has stopped, or the model has failed to run even an empty prompt."""
        return self.llm.healthy and self._model_runs

    def api_error(self, error: Exception) -> ApiError:
        """What a client is told of any failure. It shows no path on this machine."""
        if not self.llm.healthy and isinstance(error, GenerationError):
            log_failure(error)
            return _engine_stopped()
        failure = as_api_error(error)
        message = self.catalog.hide_paths(str(failure))
        return ApiError(failure.status, message, param=failure.param, code=failure.code)

    def check_choice_count(self, n: int, prompt_count: int) -> None:
        """Refuses a request for more choices than the limit, or than the queue could ever hold."""
        param = "n" if prompt_count == 1 else "n times the prompts"
        limit = min(self.settings.limits.max_choices, self._capacity)
        check_limit(param, n * prompt_count, limit, "--max-choices")

    def prompt(
        self, request: Request, choice: MethodChoice, context_source: str | None, cache_salt: str | None
    ) -> ServedPrompt:
        """Completes a request with its method and its share of the cache.

        With no `context_source` and no template, context is looked for inside the messages or the prompt.
        """
        if (
            context_source is None
            and request.template is None
            and not isinstance(request.prompt, TokenPrompt)
        ):
            request = replace(request, context_between=self.settings.delimiters or None, find_context=True)
            context_source = self._source_of_passages(request)
        method = choice.to_run(has_context=context_source is not None)
        request = replace(request, method=self.catalog.resolve(method), cache_salt=self._salt(cache_salt))
        return ServedPrompt(request, method, context_source, lacked_context=method is not choice.method)

    async def start(
        self, prompts: Sequence[ServedPrompt], n: int, log_id: str, arrived: float
    ) -> RunningRequest:
        """Starts `n` choices for each prompt, or none if one is refused. `arrived` is a monotonic time."""
        count = n * len(prompts)
        self._take_places(count)
        choices: list[ServedChoice] = []
        try:
            for prompt in prompts:
                choices += await self._start_samples(prompt, n)
        except BaseException:
            self._unfinished -= count
            for choice in choices:
                choice.stream.close()
            raise
        # The name alone, because a spec's options can hold a client's text.
        method_name = prompts[0].method.name
        lacked_context = sum(prompt.lacked_context for prompt in prompts)
        return RunningRequest(choices, partial(self._end, log_id, method_name, n, lacked_context, arrived))

    async def check(self, item: CheckRequest, cache_salt: str | None) -> Check:
        """Checks a given answer. It takes one place in the queue, as a choice does."""
        self._take_places(1)
        started, outcome = time.monotonic(), "failed"
        try:
            check = await self.llm.acheck(item, cache_salt=self._salt(cache_salt), **self.settings.checking)
            outcome = "finished"
            self.metrics.latency.labels("check").observe(time.monotonic() - started)
            return check
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            self._unfinished -= 1
            self.metrics.requests.labels("check", "documents", outcome).inc()
            logger.info(f"check {outcome}: seconds={time.monotonic() - started:.2f}")

    def _salt(self, given: str | None) -> str | None:
        return PRIVATE if given is None and not self.settings.share_prefixes else given

    def _take_places(self, count: int) -> None:
        if not self.healthy:
            raise _engine_stopped()
        if self._unfinished + count > self._capacity:
            raise ApiError(
                429, "The queue is full. Try again shortly, or raise --max-queue.", code="queue_full"
            )
        self._unfinished += count

    def _source_of_passages(self, request: Request) -> str | None:
        passages = RequestContext(request).passages
        check_limit("documents", len(passages), self.settings.limits.max_documents, "--max-documents")
        return ", ".join(dict.fromkeys(passage.source for passage in passages)) or None

    async def _start_samples(self, prompt: ServedPrompt, n: int) -> list[ServedChoice]:
        options = read_options(prompt.request.options)
        limit = self.settings.limits.max_output_tokens
        streams = await self.llm.astream_samples(prompt.request, n=n, fill_up_to=limit)
        spec = self.catalog.public_spec(prompt.method, streams[0].method)
        notes = [self.catalog.hide_paths(note) for note in streams[0].notes]
        if prompt.lacked_context:
            notes.append(f"No context was found, so this request ran as {prompt.method}. {HOW_TO_MARK}")
        return [ServedChoice(stream, options, spec, prompt.context_source, notes) for stream in streams]

    def _end(
        self, log_id: str, method: str, n: int, lacked_context: int, arrived: float, request: RunningRequest
    ) -> None:
        """Frees the request's places in the queue, and counts and logs it."""
        self._unfinished -= len(request.choices)
        metrics, seconds = self.metrics, time.monotonic() - arrived
        source = request.choices[0].context_source or "none"
        prompt_tokens = sum(choice.stream.usage.prompt_tokens for choice in request.choices[::n])
        metrics.requests.labels(method, source.partition(",")[0], request.outcome).inc()
        metrics.lacked_context.inc(lacked_context)
        metrics.prompt_tokens.labels(method).inc(prompt_tokens)
        metrics.completion_tokens.labels(method).inc(request.token_count)
        if request.first_token_at:
            metrics.first_token.labels(method).observe(request.first_token_at - arrived)
        if request.outcome == "finished":
            metrics.latency.labels(method).observe(seconds)
        logger.info(
            f"{log_id} {request.outcome}: method={method} context={source} prompt_tokens={prompt_tokens} "
            f"completion_tokens={request.token_count} seconds={seconds:.2f}"
            + (" (no context was found, so the context method did not run)" if lacked_context else "")
        )
        model_failed = request.error is not None and request.error.__cause__ is not None
        if model_failed and self.healthy and (self._trial_run is None or self._trial_run.done()):
            self._trial_run = asyncio.create_task(self._check_model_runs())

    async def _check_model_runs(self) -> None:
        """Tells a request that the model cannot run from a model that can run none, as on a lost GPU."""
        try:
            (stream,) = await self.llm.astream_samples(prompt="", max_tokens=1, cache_salt=PRIVATE)
            async for _ in stream:
                pass
        except GenerationError as error:
            log_failure(error)
            self._model_runs = False


def _engine_stopped() -> ApiError:
    return ApiError(
        503, "The engine has stopped. Restart the server, and see its log.", code="engine_stopped"
    )
