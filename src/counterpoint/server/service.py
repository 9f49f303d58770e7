"""Takes a body through the queue and the engine, and accounts for it."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from counterpoint.backends.base import Backend
from counterpoint.options import DEFAULT_MAX_TOKENS
from counterpoint.output.handle import Writing
from counterpoint.request import Request
from counterpoint.server.answers import Answer, Delta, ParsedAnswer
from counterpoint.server.catalog import Catalog
from counterpoint.server.errors import ApiError, logger, over_limit
from counterpoint.server.metrics import Metrics
from counterpoint.server.replies import ChatReply, Reply, TextReply
from counterpoint.server.schemas import ChatBody, TextBody
from counterpoint.server.settings import Settings
from counterpoint.server.tools import ToolFormat
from counterpoint.server.translate import Translator, count_choices
from counterpoint.server.worker import Ticket, Worker, engine_died


class Service:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.settings = settings
        self.backend = backend
        self.catalog = Catalog(backend, settings)
        self.tools = ToolFormat(backend)
        self.worker = Worker(backend)
        self.metrics = Metrics(backend.stats, lambda: self.worker.alive)
        self._translator = Translator(backend, settings, self.catalog, self.tools)
        self._capacity = backend.engine.max_batch + settings.limits.max_queue
        self._unfinished = 0
        # Its own threads, so that refusals and finished answers do not wait behind long prompts.
        self._planners = ThreadPoolExecutor(thread_name_prefix="planner")

    async def start(self, body: ChatBody | TextBody) -> tuple[Reply, Ticket]:
        arrived, count = time.monotonic(), count_choices(body)
        if not self.worker.alive:
            raise engine_died()
        if count > (most := min(self.settings.limits.max_choices, self._capacity)):
            raise over_limit("n" if count == body.n else "n times the prompts", count, most, "--max-choices")
        if self._unfinished + count > self._capacity:
            raise ApiError(
                429, "The queue is full. Try again shortly, or raise --max-queue.", code="queue_full"
            )
        self._unfinished += count
        try:
            # Tokenising a long prompt or compiling a schema would stall the event loop, or the engine.
            reply, jobs = await asyncio.get_running_loop().run_in_executor(self._planners, self._plan, body)
        except BaseException:
            self._unfinished -= count
            raise
        ticket = Ticket(jobs, partial(self._account, reply, body.n, arrived))
        self.worker.submit(ticket)
        return reply, ticket

    def _plan(self, body: ChatBody | TextBody) -> tuple[Reply, list[Writing]]:
        order = self._translator.order(body)
        chat = isinstance(body, ChatBody)
        open_ended = not (body.max_tokens or getattr(body, "max_completion_tokens", None))
        jobs: list[Writing] = []
        answers: list[Answer] = []
        for item in order.items:
            for job in self._jobs(item.request, body.n, open_ended):
                jobs.append(job)
                if isinstance(body, ChatBody) and (order.tools or self.tools.parses_reasoning):
                    parser = self.tools.parser(job.prompt, order.tools)
                    answers.append(ParsedAnswer(item, job, parser, order, body.parallel_tool_calls))
                else:
                    answers.append(Answer(item, job))
        if chat and body.logprobs:
            self._token_bytes(0)  # builds the table here, away from the event loop
        kind = ChatReply if chat else TextReply
        return kind(body, self.settings.names[0], answers, order.notes, self._token_bytes), jobs

    def _jobs(self, request: Request, count: int, open_ended: bool) -> list[Writing]:
        samples = partial(self.backend.planner.samples, count=count, streamed=True, fill=open_ended)
        if request.truncate and open_ended and "max_tokens" not in self.settings.options:
            # Room for an answer of any length would cost half the window, even for a context that fits.
            room = max(DEFAULT_MAX_TOKENS, request.min_tokens or 0)
            cut = samples(replace(request, max_tokens=min(room, self.settings.limits.max_output_tokens)))
            if cut[0].brief.usage.truncated_tokens:
                return cut
            request = replace(request, truncate=False)
        return samples(request)

    def _token_bytes(self, token: int) -> bytes | None:
        return self.backend.planner.grammars.token_bytes(token)

    def _account(self, reply: Reply, samples: int, arrived: float, ticket: Ticket) -> None:
        self._unfinished -= len(ticket.jobs)
        metrics, prompts, seconds = self.metrics, reply.answers[::samples], time.monotonic() - arrived
        # The name alone, because a spec's options can hold a client's text.
        method, source = ticket.jobs[0].brief.method.name, prompts[0].item.context_source or "none"
        prompt_tokens = sum(answer.usage.prompt_tokens for answer in prompts)
        lacked = sum(answer.item.lacked_context for answer in prompts)
        metrics.requests.labels(method, source.partition(",")[0], ticket.outcome).inc()
        metrics.lacked_context.inc(lacked)
        metrics.prompt_tokens.labels(method).inc(prompt_tokens)
        metrics.completion_tokens.labels(method).inc(ticket.tokens)
        if ticket.first_token_at:
            metrics.first_token.labels(method).observe(ticket.first_token_at - arrived)
        if ticket.outcome == "finished":
            metrics.latency.labels(method).observe(seconds)
        logger.info(
            f"{reply.id} {ticket.outcome}: method={method} context={source} prompt_tokens={prompt_tokens} "
            f"completion_tokens={ticket.tokens} seconds={seconds:.2f}"
            + (" (no context was found, so the context method did not run)" if lacked else "")
        )


async def deltas(reply: Reply, ticket: Ticket) -> AsyncIterator[tuple[int, Delta]]:
    while (event := await ticket.events.get()) is not None:
        if isinstance(event, BaseException):
            raise event
        index, piece = event
        yield index, reply.answers[index].read(piece)
