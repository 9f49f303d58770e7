"""The bodies that clients send. A null is the same as an absent field."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from counterpoint.options import BAN, TokenId

MAX_TOP_TOKENS = 20
MAX_SPEC_CHARACTERS = 8192

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopTokens = Annotated[int, Field(ge=0, le=MAX_TOP_TOKENS)]
Count = Annotated[int, Field(ge=1)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return (
            {name: own for name, own in data.items() if own is not None} if isinstance(data, dict) else data
        )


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
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None


class Function(Open):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Open):
    type: Literal["function"] = "function"
    function: Function


class Document(Open):
    title: str | None = None
    text: str | None = None
    data: dict[str, Any] | str | None = None


class JsonSchema(Open):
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
    logit_bias: dict[TokenId, Annotated[float, Field(ge=BAN, le=-BAN)]] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] | None = None
    response_format: ResponseFormat | None = None

    method: Annotated[str, Field(max_length=MAX_SPEC_CHARACTERS)] | None = None
    documents: list[str | Document] | None = None
    contrast_prompt: str | None = None
    trace: bool | None = None
    trace_top: TopTokens | None = None
    return_token_ids: bool = False

    min_tokens: Annotated[int, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    stop_token_ids: Annotated[list[TokenId], Field(max_length=1024)] | None = None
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


class ChatBody(Body):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=10_000)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopTokens | None = None
    tools: Annotated[list[Tool], Field(max_length=1024)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None


class TextBody(Body):
    prompt: (
        str
        | Annotated[list[str], Field(min_length=1)]
        | Annotated[list[TokenId], Field(min_length=1)]
        | Annotated[list[Annotated[list[TokenId], Field(min_length=1)]], Field(min_length=1)]
    )
    logprobs: TopTokens | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: str | None = None
