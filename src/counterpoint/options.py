"""Decoding options: their defaults, their limits and how callers pass them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from counterpoint.errors import InputError, invalid_value

# What a request with no `max_tokens` may write: a text that has no end of its own, and a chat answer.
DEFAULT_MAX_TOKENS = 256
CHAT_MAX_TOKENS = 65_536
MAX_BEAMS = 256
MAX_TOP_LOGPROBS = 1000
# The logit bias that takes a token out of the running.
BAN = -100
# Leaving out a passage that has no bearing moves a sentence by up to about this much, in nats.
CITE_THRESHOLD = 2.0

TokenId = Annotated[int, Field(ge=0)]
CitedUnit = Literal["document", "sentence"]


class Options(TypedDict, total=False):
    """The keyword form of `DecodingOptions`. `None` leaves an option at its default."""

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
    chat_template_kwargs: Mapping[str, Any] | None
    trace: bool | None
    trace_top: int | None
    logprobs: int | None
    cite: bool | CitedUnit | None
    cite_threshold: float | None


class DecodingOptions(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=0.0, ge=0)
    top_k: int = Field(default=0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=BAN, le=-BAN)]] = Field(default_factory=dict)
    response_format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})
    seed: int | None = None
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...],
        BeforeValidator(lambda stop: (stop,) if isinstance(stop, str) else stop),
    ] = ()
    stop_token_ids: tuple[TokenId, ...] = ()
    beams: int = Field(default=1, ge=1, le=MAX_BEAMS)
    length_penalty: float = Field(default=1.0, ge=-20, le=20)
    first_line: bool = False
    ignore_eos: bool = False
    truncate: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    trace: bool = False
    trace_top: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    cite: Annotated[
        CitedUnit | None,
        BeforeValidator(lambda cite: "document" if cite is True else None if cite is False else cite),
    ] = None
    cite_threshold: float = CITE_THRESHOLD

    @property
    def has_grammar(self) -> bool:
        return self.response_format.get("type") != "text"


def read_options(given: Mapping[str, Any]) -> DecodingOptions:
    """Checks each option by itself."""
    if unknown := sorted(given.keys() - DecodingOptions.model_fields.keys()):
        raise InputError(
            f"Unknown option {unknown[0]!r}. The options are: {', '.join(DecodingOptions.model_fields)}."
        )
    try:
        return DecodingOptions(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise invalid_value(name, given[name], error) from None


def check_combination(options: DecodingOptions) -> None:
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
    if options.beams == 1 and options.length_penalty != 1:
        raise InputError("length_penalty only ranks beams. Set beams above 1, or leave it out.")
