"""Puts our draw in place of vLLM's, for the requests that carry an order."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from counterpoint.errors import InputError
from counterpoint.methods.registry import load_method_sources
from counterpoint.scale.vllm.drawing import Drawer
from counterpoint.scale.vllm.messages import Note, Order, Pool, Reader

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
elif current_platform.is_cuda():
    from vllm.v1.worker.gpu_worker import Worker as StockWorker
else:
    raise InputError(f"On vLLM, Counterpoint needs CUDA, and the platform is {current_platform.device_name}.")


class _Sampler:
    def __init__(self, stock: Any, drawer: Drawer) -> None:
        self._stock, self.drawer = stock, drawer
        self.notes: dict[str, Note] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        # A request in the middle of its prompt has a row too, which means nothing.
        caught_up = batch.num_computed_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
        rows = {name: row for row, name in enumerate(batch.req_ids) if caught_up[row]}
        tokens, self.notes = self.drawer.draw(logits, rows)
        output = self._stock(logits, batch)
        if tokens:
            sampled = output.sampled_token_ids  # [requests, 1]
            sampled[list(tokens), 0] = torch.tensor(list(tokens.values())).to(sampled)
        return output


class Worker(StockWorker):
    _ours: _Sampler | None = None

    def counterpoint_attach(self, reader: dict[str, Any]) -> dict[str, Any]:
        """The client calls this before its first request."""
        runner = self.model_runner
        if self._ours is None:
            self._ours = runner.sampler = _Sampler(runner.sampler, Drawer(Reader(**reader)))
        cache = runner.kv_cache_config
        groups = cache.kv_cache_groups
        block_bytes = max(group.page_size_bytes for group in groups)
        return asdict(Pool(cache.num_blocks, [group.block_size for group in groups], block_bytes))

    def counterpoint_learn(self, sources: dict[str, bytes]) -> None:
        load_method_sources(sources)

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._ours:
            self._ours.drawer.forget(scheduler_output.finished_req_ids)
            for new in scheduler_output.scheduled_new_reqs:
                order = Order.among(new.sampling_params)
                self._ours.drawer.add(new.req_id, order, new.prefill_token_ids, new.prompt_len)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        if self._ours and output is not None:
            notes = {name: note.model_dump_json() for name, note in self._ours.notes.items()}
            # The output takes no new field. This one is free, as encoder-cache connectors are refused.
            getattr(output, "model_runner_output", output).ec_connector_output = notes
        return output
