"""Makes the jobs that check answers on one model, and keeps the probes and verifiers that they use."""

import os
import threading
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from counterpoint.checking.answerable import answerable, question_of
from counterpoint.checking.jobs import AnswerReviewer, Judges, ReadingJob
from counterpoint.checking.probe import Probe, probe_layers
from counterpoint.checking.reading import TextReader
from counterpoint.checking.review import ReadAnswer, Review
from counterpoint.checking.verifiers import Verifier, load_verifier
from counterpoint.completion import Check
from counterpoint.errors import InputError
from counterpoint.methods import Branch
from counterpoint.options import CHECKER_OPTIONS, DecodingOptions, read_options
from counterpoint.planning.checks import check_documents_are_marked
from counterpoint.planning.plan import GenerationPlan
from counterpoint.planning.planner import cache_scope
from counterpoint.prompts.builder import PromptBuilder, check_template_fields
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.fitting import BranchPrompter
from counterpoint.prompts.selection import with_documents_read, with_passages_picked
from counterpoint.prompts.templates import find_template
from counterpoint.request import CheckRequest, Request
from counterpoint.runners.model import RunnerModel

# About 400 pages of documents, and 40 of an answer.
MAX_CONTEXT_CHARACTERS = 1_000_000
MAX_ANSWER_CHARACTERS = 100_000
_CHECKING_OPTIONS = {*CHECKER_OPTIONS, "check", "retrieve", "chat_template_kwargs"}

Place = str | os.PathLike[str] | None


class Checker:
    """Checks answers with `model`. A probe or a verifier is loaded on first use."""

    def __init__(self, model: RunnerModel) -> None:
        self.model = model
        self._lock = threading.Lock()
        self._verifiers: dict[str, Verifier] = {}

    def job(self, item: CheckRequest) -> ReadingJob[Check]:
        """A job that checks a given answer. Whatever can be refused is refused here."""
        review, judges = self._review_of(item), self._judges(read_options(item.request.options))
        answer = review.prepare(item.answer)
        return ReadingJob(review, answer, judges.layers, partial(judges.check, review), judges.verifier)

    def job_for_fitting(self, item: CheckRequest) -> ReadingJob[ReadAnswer]:
        """A job that reads a given answer, with the hidden states that a new probe learns from."""
        review = self._review_of(item)
        return ReadingJob(
            review, review.prepare(item.answer), probe_layers(self.model.info), lambda read: read
        )

    def reviewer(self, planned: GenerationPlan) -> AnswerReviewer | None:
        """What a job that writes needs for `cite`, `check` and `abstain`, or `None` without them."""
        options, plan = planned.spec.options, planned.plan
        if not (options.cite or options.check or options.abstain is not None):
            return None
        if options.check:
            self._check_tokenizer()
        reader = TextReader(self.model, plan.cache_salt, plan.is_private)
        review = Review(planned.request, planned.context_characters, self._prompter, reader)
        chance = None if options.abstain is None else answerable(review.index, question_of(planned.request))
        return AnswerReviewer(review, self._judges(options), chance)

    def prepare(self, probe: Place, verifier: Place) -> None:
        """Loads a probe and a verifier, or raises `InputError` for why one cannot serve."""
        self._judges(read_options({"probe": probe, "verifier": verifier}))

    @cached_property
    def fingerprint(self) -> str:
        """What ties a probe to this model's weights."""
        return self.model.fingerprint()

    @cached_property
    def _prompter(self) -> BranchPrompter:
        info = self.model.info
        builder = PromptBuilder(self.model.tokenizer, info.name, info.has_encoder)
        return BranchPrompter(Branch(), builder, info.name, info.window)

    def _judges(self, options: DecodingOptions) -> Judges:
        probe = verifier = None
        if options.probe:
            probe = Probe.load(Path(options.probe).expanduser())
            if probe.fingerprint != self.fingerprint:
                raise InputError(
                    f"The probe {options.probe} was fitted for another model, {probe.model}. The weights of "
                    f"{self.model.info.name} differ. Fit one for it with `counterpoint probe`."
                )
            if not all(0 <= layer <= self.model.info.layers for layer in probe.layers):
                raise InputError(
                    f"The probe {options.probe} is damaged: it names a layer that the model lacks."
                )
        if options.verifier:
            with self._lock:
                if options.verifier not in self._verifiers:
                    self._verifiers[options.verifier] = load_verifier(
                        options.verifier, self.model.runner.device
                    )
                verifier = self._verifiers[options.verifier]
        return Judges(options.check_threshold, probe, verifier)

    def _review_of(self, item: CheckRequest) -> Review:
        self._check_tokenizer()
        request = _worded(with_documents_read(item.request))
        request, _ = with_passages_picked(request, read_options(request.options).retrieve, item.answer)
        length = RequestContext(request).length
        for name, size, limit in (
            ("documents have", length, MAX_CONTEXT_CHARACTERS),
            ("answer has", len(item.answer), MAX_ANSWER_CHARACTERS),
            ("question has", len(request.question or ""), MAX_ANSWER_CHARACTERS),
        ):
            if size > limit:
                raise InputError(
                    f"The {name} {size:,} characters, and check takes up to {limit:,}. Send less, "
                    "or set retrieve."
                )
        return Review(request, length, self._prompter, TextReader(self.model, *cache_scope(request)))

    def _check_tokenizer(self) -> None:
        if not self.model.tokenizer.is_fast:
            raise InputError(
                f"check needs to know where each token stands, and the tokenizer of {self.model.info.name} "
                "cannot say. Use a model that has a tokenizer.json."
            )


def _worded(request: Request) -> Request:
    """Refuses a request that no answer can be checked for. One with no question asks for a summary."""
    request.validate()
    check_documents_are_marked(request)
    unused = sorted(request.options.keys() - _CHECKING_OPTIONS) + (["method"] if request.method else [])
    if unused:
        raise InputError(f"{unused[0]} applies to generation, not to checking a given answer. Leave it out.")
    if request.prompt is not None or request.messages is not None:
        return request
    if request.template is None and not (request.question or "").strip():
        request = replace(request, question=None, template="summary-topic" if request.topic else "summary")
    if RequestContext(request).length:
        check_template_fields(request, find_template(request.template))
    return request
