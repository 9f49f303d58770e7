"""Reads a request's JSON body within limits, and declares the fields that every route takes.

A null is the same as an absent field.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)

from counterpoint.options import BAN, CitedUnit, DecodingOptions, TokenId
from counterpoint.server.errors import ApiError, invalid_body, refusal
from counterpoint.server.settings import Limits

MAX_TOP_TOKENS = 20
MAX_SPEC_CHARACTERS = 8192
MAX_TEMPLATE_CHARACTERS = 100_000
MAX_CONTAINERS = 100_000
MAX_VALUES = 1_000_000
_SCAN_BYTES = 2**16

T = TypeVar("T")
# Validation stops at the first fault everywhere, as a report of each takes a thousand times the body's size.
List = Annotated[list[T], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=256)]
Stops = Annotated[List[Stop], Field(max_length=64)]
Spec = Annotated[str, Field(max_length=MAX_SPEC_CHARACTERS)]
Salt = Annotated[str, Field(min_length=1, max_length=1024)]
TopTokens = Annotated[int, Field(ge=0, le=MAX_TOP_TOKENS)]
Count = Annotated[int, Field(ge=1)]


def _entry_by_entry(given: Any, validate: Callable[[Any], dict[Any, Any]]) -> dict[Any, Any]:
    """Stops at a mapping's first fault, for which pydantic has no setting."""
    if not isinstance(given, dict):
        return validate(given)
    validated: dict[Any, Any] = {}
    for key, value in given.items():
        validated |= validate({key: value})
    return validated


Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=BAN, le=-BAN)]], WrapValidator(_entry_by_entry)]


def check_json_size(text: bytes, limits: Limits) -> None:
    """Refuses JSON that has too many parts, without parsing it.

    A parser holds Python's lock until it ends, and a body has room for millions of tiny objects, which would
    stop every other request for seconds. This scan lets other threads run after each slice.
    """
    max_containers = MAX_CONTAINERS + limits.max_documents
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    containers = values = 0
    in_string = False
    for start in range(0, len(text), _SCAN_BYTES):
        parts = text[start : start + _SCAN_BYTES].split(b'"')
        syntax = b"".join(parts[1::2] if in_string else parts[::2])
        in_string ^= len(parts) % 2 == 0
        containers += syntax.count(b"{") + syntax.count(b"[")
        values += syntax.count(b",") + syntax.count(b":")
        if containers > max_containers or values > MAX_VALUES:
            excess = (
                f"{max_containers} objects and arrays" if values <= MAX_VALUES else f"{MAX_VALUES} values"
            )
            raise ApiError(400, f"The body's JSON has over {excess}. Send fewer.", code="limit_exceeded")


class StrictModel(BaseModel):
    """A JSON object in which an unknown field is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """Also drops all unknown fields but the first, so that only one is reported."""
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        unknown = (name for name, value in data.items() if value is not None and name not in known)
        return {name: data[name] for name in (*known, *islice(unknown, 1)) if data.get(name) is not None}

    @classmethod
    def read(cls, raw: bytes, limits: Limits) -> Self:
        """Parses and checks a body. Raises an `ApiError` that names the first fault."""
        check_json_size(raw, limits)
        try:
            return cls.model_validate_json(raw)
        except ValidationError as error:
            raise invalid_body(error) from None


class LenientModel(StrictModel):
    """A JSON object in which unknown fields are ignored, as clients send back earlier responses whole."""

    model_config = ConfigDict(extra="ignore")


class DocumentObject(BaseModel):
    """An item of `documents` that is not a string. Its other fields are kept, to be named in a note."""

    model_config = ConfigDict(extra="allow")

    title: str | None = None
    text: str | None = None
    data: dict[str, Any] | str | None = None
    id: Any = None
    metadata: Any = None


class JsonSchema(StrictModel):
    """The schema that a `response_format` holds the answer to."""

    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")
    strict: bool | None = None


class ResponseFormat(StrictModel):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(LenientModel):
    """OpenAI's `stream_options`."""

    include_usage: bool = False


if TYPE_CHECKING:
    DecodingFields = StrictModel
else:
    # Every decoding option is a field, with the library's type and bounds, and unset by default.
    DecodingFields = create_model(
        "DecodingFields",
        __base__=StrictModel,
        **{
            name: (field.rebuild_annotation() | None, None)
            for name, field in DecodingOptions.model_fields.items()
            # Each route has its own form of the first two. Only the operator names folders and models.
            if name not in ("logprobs", "chat_template_kwargs", "probe", "verifier")
        },
    )


class RequestBody(DecodingFields):
    """The fields that every route takes which writes text."""

    model: Spec | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Count = 1
    method: Spec | None = None
    documents: List[str | DocumentObject] | None = None
    context: str | List[str | DocumentObject] | None = None
    """The library's name for `documents`."""
    template: Annotated[str, Field(max_length=MAX_TEMPLATE_CHARACTERS)] | None = None
    topic: str | None = None
    contrast_prompt: str | None = None
    cache_salt: Salt | None = None
    return_token_ids: bool = False

    # The decoding options whose form or bounds differ over HTTP.
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    logit_bias: Biases | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: Annotated[List[TokenId], Field(max_length=1024)] | None = None
    response_format: ResponseFormat | None = None
    trace_top: TopTokens | None = None
    cite: bool | CitedUnit | None = None
    abstain: StrictBool | Annotated[float, Field(ge=0, le=1)] | None = None

    # These cannot change an answer, and are ignored.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None

    @property
    def given_documents(self) -> Sequence[str | DocumentObject] | None:
        """`documents` or `context`, or `None` if the body has neither."""
        if self.context is None:
            return self.documents
        if self.documents is not None:
            raise refusal("context", "is another name for documents. Send one of them.")
        return [self.context] if isinstance(self.context, str) else self.context
