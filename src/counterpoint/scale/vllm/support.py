"""Which vLLM, and which of its features, the plugin works with."""

from importlib.metadata import version
from typing import Any

from counterpoint.errors import InputError

# The plugin overrides private methods, which move between minor versions.
SUPPORTED = "0.35"
SCHEDULER = "counterpoint.scale.vllm.scheduler.Scheduler"
WORKER = "counterpoint.scale.vllm.worker.Worker"


def check_version() -> None:
    """Refuses any vLLM but the one that the plugin was written for."""
    found = version("vllm")
    if not found.startswith(f"{SUPPORTED}."):
        raise InputError(
            f"Counterpoint works with vLLM {SUPPORTED}, and {found} is installed. Run pip install "
            f"'vllm=={SUPPORTED}.*'."
        )


def check_config(config: Any) -> None:
    """Refuses a vLLM configuration under which the halves of a pair might fall out of step."""
    check_version()
    model, parallel, scheduler = config.model_config, config.parallel_config, config.scheduler_config
    untested = {
        "speculative_config": config.speculative_config,
        "kv_transfer_config": config.kv_transfer_config,
        "ec_transfer_config": config.ec_transfer_config,
        "watermark_config": config.watermark_config,
        "pipeline_parallel_size": parallel.pipeline_parallel_size > 1,
        "data_parallel_size": parallel.data_parallel_size > 1,
        "prefill_context_parallel_size": parallel.prefill_context_parallel_size > 1,
        "decode_context_parallel_size": parallel.decode_context_parallel_size > 1,
        "nnodes": parallel.nnodes > 1,
        "distributed_executor_backend": parallel.distributed_executor_backend not in ("uni", "mp"),
        "enable_batch_sharded_sampling": parallel.enable_batch_sharded_sampling,
        "enable_dbo": parallel.enable_dbo,
        "scheduling_policy": scheduler.policy != "fcfs",
        "enable_chunked_prefill": not scheduler.enable_chunked_prefill,
        "max_num_scheduled_tokens": scheduler.max_num_scheduled_tokens
        not in (None, scheduler.max_num_batched_tokens),
        "cache_aware_admission_window": scheduler.cache_aware_admission_window,
        "watermark": scheduler.watermark,
        "stream_interval": scheduler.stream_interval > 1,
        "masked_token_ids": model.masked_token_ids,
        "logits_processors": model.logits_processors,
    }
    kinds = {
        "hybrid and recurrent": model.is_hybrid or model.is_attention_free,
        "encoder-decoder": model.is_encoder_decoder,
        "diffusion": model.is_diffusion,
        "pooling": model.runner_type != "generate",
    }
    for kind, found in kinds.items():
        if found:
            raise InputError(f"On vLLM, {kind} models are not supported. Use the default backend.")
    for name, changed in untested.items():
        if changed:
            raise InputError(f"Paired decoding is untested with vLLM's {name}. Leave it at its default.")
    if (scheduler.max_num_active_seqs or scheduler.max_num_seqs) < 2:
        raise InputError("A request's two branches run at once, so max_num_seqs must be at least 2.")
    if (scheduler.scheduler_cls, parallel.worker_cls) != (SCHEDULER, WORKER):
        raise InputError(f"The plugin needs both --scheduler-cls {SCHEDULER} and --worker-cls {WORKER}.")
