"""The decoding options.

`DecodingOptions` declares each one. Flags, HTTP fields and the reference page derive from it.
`Options` and `Request` repeat the names for type checkers, and a test keeps the three alike.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from counterpoint.errors import InputError, validated

# What a request with no `max_tokens` may write: a text that has no end of its own, and a chat answer.
DEFAULT_MAX_TOKENS = 256
CHAT_MAX_TOKENS = 65_536
MAX_BEAMS = 256
MAX_TOP_LOGPROBS = 1000
# The logit bias that takes a token out of the running.
BAN = -100
# Leaving out a passage that has no bearing moves a sentence by up to about this much, in nats.
CITE_THRESHOLD = 2.0
# Most sentences are supported, and a false "supported" does the harm, so this is well above a half.
CHECK_THRESHOLD = 0.9
ABSTAIN_THRESHOLD = 0.5

# These add to a result, and change none of its tokens.
EXPLAINING_OPTIONS = ("trace", "trace_top", "logprobs", "cite", "cite_threshold")
CHECKER_OPTIONS = ("check_threshold", "probe", "verifier")

TokenId = Annotated[int, Field(ge=0)]
CitedUnit = Literal["document", "sentence"]
_Stops = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda stop: (stop,) if isinstance(stop, str) else stop),
]
_Cite = Annotated[
    CitedUnit | None,
    BeforeValidator(lambda cite: "document" if cite is True else None if cite is False else cite),
]
_Abstain = Annotated[
    Annotated[float, Field(ge=0, le=1)] | None,
    BeforeValidator(lambda least: ABSTAIN_THRESHOLD if least is True else None if least is False else least),
]
_Place = Annotated[
    Annotated[str, Field(min_length=1)] | None,
    BeforeValidator(lambda place: os.fspath(place) if isinstance(place, os.PathLike) else place),
]


class DecodingOptions(BaseModel):
    """How one text is decoded, with every default filled in."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_tokens: int | None = Field(
        default=None,
        ge=1,
        description="The most tokens to write. By default a chat answer runs to its end, and other text "
        f"to {DEFAULT_MAX_TOKENS} tokens or the task's own limit.",
    )
    min_tokens: int = Field(default=0, ge=0, description="Ban EOS, and ignore stops, for this many tokens.")
    temperature: float = Field(default=0.0, ge=0, description="0 is greedy, and above 0 samples.")
    top_k: int = Field(default=0, ge=0, description="Sample among this many best tokens.")
    top_p: float = Field(default=1.0, gt=0, le=1, description="Sample within this much probability.")
    min_p: float = Field(
        default=0.0, ge=0, le=1, description="Sample above this share of the best probability."
    )
    repetition_penalty: float = Field(
        default=1.0, gt=0, description="Above 1 discourages tokens already seen, as in transformers."
    )
    presence_penalty: float = Field(
        default=0.0, ge=-2, le=2, description="Taken from the score of each token already written."
    )
    frequency_penalty: float = Field(
        default=0.0, ge=-2, le=2, description="Taken from a token's score for each time it was written."
    )
    logit_bias: dict[TokenId, Annotated[float, Field(ge=BAN, le=-BAN)]] = Field(
        default_factory=dict, description="Token ids, and what to add to their scores. -100 bans a token."
    )
    response_format: dict[str, Any] = Field(
        default_factory=lambda: {"type": "text"},
        description="OpenAI's json_object or json_schema. It needs the server extra.",
    )
    seed: int | None = Field(default=None, description="Makes sampling repeatable, alone and in any batch.")
    stop: _Stops = Field(default=(), description="End the answer before this text or special token.")
    stop_token_ids: tuple[TokenId, ...] = Field(default=(), description="End the answer at this token id.")
    beams: int = Field(default=1, ge=1, le=MAX_BEAMS, description="Search with this many beams.")
    length_penalty: float = Field(
        default=1.0, ge=-20, le=20, description="Rank beams by score / length ** length_penalty."
    )
    first_line: bool = Field(default=False, description="End the answer after its first line that has text.")
    ignore_eos: bool = Field(default=False, description="Treat EOS as an ordinary token.")
    truncate: bool = Field(default=False, description="Cut the end of a context that does not fit.")
    retrieve: int | None = Field(
        default=None, ge=1, description="Read only this many passages of the documents: those that best fit."
    )
    chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict, description="Variables for the chat template."
    )
    trace: bool = Field(default=False, description="Record how the method acted at each token.")
    trace_top: int = Field(
        default=0,
        ge=0,
        le=MAX_TOP_LOGPROBS,
        description="Add this many of each branch's best tokens to the trace.",
    )
    logprobs: int | None = Field(
        default=None,
        ge=0,
        le=MAX_TOP_LOGPROBS,
        description="Record log-probabilities, with this many best tokens.",
    )
    cite: _Cite = Field(default=None, description="Find the sources that each sentence depends on.")
    cite_threshold: float = Field(
        default=CITE_THRESHOLD, description="The least dependence that is cited, in nats."
    )
    check: bool = Field(default=False, description="Say how far the documents support each sentence.")
    check_threshold: float = Field(
        default=CHECK_THRESHOLD,
        gt=0,
        le=1,
        description="The least probability at which a sentence counts as supported.",
    )
    probe: _Place = Field(default=None, description="Check with this folder, from `counterpoint probe`.")
    verifier: _Place = Field(
        default=None, description="Check with this model too: an NLI model, MiniCheck or LettuceDetect."
    )
    abstain: _Abstain = Field(
        default=None,
        description="Decline unless the documents answer the question. A number sets the least probability "
        f"at which to answer, in place of {ABSTAIN_THRESHOLD}.",
    )

    @property
    def has_grammar(self) -> bool:
        """Whether `response_format` constrains the text."""
        return self.response_format.get("type") != "text"


class Options(TypedDict, total=False):
    """`DecodingOptions` as keywords, for type checkers. `None` leaves an option at its default."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    response_format: Mapping[str, Any] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    beams: int | None
    length_penalty: float | None
    first_line: bool | None
    ignore_eos: bool | None
    truncate: bool | None
    retrieve: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    trace: bool | None
    trace_top: int | None
    logprobs: int | None
    cite: bool | CitedUnit | None
    cite_threshold: float | None
    check: bool | None
    check_threshold: float | None
    probe: str | os.PathLike[str] | None
    verifier: str | os.PathLike[str] | None
    abstain: bool | float | None


def read_options(given: Mapping[str, Any]) -> DecodingOptions:
    """Checks each option by itself, and fills in the defaults. Raises `InputError` for a bad one."""
    return validated(DecodingOptions, given, "option")


def check_combination(options: DecodingOptions) -> None:
    """Raises `InputError` for options that contradict each other, or that would have no effect."""
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        raise InputError(
            f"min_tokens ({options.min_tokens}) is above max_tokens ({options.max_tokens}). Raise max_tokens."
        )
    if options.beams > 1 and options.temperature > 0:
        raise InputError("Beam search does not sample. Set temperature to 0, or beams to 1.")
    if options.has_grammar and (options.min_tokens or options.ignore_eos):
        raise InputError("response_format decides where the text ends. Leave out min_tokens and ignore_eos.")
    if options.trace_top and not options.trace:
        raise InputError("trace_top adds to the trace. Set trace too.")
    if options.cite_threshold != CITE_THRESHOLD and not options.cite:
        raise InputError("cite_threshold decides what is cited. Set cite too.")
    if not options.check and (
        options.probe or options.verifier or options.check_threshold != CHECK_THRESHOLD
    ):
        raise InputError(
            "probe, verifier and check_threshold decide how an answer is checked. Set check too."
        )
    if options.abstain is not None and options.has_grammar:
        raise InputError("abstain declines in a sentence, which response_format forbids. Leave out one.")
    if options.beams == 1 and options.length_penalty != 1:
        raise InputError("length_penalty only ranks beams. Set beams above 1, or leave it out.")
