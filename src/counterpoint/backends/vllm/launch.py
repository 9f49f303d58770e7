"""Starts vLLM with the plugin. Nothing here imports vLLM until then."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from counterpoint.backends.base import Backend
from counterpoint.errors import InputError, first_line, needing_extra
from counterpoint.methods import LGCD, Method, parse_method
from counterpoint.models.hub import locate, read_config
from counterpoint.models.loading import LoadSettings, choose_device, choose_dtype
from counterpoint.models.peft_folder import peft_base
from counterpoint.planning.planner import outline_branches
from counterpoint.scale.vllm.support import SCHEDULER, WORKER, check_config, check_method, check_version

# By default vLLM reports its usage, opens a socket towards a public address, and logs to stdout.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "WARNING",
}


def loading_for(methods: Iterable[str | Method | None], loading: Mapping[str, Any]) -> dict[str, Any]:
    """`LLM`'s arguments, with what vLLM must know of these methods before it starts."""
    adapters = False
    for method in map(parse_method, filter(None, methods if loading.get("backend") == "vllm" else ())):
        check_method(method, branches := outline_branches(method))
        adapters |= any(branch.adapter for branch in branches)
    lora = {"engine_args": {"enable_lora": True, **loading.get("engine_args", {})}} if adapters else {}
    return {**loading, **lora}


def refuse_own_arguments(names: Sequence[str]) -> None:
    if names:
        raise InputError(f"{names[0]} is for the default backend. On vLLM, leave it out and use engine_args.")


def start_vllm(
    model: object,
    settings: LoadSettings,
    max_model_len: int | None,
    kv_memory: int | None,
    max_batch: int,
    engine_args: Mapping[str, Any],
) -> Backend:
    if not isinstance(model, str | os.PathLike):
        raise InputError("vLLM loads the model itself. Give its hub id or folder.")
    if not isinstance(engine_args, Mapping):
        raise InputError('engine_args must be a mapping, such as {"tensor_parallel_size": 2}.')
    for variable, value in ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    with needing_extra("vllm", "The vllm backend"):
        import vllm
    check_version()
    from vllm import EngineArgs, LLMEngine
    from vllm.v1.executor import Executor

    from counterpoint.backends.vllm.backend import VllmBackend
    from counterpoint.backends.vllm.links import SteppedLink

    ours = _arguments(locate(model), settings) | {"max_model_len": max_model_len}
    ours |= {"kv_cache_memory_bytes": kv_memory} if kv_memory else {}
    given = {str(name).replace("-", "_"): value for name, value in engine_args.items()}
    if taken := sorted(given.keys() & ours.keys()):
        raise InputError(
            f"Counterpoint sets vLLM's {taken[0]} from its own arguments. Drop it from engine_args."
        )
    if unknown := sorted(given.keys() - {own.name for own in fields(EngineArgs)}):
        raise InputError(f"vLLM has no engine argument {unknown[0]!r}. See `vllm serve --help`.")
    defaults = {"max_num_seqs": 2 * max_batch, "max_lora_rank": LGCD.rank, "skip_tokenizer_init": True}
    try:
        config = EngineArgs(**defaults | given | ours).create_engine_config()
    except (ValueError, TypeError, NotImplementedError, AssertionError) as error:
        raise InputError(f"vLLM refuses these arguments: {' '.join(str(error).split()):.500}") from error
    check_config(config)
    try:
        apart = vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING
        engine = LLMEngine(config, Executor.get_class(config), log_stats=False, multiprocess_mode=apart)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"vLLM did not start: {first_line(error)}") from error
    return VllmBackend(SteppedLink(engine))


def _arguments(name: str, settings: LoadSettings) -> dict[str, Any]:
    if peft_base(name, settings.revision):
        raise InputError(f"{name} is a PEFT adapter. For vLLM, merge it into its base first.")
    read_config(name, settings.revision, settings.trust_remote_code)
    if choose_device(settings.device) != (device := choose_device(None)):
        raise InputError("vLLM chooses its own devices. Leave out device, and set CUDA_VISIBLE_DEVICES.")
    return {
        "model": name,
        "revision": settings.revision,
        "dtype": str(choose_dtype(settings.dtype, device)).removeprefix("torch."),
        "trust_remote_code": settings.trust_remote_code,
        "generation_config": "vllm",
        "scheduler_cls": SCHEDULER,
        "worker_cls": WORKER,
    }
