"""Importing this lets the paged runner run on a CPU, with stand-ins for its kernel and its graphs."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention

from counterpoint.runners.transformers import attention_flash, graphs, selection

real_kernel = attention_flash.flash_kernel
_real_record = graphs.GraphRunner._record


def portable_kernel(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    scale,
    window_size,
    enable_gqa,
    seqused_k,
    block_table,
):
    """What torch's `varlen_attn` computes."""
    # What FlashAttention 2 checks.
    assert cu_seq_k.shape == cu_seq_q.shape
    assert all(part.dtype == torch.int32 for part in (cu_seq_q, cu_seq_k, seqused_k, block_table))
    assert all(part.stride(-1) == 1 for part in (query, key, value, block_table))
    assert key.shape[1] % 256 == query.shape[2] % 8 == 0
    results = []
    for (start, end), count, pages in zip(
        pairwise(cu_seq_q.numpy()), seqused_k.numpy(), block_table, strict=True
    ):
        assert end - start <= max_q
        assert count <= max_k
        keys, values = (pool[pages].flatten(0, 1)[:count].transpose(0, 1) for pool in (key, value))
        distance = torch.arange(count - (end - start), count)[:, None] - torch.arange(count)
        visible = ((distance >= 0) | (window_size[1] < 0)) & (
            distance <= (count if window_size[0] < 0 else window_size[0])
        )
        by_head = query[start:end].transpose(0, 1)
        mixed = scaled_dot_product_attention(
            by_head, keys, values, visible, scale=scale, enable_gqa=enable_gqa
        )
        results.append(mixed.transpose(0, 1))
    return torch.cat(results)


def _kernel(query, *arguments, **keywords):
    return (real_kernel() if query.is_cuda else portable_kernel)(query, *arguments, **keywords)


def _record(runner, step):
    return _real_record(runner, step) if runner.device.type == "cuda" else step


def _obstacle(module):
    return None if module.device.type == "cpu" else attention_flash.flash_obstacle(module)


attention_flash.flash_kernel = lambda: _kernel
graphs.GraphRunner._record = _record
selection.flash_obstacle = _obstacle
