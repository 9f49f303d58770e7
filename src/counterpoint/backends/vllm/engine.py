"""Sends jobs to vLLM, and turns the tokens that come back into text."""

import secrets
import threading
import uuid
from collections import deque
from collections.abc import Sequence
from typing import Any

from counterpoint.backends.vllm.links import Link
from counterpoint.engine.base import Loop
from counterpoint.errors import GenerationError, first_line
from counterpoint.output.handle import Writing
from counterpoint.output.transcript import Brief, Choice
from counterpoint.scale.vllm.messages import KEY, OUT_OF_STEP, Lora, Note, Order, Work


class PairedWriting(Writing):
    def __init__(
        self, prompts: Sequence[list[int]], adapter: Lora | None, brief: Brief, cache_salt: str | None
    ) -> None:
        super().__init__(prompts[0], brief)
        self.cache_salt = cache_salt
        self.name = f"{KEY}-{uuid.uuid4().hex}"
        self.transcript = self._new_transcript()
        # Fixed here, because every rank of a tensor-parallel model draws for itself.
        seed = secrets.randbits(64) if brief.options.seed is None else brief.options.seed % 2**64
        self.order = Order(
            method=str(brief.method),
            options=brief.options.model_copy(update={"seed": seed, "chat_template_kwargs": {}}),
            phase=brief.phase,
            sample_index=brief.sample_index,
            twin_prompt=prompts[1] if len(prompts) > 1 else None,
            twin_adapter=adapter,
        )

    def read(self, tokens: Sequence[int], note: Note) -> None:
        if note.error or (note.position, [note.token]) != (len(self.transcript), list(tokens)):
            self.fail(GenerationError(note.error or OUT_OF_STEP))
            return
        choice = Choice(note.token, note.gate, note.trace, note.logprobs)
        self._publish(self.transcript.add(choice), self.transcript)
        self.done = self.completion is not None

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True


class VllmEngine(Loop):
    def __init__(self, link: Link) -> None:
        self.link = link
        self.max_batch = link.config.scheduler_config.max_num_seqs
        self.arrivals: deque[PairedWriting] = deque()
        self.sent: dict[str, PairedWriting] = {}
        self.work = Work()
        self._death: str | None = None
        self.lock = threading.Lock()
        """Held for every use of the link."""

    def add(self, job: PairedWriting) -> None:
        self.arrivals.append(job)

    def cancel(self, job: PairedWriting) -> None:
        job.cancelled = True
        # Never waits: the garbage collector can close a stream from inside a step.
        if self.lock.acquire(blocking=False):
            try:
                self._retire()
            finally:
                self.lock.release()

    def clear_prefixes(self) -> None:
        with self.lock:
            self.link.clear_prefixes()

    def step(self) -> None:
        with self.lock:
            if self._death:
                raise GenerationError(self._death)
            while self.arrivals:
                self._send(self.arrivals.popleft())
            self._retire()
            try:
                outputs = self.link.receive() if self.sent else []
            except Exception as cause:
                self._death = f"vLLM has stopped: {first_line(cause)}"
                raise GenerationError(self._death) from cause
            for output in outputs:
                if (job := self.sent.get(output.request_id)) and not job.done:
                    self._read(job, output)
            self._retire()

    def _send(self, job: PairedWriting) -> None:
        try:
            self.link.send(
                job.name, job.prompt, job.order, job.brief.max_tokens, job.sampler.stop_tokens, job.cache_salt
            )
        except Exception as cause:
            error = GenerationError(f"vLLM refused the request: {first_line(cause)}")
            error.__cause__ = cause
            job.fail(error)
        else:
            self.sent[job.name] = job

    def _read(self, job: PairedWriting, output: Any) -> None:
        (written,) = output.outputs
        if attached := (output.kv_transfer_params or {}).get(KEY):
            note, work = attached
            self.work = Work(*work)
            job.read(written.token_ids, Note.model_validate_json(note))
        elif written.token_ids:
            job.fail(GenerationError("vLLM wrote a token without Counterpoint's plugin. See its log."))
        if output.finished and not job.done:
            job.fail(GenerationError(f"vLLM ended the request early ({written.finish_reason}). See its log."))

    def _retire(self) -> None:
        if ended := [name for name, job in self.sent.items() if job.done or job.cancelled]:
            for name in ended:
                self.sent.pop(name).done = True
            if not self._death:
                self.link.abort(ended)
