"""The bodies that clients send. A null is the same as an absent field."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from counterpoint.options import BAN, CitedUnit, TokenId
from counterpoint.server.errors import ApiError, invalid_body

MAX_TOP_TOKENS = 20
MAX_SPEC_CHARACTERS = 8192
MAX_OBJECTS = 100_000

T = TypeVar("T")
# Validation stops at the first fault everywhere, as a report of each takes a thousand times the body's size.
List = Annotated[list[T], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopTokens = Annotated[int, Field(ge=0, le=MAX_TOP_TOKENS)]
Count = Annotated[int, Field(ge=1)]


def _entry_by_entry(given: Any, validate: Callable[[Any], dict[Any, Any]]) -> dict[Any, Any]:
    parts = ({key: own} for key, own in given.items()) if isinstance(given, dict) else [given]
    return {key: own for part in parts for key, own in validate(part).items()}


Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=BAN, le=-BAN)]], WrapValidator(_entry_by_entry)]


@dataclass
class _Allowance:
    """A body has room for millions of tiny objects, each of which would become a large one."""

    limit: int
    used: int = 0

    def take(self) -> None:
        self.used += 1
        if self.used > self.limit:
            message = f"The body has over {self.limit} messages, parts, calls and documents. Send fewer."
            raise ApiError(400, message, code="limit_exceeded")


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        if info.context:
            info.context.take()
        known = [field.alias or name for name, field in cls.model_fields.items()]
        unknown = (name for name, own in data.items() if own is not None and name not in known)
        return {name: data[name] for name in (*known, *islice(unknown, 1)) if data.get(name) is not None}


class Open(Closed):
    """Clients send back parts of earlier responses whole, with whatever else their library keeps there."""

    model_config = ConfigDict(extra="ignore")


class Part(Open):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Open):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Open):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    images: Any = None
    function_call: Any = None


class Function(Open):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Open):
    type: Literal["function"] = "function"
    function: Function


class Subset(Closed):
    mode: Literal["auto", "required"]
    tools: List[Tool]


class AllowedTools(Closed):
    type: Literal["allowed_tools"]
    allowed_tools: Subset


class Document(Open):
    title: str | None = None
    text: str | None = None
    data: dict[str, Any] | str | None = None


class JsonSchema(Closed):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")
    strict: bool | None = None


class ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Open):
    include_usage: bool = False


class Body(Closed):
    """What both routes take. Fields that `DecodingOptions` also has are passed on by name."""

    model: Annotated[str, Field(max_length=MAX_SPEC_CHARACTERS)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Count = 1
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Biases | None = None
    seed: int | None = None
    stop: Stop | Annotated[List[Stop], Field(max_length=64)] | None = None
    response_format: ResponseFormat | None = None

    method: Annotated[str, Field(max_length=MAX_SPEC_CHARACTERS)] | None = None
    documents: List[str | Document] | None = None
    contrast_prompt: str | None = None
    trace: bool | None = None
    trace_top: TopTokens | None = None
    cite: bool | CitedUnit | None = None
    cite_threshold: float | None = None
    return_token_ids: bool = False

    min_tokens: Annotated[int, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    stop_token_ids: Annotated[List[TokenId], Field(max_length=1024)] | None = None
    beams: Count | None = None
    length_penalty: float | None = None
    first_line: bool | None = None
    ignore_eos: bool | None = None
    truncate: bool | None = None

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

    @classmethod
    def read(cls, raw: bytes, max_documents: int) -> Self:
        try:
            return cls.model_validate_json(raw, context=_Allowance(MAX_OBJECTS + max_documents))
        except ValidationError as error:
            raise invalid_body(error) from None


class ChatBody(Body):
    messages: Annotated[List[ChatMessage], Field(min_length=1, max_length=10_000)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopTokens | None = None
    tools: Annotated[List[Tool], Field(max_length=1024)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: List[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None


class TextBody(Body):
    prompt: (
        str
        | Annotated[List[str], Field(min_length=1)]
        | Annotated[List[TokenId], Field(min_length=1)]
        | Annotated[List[Annotated[List[TokenId], Field(min_length=1)]], Field(min_length=1)]
    )
    logprobs: TopTokens | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: str | None = None
