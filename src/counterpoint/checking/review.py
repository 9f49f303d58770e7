"""One request's documents, made ready to check answers against."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

from counterpoint.checking.claims import claim_words, is_bare_assent, is_claim
from counterpoint.checking.overlap import find_overlap
from counterpoint.checking.parts import ReadingPlan, plan_reading
from counterpoint.checking.probe import Probe
from counterpoint.checking.reading import TextReader
from counterpoint.checking.sources import DocumentIndex
from counterpoint.checking.support import ReadSentence, with_signals
from counterpoint.checking.verifiers import Verifier
from counterpoint.completion import Check, CheckedSentence, CitedSpan
from counterpoint.engine.jobs.base import AnyJob, Need
from counterpoint.prompts.builder import ANSWER_FOLLOWS
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.fitting import BranchPrompter
from counterpoint.prompts.templates import with_papers_wording
from counterpoint.request import Request
from counterpoint.sentences import sentence_spans
from counterpoint.transfers import Readout
from counterpoint.words import find_words


@dataclass(frozen=True)
class PreparedAnswer:
    """An answer whose words have been compared with the documents. The model has yet to read it."""

    text: str
    sentences: Sequence[ReadSentence]
    plan: ReadingPlan | None
    """`None` if there is nothing to read, because there is no claim or no document."""


@dataclass(frozen=True)
class ReadAnswer:
    """An answer that the model has read."""

    text: str
    sentences: Sequence[ReadSentence]
    notes: tuple[str, ...] = ()
    verified: Sequence[float] = ()
    """A verifier's log-odds for each claim."""

    @property
    def claims(self) -> list[ReadSentence]:
        """The sentences that have signals to be judged by."""
        return [sentence for sentence in self.sentences if sentence.signals]


class Review:
    """The documents and the question of `request`. Only the first `read` characters of its context count."""

    def __init__(self, request: Request, read: int, prompter: BranchPrompter, reader: TextReader) -> None:
        source = RequestContext(request)
        parts = source.parts_within(read)
        self.index = DocumentIndex({part.number - 1: part.text for part in parts if part.text.strip()})
        # A request can hold far more text than was read, so only what was read is kept. The weights and
        # probes are fitted to one wording, whichever the answer was written under.
        self._source = RequestContext(
            with_papers_wording(source.with_documents([part.text for part in parts]))
        )
        self._provenances = source.provenances
        self.question = source.question
        self._question_words = find_words(self.question)
        self._prompter, self._reader = prompter, reader

    def sources(self, text: str) -> tuple[CitedSpan, ...]:
        """Return the documents' sentences that bear most on one sentence of an answer."""
        return self.located(self.index.sources(claim_words(text, 0, len(text)), self._question_words))

    def located(self, spans: Sequence[CitedSpan]) -> tuple[CitedSpan, ...]:
        """Return spans of what the model read as spans of the user's documents, with their names."""
        return tuple(self._provenances[span.document].locate(span) for span in spans)

    def prepare(self, answer: str) -> PreparedAnswer:
        """Does all for an answer that needs no model. Raises `InputError` if the model could not read it."""
        known_stems = self.index.stems | {word.stem for word in self._question_words}
        sentences, says_yes = [], is_bare_assent(answer)
        for start, end in sentence_spans(answer, numbers=True):
            sentence = ReadSentence(start, end, says_yes or is_claim(answer[start:end], known_stems))
            if sentence.is_claim and self.index.sentences:
                overlap = find_overlap(
                    self.index, answer, claim_words(answer, start, end), self._question_words
                )
                sentence = replace(sentence, sources=self.sources(answer[start:end]), overlap=overlap)
            sentences.append(sentence)
        has_work = any(sentence.overlap for sentence in sentences)
        return PreparedAnswer(answer, sentences, self._plan(answer) if has_work else None)

    def read(
        self, job: AnyJob, answer: PreparedAnswer, layers: tuple[int, ...], verifier: Verifier | None
    ) -> Generator[Need, None, ReadAnswer]:
        """Has the model read the answer, with the hidden states of these `layers`, and then any verifier."""
        if answer.plan is None:
            notes = () if self.index.sentences else ("There are no documents, so no claim is supported.",)
            return ReadAnswer(answer.text, answer.sentences, notes)
        edges = [(sentence.start, sentence.end) for sentence in answer.sentences]
        scores = yield from self._reader.read(job, answer.plan, edges, layers)
        sentences = [with_signals(sentence, scores) for sentence in answer.sentences]
        count = len(answer.plan.prompts)
        note = f"The documents did not fit the model's window, so it read them in {count} parts."
        read = ReadAnswer(answer.text, sentences, (note,) if count > 1 else ())
        if verifier is None:
            return read
        claims = [(claim.start, claim.end) for claim in read.claims]
        opinion = Readout({"log-odds": verifier.log_odds(self.index, self.question, answer.text, claims)})
        yield opinion
        return replace(read, verified=opinion.values["log-odds"])

    def judge(
        self, answer: ReadAnswer, threshold: float, probe: Probe | None, verifier: Verifier | None
    ) -> Check:
        """Gives each sentence its probability and its verdict."""
        claims = answer.claims
        log_odds = [probe.log_odds(claim) if probe else claim.log_odds for claim in claims]
        if verifier:
            log_odds = verifier.joined(log_odds, answer.verified)
        supports = {claim.start: claim.support(value) for claim, value in zip(claims, log_odds, strict=True)}

        sentences = []
        for sentence in answer.sentences:
            start, end = sentence.start, sentence.end
            support = supports.get(start, 0.0) if sentence.is_claim else 1.0
            sentences.append(
                CheckedSentence(
                    answer.text[start:end],
                    start,
                    end,
                    support >= threshold,
                    support,
                    sentence.sources,
                    sentence.is_claim,
                )
            )
        supported = all(sentence.supported for sentence in sentences)
        return Check(
            supported,
            math.prod((sentence.support for sentence in sentences), start=1.0),
            sentences,
            answer.notes,
        )

    def _plan(self, answer: str) -> ReadingPlan:
        request, prompter = self._source.request, self._prompter
        is_chat = prompter.builder.is_chat(request)
        # The answer follows the prompt directly, with no reasoning between them.
        arguments = {**(request.chat_template_kwargs or {}), "enable_thinking": False, **ANSWER_FOLLOWS}

        def prompt_with(context: str) -> list[int]:
            return prompter.tokens(request, prompter.text(self._source, context, arguments))

        encoder = prompter.builder.encoder
        return plan_reading(
            answer, self._source.text(), prompt_with, encoder, prompter.window, after_space=not is_chat
        )
