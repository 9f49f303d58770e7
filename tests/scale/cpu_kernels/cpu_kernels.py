"""The kernels that vLLM's official wheel lacks on a CPU, in plain PyTorch. For tests only."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def store(key, value, key_cache, value_cache, slots, *_, **__):
    # A cache is [blocks, heads, block size, head size].
    size, real = key_cache.shape[2], slots >= 0
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[real] // size, :, slots[real] % size] = new[: len(slots)][real]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **more):
    assert more["alibi_slopes"] is None
    assert not more["softcap"]
    starts, size, window = query_start_loc.tolist(), key_cache.shape[2], more["sliding_window"]
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        used = blocks[: -(-length // size)].long()
        keys, values = (
            cache[used].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache)
        )
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (distance >= 0) & (distance < (window if window > 0 else length))
        heads = query[start:end].transpose(0, 1)
        result = scaled_dot_product_attention(heads, keys, values, visible, scale=scale, enable_gqa=True)
        output[start:end] = result.transpose(0, 1)


def greedy(logits, *_, **__):
    return logits.argmax(-1)


def install():
    import vllm.v1.worker.cpu.shm
    from vllm import _cpu_ops as ops
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.gpu.sample import sampler

    torch.ops._C.init_cpu_memory_env = ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store, attend
    sampler.gumbel_sample = greedy  # Triton's interpreter takes seconds over it
    update = vllm.platforms.cpu.CpuPlatform.check_and_update_config

    def keeping_async_scheduling(config):
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(keeping_async_scheduling)
