"""Sends jobs to vLLM, and turns the tokens that come back into text."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from counterpoint.engine.base import BaseJob, Engine, engine_closed
from counterpoint.errors import GenerationError, first_line
from counterpoint.output.handle import TextHandle
from counterpoint.output.transcript import Transcript
from counterpoint.planning.plan import GenerationPlan
from counterpoint.scale.vllm.messages import KEY, OUT_OF_STEP, PairSpec, SchedulerCounts, TokenReport

if TYPE_CHECKING:
    from counterpoint.backends.vllm.links import Link


class VllmJob(BaseJob[TextHandle]):
    """One text. vLLM's workers choose its tokens, and this reads them."""

    def __init__(self, planned: GenerationPlan, streamed: bool) -> None:
        spec, sampler, branches = planned.spec, planned.sampler, planned.plan.branches
        super().__init__(TextHandle(spec, streamed))
        self.name = f"{KEY}-{uuid.uuid4().hex}"
        self.cache_salt = planned.plan.cache_salt
        self.stop_tokens = sampler.stop_tokens
        self.transcript = Transcript(spec, sampler.stop_tokens)
        self.pair = PairSpec(
            method=str(spec.method),
            # The seed is fixed here, because every rank of a tensor-parallel model draws for itself.
            options=spec.options.model_copy(update={"seed": sampler.seed, "chat_template_kwargs": {}}),
            asked=spec.asked,
            phase=spec.phase,
            sample_index=sampler.sample_index,
            twin_prompt=list(branches[1].prompt) if len(branches) > 1 else None,
            twin_adapter=branches[-1].adapter,
        )

    def read(self, tokens: Sequence[int], report: TokenReport) -> None:
        """Takes the token that vLLM appended, after checking that it is the one that our sampler chose."""
        chosen = report.chosen
        if chosen is None or report.position != len(self.transcript) or [chosen.token] != list(tokens):
            self.output.finish(GenerationError(report.error or OUT_OF_STEP))
            return
        piece = self.transcript.add(chosen)
        self.output.publish(piece, self.transcript.completion())
        if self.transcript.finish_reason:
            self.output.finish()


class VllmEngine(Engine):
    """A step sends the new jobs to vLLM, and reads what it has written. Every use of `link` holds `lock`."""

    def __init__(self, link: Link) -> None:
        super().__init__(link.config.scheduler_config.max_num_seqs)
        self.link = link
        self.arrivals: deque[VllmJob] = deque()
        self.sent: dict[str, VllmJob] = {}
        self.counts = SchedulerCounts()
        self._stop_reason: str | None = None

    def add(self, job: VllmJob) -> None:
        """Queues a job, to be sent in the next step."""
        self.arrivals.append(job)

    def clear_prefixes(self) -> None:
        """Empties vLLM's prefix cache."""
        with self.lock:
            self.link.clear_prefixes()

    def close(self) -> None:
        """Fails every unfinished job, and stops vLLM if we started it."""
        # Set before the lock is asked for, because a thread that steps without pause would keep it.
        self._stop_reason = str(engine_closed())
        with self.lock:
            for job in [*self.arrivals, *self.sent.values()]:
                job.output.finish(engine_closed())
            self.arrivals.clear()
            self._retire()
            self.link.close()

    def step(self) -> None:
        """Sends the new jobs and reads the new tokens. Raises `GenerationError` once vLLM has stopped."""
        with self.lock:
            if self._stop_reason:
                raise GenerationError(self._stop_reason)
            while self.arrivals:
                self._send(self.arrivals.popleft())
            self._retire()
            try:
                outputs = self.link.receive() if self.sent else []
            except Exception as cause:
                self._stop_reason = f"vLLM has stopped: {first_line(cause)}"
                raise GenerationError(self._stop_reason) from cause
            for output in outputs:
                job = self.sent.get(output.request_id)
                if job and not job.output.done:
                    self._read(job, output)
            self._retire()

    def _send(self, job: VllmJob) -> None:
        spec = job.output.spec
        try:
            self.link.send(job.name, spec.prompt, job.pair, spec.max_tokens, job.stop_tokens, job.cache_salt)
        except Exception as cause:
            error = GenerationError(f"vLLM refused the request: {first_line(cause)}")
            error.__cause__ = cause
            job.output.finish(error)
        else:
            self.sent[job.name] = job

    def _read(self, job: VllmJob, output: Any) -> None:
        (written,) = output.outputs
        attached = (output.kv_transfer_params or {}).get(KEY)
        if attached:
            report, counts = attached
            self.counts = SchedulerCounts(*counts)
            job.read(written.token_ids, TokenReport.model_validate_json(report))
        elif written.token_ids:
            job.output.finish(
                GenerationError("vLLM wrote a token without Counterpoint's plugin. See its log.")
            )
        if output.finished and not job.output.done:
            message = f"vLLM ended the request early ({written.finish_reason}). See its log."
            job.output.finish(GenerationError(message))

    def _retire(self) -> None:
        ended = [name for name, job in self.sent.items() if job.output.done or job.output.cancelled]
        for name in ended:
            self.sent.pop(name).output.done = True
        if ended and not self._stop_reason:
            self.link.abort(ended)
