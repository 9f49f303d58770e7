"""What a user gets back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Usage:
    """A request's token counts."""

    prompt_tokens: int = 0
    """The main branch's prompt."""
    completion_tokens: int = 0
    total_tokens: int = 0
    truncated_tokens: int = 0
    """What `truncate` cut from the context. For a very long cut it is an estimate."""


@dataclass(frozen=True)
class Candidate:
    """A token that could have come next, and its probability."""

    token_id: int
    text: str
    probability: float


@dataclass(frozen=True)
class Ranking:
    """The likeliest tokens in one branch, or after the contrast."""

    name: str
    candidates: tuple[Candidate, ...]


@dataclass(frozen=True)
class TraceStep:
    """How the method acted at one token."""

    token_id: int
    text: str
    weight: float | None
    """The weight of the contrast, for a method that has one."""
    gate: bool | None
    """Whether the gate was open, for a method that has one."""
    divergence: float | None
    """The Jensen-Shannon divergence between the contrasted branches, in nats."""
    effect: float
    """The share of probability that the method moved to other tokens, from 0 to 1."""
    plain_token_id: int
    """What plain decoding would have chosen here, with the same options and seed."""
    plain_text: str
    confidence: float
    """The probability of the main branch's best token."""
    rank_correlation: float
    """Spearman's rho between the main branch's ranks of its 20 best tokens and the method's."""
    top: tuple[Ranking, ...] = ()
    """With `trace_top`: a ranking for each branch, and last the method's."""


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability, before penalties and temperature."""

    token_id: int
    text: str
    model: float
    """Under the main branch alone."""
    contrasted: float
    """Under the method's scores, normalised over the tokens that it keeps."""


@dataclass(frozen=True)
class TokenLogprobs(Logprob):
    """The log-probabilities of a written token, and of its best rivals."""

    top: tuple[Logprob, ...] = ()
    """The method's best tokens at this position, best first."""


@dataclass(frozen=True)
class CitedSpan:
    """A document, or one of its sentences."""

    document: int
    """Its place among the request's documents, from 0. All that a folder holds have the folder's place."""
    start: int
    end: int
    text: str
    dependence: float | None
    """In `Citation.sources`: how far the sentence falls in log-probability without this span, in nats."""
    relevance: float | None = None
    """Everywhere else: how well its words fit the answer's sentence and the question, from 0 to 1."""
    id: str | int | None = None
    """With `title` and `metadata`: those of its `Document`. A file's id is its path."""
    title: str | None = None
    metadata: Mapping[str, Any] | None = field(default=None, hash=False)


@dataclass(frozen=True)
class Citation:
    """One sentence of an answer, and what it depends on. That says nothing of its truth."""

    start: int
    end: int
    text: str
    sources: tuple[CitedSpan, ...]
    """Those that reach `cite_threshold`, strongest first."""
    dependence: float
    """How far it falls with no context at all."""
    uses_context: bool
    """With no sources, this tells documents that say the same from documents that are not needed."""
    evidence: tuple[CitedSpan, ...] = ()
    """The documents' sentences that bear most on it, best first, whether or not it depends on them."""


@dataclass(frozen=True)
class CheckedSentence:
    """One sentence of an answer, and how far the documents support it."""

    text: str
    start: int
    end: int
    supported: bool
    """Whether `support` reaches `check_threshold`."""
    support: float
    """The probability that the documents support all that it says."""
    sources: tuple[CitedSpan, ...]
    """The documents' sentences that bear most on it, best first. An unsupported sentence can have some."""
    is_claim: bool = True
    """False for a greeting or a refusal, which needs no support and counts as supported."""


@dataclass(frozen=True)
class Check:
    """How far the documents support an answer. That says nothing of whether they are true."""

    supported: bool
    """Whether every sentence is supported."""
    support: float
    """The probability that every sentence is supported."""
    sentences: list[CheckedSentence]
    notes: tuple[str, ...] = ()
    """What the reader should know, such as that the documents were read in parts."""
    error: str | None = None
    """Why it could not be checked, in `check_each` or after `generate`. It then counts as unsupported."""

    def to_dict(self) -> dict[str, Any]:
        """The same as plain values, ready for JSON."""
        return asdict(self)


@dataclass(frozen=True)
class Completion:
    """One answer, and how it came about."""

    text: str
    """The answer, without special tokens or reasoning."""
    token_ids: list[int]
    """Generated tokens only, a final EOS included."""
    finish_reason: FinishReason
    method: str
    """The spec that ran."""
    usage: Usage
    reasoning: str | None = None
    """A thinking model's `<think>` block."""
    trace: list[TraceStep] | None = None
    logprobs: list[TokenLogprobs] | None = None
    gate_rate: float | None = None
    """The share of tokens at which the gate was open, for a method that has one."""
    error: str | None = None
    """Why this request of a batch failed."""
    citations: list[Citation] | None = None
    notes: tuple[str, ...] = ()
    """What the reader should know of this answer, such as the documents that `truncate` left unread."""
    check: Check | None = None
    """With `check`: how far the documents support `text`."""
    abstained: bool = False
    """With `abstain`: whether it declined to answer. `text` then says so, and no token was generated."""
    answerable: float | None = None
    """With `abstain`: the probability that the documents answer the question."""

    def to_dict(self) -> dict[str, Any]:
        """The same as plain values, ready for JSON."""
        return asdict(self)


@dataclass(frozen=True)
class Score:
    """How likely one given continuation is under a method."""

    logprob: float
    tokens: int
    greedy: bool
    """Whether greedy decoding would write exactly this."""
    gates_opened: int | None
    """At how many tokens the gate was open, for a method that has one."""
    confidences: list[float]
    """The probability of the main branch's best token, at each position."""


class Piece(str):
    """The next part of a streamed answer: a string that also carries what came with it."""

    reasoning: str = ""
    token_ids: tuple[int, ...] = ()
    trace: tuple[TraceStep, ...] = ()
    logprobs: tuple[TokenLogprobs, ...] = ()
    awaits_review: bool = False
    """Whether the text is now whole, and only its citations or its check are still to come."""
    completion: Completion | None = None
    """The whole result, on the last piece."""

    @property
    def text(self) -> str:
        """The piece as a plain string."""
        return str(self)
