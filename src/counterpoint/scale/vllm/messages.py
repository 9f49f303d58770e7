"""What the client, the scheduler and the workers tell each other, through fields that vLLM passes on."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from counterpoint.completion import TokenLogprobs, TraceStep
from counterpoint.options import DecodingOptions
from counterpoint.output.reasoning import Phase

KEY = "counterpoint"
TWIN = "+twin"
OUT_OF_STEP = "The two branches fell out of step on vLLM, so the answer cannot be trusted. Send it again."


@dataclass(frozen=True)
class Lora:
    name: str
    number: int
    path: str


class Order(BaseModel):
    method: str
    options: DecodingOptions
    phase: Phase
    sample_index: int
    twin_prompt: list[int] | None
    twin_adapter: Lora | None

    def as_extra_args(self) -> dict[str, bytes]:
        # Bytes, which no HTTP client can put there: an order names a path, and skips vLLM's input checks.
        return {KEY: self.model_dump_json().encode()}

    @staticmethod
    def among(sampling_params: Any) -> "Order | None":
        given = (getattr(sampling_params, "extra_args", None) or {}).get(KEY)
        return Order.model_validate_json(given) if isinstance(given, bytes) else None


@dataclass
class Work:
    """The scheduler's figures, for all requests."""

    kv_share: float = 0
    preemptions: int = 0
    passes: int = 0
    tokens_fed: int = 0
    tokens_reused: int = 0


class Note(BaseModel, ser_json_inf_nan="constants"):
    position: int = -1
    token: int = -1
    gate: bool | None = None
    trace: TraceStep | None = None
    logprobs: TokenLogprobs | None = None
    error: str | None = None


@dataclass(frozen=True)
class Reader:
    """What a worker needs in order to read tokens as the client does."""

    tokenizer: str
    revision: str | None
    trust_remote_code: bool
    vocabulary_size: int
    eos: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Pool:
    """The KV cache."""

    blocks: int
    block_sizes: list[int]
    """In tokens, for each group of layers. Every group draws on the one pool."""
    block_bytes: int

    @property
    def usable_bytes(self) -> int:
        return (self.blocks - 1) * self.block_bytes  # vLLM keeps one block back

    def bytes_for(self, tokens: int) -> int:
        return sum(-(-tokens // size) for size in self.block_sizes) * self.block_bytes
