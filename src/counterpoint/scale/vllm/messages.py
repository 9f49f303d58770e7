"""What the client, the scheduler and the workers tell each other, through fields that vLLM passes on."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from counterpoint.methods import Asked
from counterpoint.options import DecodingOptions
from counterpoint.output.transcript import ChosenToken
from counterpoint.prompts.reasoning_formats import Phase

KEY = "counterpoint"
TWIN = "+twin"
OUT_OF_STEP = "The two branches fell out of step on vLLM, so the answer cannot be trusted. Send it again."


@dataclass(frozen=True)
class Lora:
    """An adapter, as vLLM knows it."""

    name: str
    number: int
    path: str


class PairSpec(BaseModel):
    """Rides on a vLLM request: its method and options, and the prompt and adapter of its second branch."""

    method: str
    options: DecodingOptions
    asked: Asked
    phase: Phase
    sample_index: int
    twin_prompt: list[int] | None
    twin_adapter: Lora | None

    def as_extra_args(self) -> dict[str, bytes]:
        """The form in which it travels, in `SamplingParams.extra_args`."""
        # Bytes, which no HTTP client can put there: a spec names a path, and skips vLLM's input checks.
        return {KEY: self.model_dump_json().encode()}

    @staticmethod
    def among(sampling_params: Any) -> "PairSpec | None":
        """The spec that a request carries, or `None` for a request that is not ours."""
        given = (getattr(sampling_params, "extra_args", None) or {}).get(KEY)
        return PairSpec.model_validate_json(given) if isinstance(given, bytes) else None


@dataclass
class SchedulerCounts:
    """The scheduler's figures, for all requests."""

    kv_share: float = 0
    preemptions: int = 0
    passes: int = 0
    tokens_fed: int = 0
    tokens_reused: int = 0


class TokenReport(BaseModel, ser_json_inf_nan="constants"):
    """What a worker chose at one position of a text, or why it could not."""

    position: int = -1
    chosen: ChosenToken | None = None
    error: str | None = None


@dataclass(frozen=True)
class VocabularySpec:
    """What a worker needs in order to read tokens as the client does."""

    tokenizer: str
    revision: str | None
    trust_remote_code: bool
    size: int
    eos: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class KVCacheSize:
    """The size of vLLM's KV cache."""

    blocks: int
    block_sizes: list[int]
    """In tokens, for each group of layers. Every group draws on the one pool."""
    block_bytes: int

    @property
    def usable_bytes(self) -> int:
        """What requests can have of it."""
        return (self.blocks - 1) * self.block_bytes  # vLLM keeps one block back

    def bytes_for(self, tokens: int) -> int:
        """What a text of that many tokens takes."""
        return sum(-(-tokens // size) for size in self.block_sizes) * self.block_bytes
