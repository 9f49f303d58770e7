"""The two ways in which checking reaches the engine: as a job of its own, and around a job that writes."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import TypeVar

from counterpoint.checking.answerable import DECLINING_TEXT
from counterpoint.checking.probe import Probe
from counterpoint.checking.review import PreparedAnswer, ReadAnswer, Review
from counterpoint.checking.verifiers import Verifier
from counterpoint.completion import Check, Completion
from counterpoint.engine.jobs.base import Job, Need, Steps
from counterpoint.engine.jobs.text import TextJob
from counterpoint.errors import InputError
from counterpoint.output.handle import OutputHandle

T = TypeVar("T")


@dataclass(frozen=True)
class Judges:
    """What a request's answer is judged with."""

    threshold: float
    probe: Probe | None
    verifier: Verifier | None

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers whose hidden states they need."""
        return self.probe.layers if self.probe else ()

    def check(self, review: Review, answer: ReadAnswer) -> Check:
        """Judges an answer that has been read."""
        return review.judge(answer, self.threshold, self.probe, self.verifier)


class ReadingJob(Job[OutputHandle[T]]):
    """Reads one given answer. Its result is what `conclude` makes of that."""

    def __init__(
        self,
        review: Review,
        answer: PreparedAnswer,
        layers: tuple[int, ...],
        conclude: Callable[[ReadAnswer], T],
        verifier: Verifier | None = None,
    ) -> None:
        super().__init__([], OutputHandle())
        self._review, self._answer, self._layers, self._conclude = review, answer, layers, conclude
        self._verifier = verifier

    def steps(self) -> Steps:
        """Reads the answer with the documents and without them."""
        answer = yield from self._review.read(self, self._answer, self._layers, self._verifier)
        self.output.result = self._conclude(answer)


@dataclass(frozen=True)
class AnswerReviewer:
    """Declines before a job writes, and checks what it wrote. `answerable` is set if it may decline."""

    review: Review
    judges: Judges
    answerable: float | None

    def declined(self, job: TextJob) -> Completion | None:
        """Returns a completion that declines, if the documents are too unlikely to answer the question."""
        spec = job.spec
        if self.answerable is None or spec.options.abstain is None or self.answerable >= spec.options.abstain:
            return None
        usage = replace(spec.usage, total_tokens=spec.usage.prompt_tokens)
        completion = Completion(DECLINING_TEXT, [], "stop", str(spec.method), usage, notes=spec.notes)
        refusal = ReadAnswer(DECLINING_TEXT, self.review.prepare(DECLINING_TEXT).sentences)
        return replace(
            completion,
            trace=[] if spec.options.trace else None,
            logprobs=None if spec.options.logprobs is None else [],
            citations=[] if spec.options.cite else None,
            check=self.judges.check(self.review, refusal) if spec.options.check else None,
            abstained=True,
            answerable=self.answerable,
        )

    def reviewed(self, job: TextJob, completion: Completion) -> Generator[Need, None, Completion]:
        """Adds the citations' evidence, the check and `answerable`, as far as the request asks for them."""
        completion = replace(completion, answerable=self.answerable)
        if completion.citations:
            review = self.review
            citations = [
                replace(cited, sources=review.located(cited.sources), evidence=review.sources(cited.text))
                for cited in completion.citations
            ]
            completion = replace(completion, citations=citations)
        if not job.spec.options.check:
            return completion
        if job.lanes[0].runner.forks_freely:
            # The readings start from the prompts' caches, which are given up only if their room is needed.
            job.reuses_prefix = True
        else:
            job.release()
        try:
            prepared = self.review.prepare(completion.text)
        except InputError as error:
            # The answer is written, and may have been streamed. It is kept, and counts as unsupported.
            return replace(completion, check=Check(False, 0.0, [], error=str(error)))
        answer = yield from self.review.read(job, prepared, self.judges.layers, self.judges.verifier)
        return replace(completion, check=self.judges.check(self.review, answer))
