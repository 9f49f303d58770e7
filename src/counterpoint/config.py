"""The arguments that say how a model is loaded and run.

`EngineConfig` declares each one. `LLM`'s keywords, the commands' flags and the reference page derive from it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    SkipValidation,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import PydanticCustomError

from counterpoint.errors import validated

if TYPE_CHECKING:
    import torch

RunnerName = Literal["auto", "packed", "stock", "paged", "llamacpp"]
BackendName = Literal["counterpoint", "vllm"]


def _explain_size(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise PydanticCustomError("size", "a positive size, such as 512MB or 4GiB") from None


Size = Annotated[ByteSize, Field(ge=0), WrapValidator(_explain_size)]
PositiveSize = Annotated[ByteSize, Field(gt=0), WrapValidator(_explain_size)]


class EngineConfig(BaseModel):
    """How a model is loaded, and the limits of the engine that runs it."""

    model_config = ConfigDict(frozen=True)

    revision: str | None = Field(default=None, description="A branch, tag or commit of the model.")
    # These three also take torch's own objects, which the loader checks. `--help` must not import torch.
    dtype: SkipValidation[str | None] = Field(
        default=None,
        description="float32, bfloat16 or float16. By default float32 on a CPU, else the checkpoint's.",
    )
    device: SkipValidation[str | None] = Field(
        default=None, description="cpu, cuda, cuda:1, mps... By default the accelerator, if there is one."
    )
    device_map: SkipValidation[str | dict[str, Any] | None] = Field(
        default=None, description="Spread the model over devices: auto, or a JSON object."
    )
    gpu_layers: int | None = Field(
        default=None,
        ge=0,
        le=10_000,
        description="How many layers of a GGUF model go to the GPU. By default all.",
    )
    max_model_len: int | None = Field(
        default=None, gt=0, description="Use a smaller window than the model's, in tokens."
    )
    kv_memory: PositiveSize | None = Field(
        default=None, description="The KV cache's budget, such as 4GB. By default it follows free memory."
    )
    trust_remote_code: bool = Field(default=False, description="Run code that comes with the model.")
    runner: RunnerName = Field(default="auto", description="Which code runs the model's layers and cache.")
    quantization: Literal["int8"] | None = Field(
        default=None, description="Round the weights, on a CPU. It changes some tokens."
    )
    speculation: bool = Field(
        default=True, description="Speculative decoding. It is faster, and changes no token in float32."
    )
    backend: BackendName = Field(default="counterpoint", description="Which engine runs the model.")
    engine_args: dict[str, Any] = Field(
        default_factory=dict, description="Arguments for vLLM, such as tensor_parallel_size=2."
    )
    max_batch: int = Field(default=64, gt=0, description="How many requests run at once.")
    max_step_tokens: int = Field(default=1024, gt=0, description="About how many tokens one step feeds.")
    compact_weights: bool = Field(
        default=True, description="Store a 16-bit checkpoint in 16 bits on a CPU, which suits small batches."
    )
    prefix_memory: Size | None = Field(
        default=None, description="How much of the KV budget may hold finished requests' caches for reuse."
    )
    output_memory: Size = Field(
        default=ByteSize(0), description="Keep this much of the latest logits, for requests on the same text."
    )

    def changed(self) -> list[str]:
        """The names of the arguments that are not at their defaults."""
        defaults = EngineConfig()
        return [name for name, value in self if value != getattr(defaults, name)]


class EngineArguments(TypedDict, total=False):
    """`EngineConfig` as keywords, for type checkers. `None` leaves an argument at its default."""

    revision: str | None
    dtype: str | torch.dtype | None
    device: str | torch.device | None
    device_map: str | dict[str, Any] | None
    gpu_layers: int | None
    max_model_len: int | None
    kv_memory: int | str | None
    trust_remote_code: bool | None
    runner: RunnerName | None
    quantization: Literal["int8"] | None
    speculation: bool | None
    backend: BackendName | None
    engine_args: Mapping[str, Any] | None
    max_batch: int | None
    max_step_tokens: int | None
    compact_weights: bool | None
    prefix_memory: int | str | None
    output_memory: int | str | None


def read_engine_config(given: Mapping[str, Any]) -> EngineConfig:
    """Checks `LLM`'s keywords, and fills in the defaults. Raises `InputError` for an unknown or bad one."""
    return validated(EngineConfig, given, "argument")
