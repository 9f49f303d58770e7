"""Puts our draw in place of vLLM's, for the requests that carry a pair spec."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from counterpoint.errors import InputError
from counterpoint.methods.registry import load_method_sources
from counterpoint.scale.vllm.messages import KVCacheSize, PairSpec, TokenReport, VocabularySpec
from counterpoint.scale.vllm.sampler import PairSampler

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
elif current_platform.is_cuda():
    from vllm.v1.worker.gpu_worker import Worker as StockWorker
else:
    raise InputError(f"On vLLM, Counterpoint needs CUDA, and the platform is {current_platform.device_name}.")


class _Sampler:
    def __init__(self, stock: Any, pairs: PairSampler) -> None:
        self._stock, self.pairs = stock, pairs
        self.reports: dict[str, TokenReport] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        # A request in the middle of its prompt has a row too, which means nothing.
        caught_up = batch.num_computed_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
        rows = {name: row for row, name in enumerate(batch.req_ids) if caught_up[row]}
        tokens, self.reports = self.pairs.sample(logits, rows)
        output = self._stock(logits, batch)
        if tokens:
            sampled = output.sampled_token_ids  # [requests, 1]
            sampled[list(tokens), 0] = torch.tensor(list(tokens.values())).to(sampled)
        return output


class Worker(StockWorker):
    """vLLM's worker, with our sampler around its own. Users name it in `--worker-cls`."""

    _ours: _Sampler | None = None

    def counterpoint_attach(self, vocabulary: dict[str, Any]) -> dict[str, Any]:
        """Puts our sampler in place, and returns the KV cache's size. The client calls this first."""
        runner = self.model_runner
        if self._ours is None:
            self._ours = runner.sampler = _Sampler(runner.sampler, PairSampler(VocabularySpec(**vocabulary)))
        cache = runner.kv_cache_config
        groups = cache.kv_cache_groups
        block_bytes = max(group.page_size_bytes for group in groups)
        return asdict(KVCacheSize(cache.num_blocks, [group.block_size for group in groups], block_bytes))

    def counterpoint_learn(self, sources: dict[str, bytes]) -> None:
        """Registers the methods in the user's own files, by their source."""
        load_method_sources(sources)

    def execute_model(self, scheduler_output: Any) -> Any:
        """Tells our sampler which requests came and went, and then runs the model."""
        if self._ours:
            self._ours.pairs.forget(scheduler_output.finished_req_ids)
            for new in scheduler_output.scheduled_new_reqs:
                pair = PairSpec.among(new.sampling_params)
                self._ours.pairs.add(new.req_id, pair, new.prefill_token_ids, new.prompt_len)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Samples, and attaches each pair's report to the output."""
        output = super().sample_tokens(grammar_output)
        if self._ours and output is not None:
            reports = {name: report.model_dump_json() for name, report in self._ours.reports.items()}
            # The output takes no new field. This one is free, as encoder-cache connectors are refused.
            getattr(output, "model_runner_output", output).ec_connector_output = reports
        return output
