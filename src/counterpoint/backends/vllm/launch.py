"""Starts vLLM with the plugin. Nothing here imports vLLM until then."""

from __future__ import annotations

import os
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from counterpoint.config import EngineConfig
from counterpoint.errors import InputError, first_line, needing_extra
from counterpoint.methods import LGCD
from counterpoint.models.hub import locate, read_config
from counterpoint.models.loading import choose_device, choose_dtype
from counterpoint.models.peft_folder import peft_base
from counterpoint.models.window import context_window
from counterpoint.scale.vllm.support import SCHEDULER, WORKER, check_config, check_version

if TYPE_CHECKING:
    from counterpoint.backends.vllm.links import Link

# By default vLLM reports its usage, opens a socket towards a public address, and logs to stdout.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
# The fields of `EngineConfig` that a user may set. vLLM never drafts for us, whatever `speculation` says.
SUPPORTED_ARGUMENTS = {
    "backend",
    "device",
    "dtype",
    "engine_args",
    "kv_memory",
    "max_batch",
    "max_model_len",
    "revision",
    "speculation",
    "trust_remote_code",
}


def start_vllm(model: object, tokenizer: object, config: EngineConfig) -> Link:
    """Starts an engine for `LLM`'s arguments, and returns a link to it."""
    refused = (
        ["tokenizer"] if tokenizer else [name for name in config.changed() if name not in SUPPORTED_ARGUMENTS]
    )
    if refused:
        raise InputError(
            f"{refused[0]} is for the default backend. On vLLM, leave it out and use engine_args."
        )
    if not isinstance(model, str | os.PathLike):
        raise InputError("vLLM loads the model itself. Give its hub id or folder.")
    for variable, value in ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    with needing_extra("vllm", "The vllm backend"):
        import vllm
    check_version()
    from vllm.v1.executor import Executor

    from counterpoint.backends.vllm.links import SteppedLink

    settings = vllm_config(locate(model), config)
    try:
        apart = vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING
        engine = vllm.LLMEngine(
            settings, Executor.get_class(settings), log_stats=False, multiprocess_mode=apart
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(f"vLLM did not start: {first_line(error)}") from error
    return SteppedLink(engine)


def vllm_config(name: str, config: EngineConfig) -> Any:
    """vLLM's own configuration: our defaults, then the user's `engine_args`, then what the plugin needs."""
    from vllm import EngineArgs

    fixed = _fixed_arguments(name, config)
    given = {key.replace("-", "_"): value for key, value in config.engine_args.items()}
    taken = sorted(given.keys() & fixed.keys())
    if taken:
        raise InputError(
            f"Counterpoint sets vLLM's {taken[0]} from its own arguments. Drop it from engine_args."
        )
    unknown = sorted(given.keys() - {field.name for field in fields(EngineArgs)})
    if unknown:
        raise InputError(f"vLLM has no engine argument {unknown[0]!r}. See `vllm serve --help`.")
    defaults = _default_arguments(name, config)
    try:
        settings = EngineArgs(**defaults | given | fixed).create_engine_config()
    except (ValueError, TypeError, NotImplementedError, AssertionError) as error:
        raise InputError(f"vLLM refuses these arguments: {_reason(error)}") from error
    check_config(settings)
    return settings


def _reason(error: Exception) -> str:
    """Without the values that pydantic would quote, since one may be a token."""
    if isinstance(error, ValidationError):
        parts = [" ".join([*map(str, item["loc"]), item["msg"]]) for item in error.errors()]
        return f"{'; '.join(parts):.500}"
    return f"{' '.join(str(error).split()):.500}"


def _default_arguments(name: str, config: EngineConfig) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "max_num_seqs": 2 * config.max_batch,
        "max_lora_rank": LGCD.rank,
        "skip_tokenizer_init": True,
    }
    # vLLM takes the stated window as it is, also where YaRN stretches it.
    model_config = read_config(name, config.revision, config.trust_remote_code)
    stated, window = getattr(model_config, "max_position_embeddings", None), context_window(model_config)
    if stated and window != stated:
        defaults["hf_overrides"] = {"max_position_embeddings": window}
    return defaults


def _fixed_arguments(name: str, config: EngineConfig) -> dict[str, Any]:
    if peft_base(name, config.revision):
        raise InputError(f"{name} is a PEFT adapter. For vLLM, merge it into its base first.")
    device = choose_device(None)
    if choose_device(config.device) != device:
        raise InputError("vLLM chooses its own devices. Leave out device, and set CUDA_VISIBLE_DEVICES.")
    fixed = {
        "model": name,
        "revision": config.revision,
        "dtype": str(choose_dtype(config.dtype, device)).removeprefix("torch."),
        "trust_remote_code": config.trust_remote_code,
        "max_model_len": config.max_model_len,
        "generation_config": "vllm",
        "scheduler_cls": SCHEDULER,
        "worker_cls": WORKER,
    }
    return fixed | ({"kv_cache_memory_bytes": int(config.kv_memory)} if config.kv_memory else {})
