"""The fused pass on CUDA, with each size of decoding step recorded once as a graph and then replayed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.runners.transformers.attention_flash import FlashAttention, takes_heads_of
from counterpoint.runners.transformers.packed import FusedRunner, PackedBatch
from counterpoint.transfers import upload

GRAPH_TOKENS = 256


@dataclass(frozen=True)
class Graph:
    """A decoding step of one size. It reads its inputs from these tensors, and its output is overwritten."""

    inputs: Tensor  # [2, tokens]: ids and positions
    attention: FlashAttention
    replay: Callable[[], Tensor]


class GraphRunner(FusedRunner):
    """The fused runner with FlashAttention. A step that only decodes takes one launch."""

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__(module, FlashAttention)
        # These kinds of RoPE read positions back from the device, which a graph cannot record.
        rope = (getattr(module.config, "rope_parameters", None) or {}).get("rope_type")
        self._records = rope not in ("dynamic", "longrope") and takes_heads_of(self.decoder.head_size)
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._graph_memory: Any = None
        self._stream: Any = None
        self._pool_versions: list[int] = []

    def finish_self_test(self) -> None:
        """Drop the self-test's graphs, because the weights are rearranged after it."""
        super().finish_self_test()
        self._drop_graphs()

    def _forward(self, batch: PackedBatch) -> tuple[Tensor, Sequence[Tensor] | None]:
        decodes = len(batch.kept) == len(batch.tokens) <= GRAPH_TOKENS
        is_ordinary = not batch.wants_states and all(feed.variant is None for feed in batch.feeds)
        borrows = any(feed.borrowed_from is not None for feed in batch.feeds)
        if self._records and self.pools and decodes and is_ordinary and not borrows:
            return self._replay(batch), None
        return super()._forward(batch)

    def _replay(self, batch: PackedBatch) -> Tensor:
        """Each token, a draft's too, is a span of its own, so one graph serves any mix of that size."""
        versions = [pool.version for pool in self.pools]
        if versions != self._pool_versions:  # the graphs point into tensors that are gone
            self._drop_graphs()
            self._pool_versions = versions
        spans = [
            span._replace(offset=span.offset + step, length=1, position=span.position + step, kept=1)
            for span in batch.spans()
            for step in range(span.length)
        ]
        size = _power_of_two(len(spans))
        width = _power_of_two(FlashAttention.layout.pages_for(max(batch.positions) + 1))
        padding = [0] * (size - len(spans))
        inputs = upload([*batch.tokens, *padding, *batch.positions, *padding], self.device).view(2, size)
        attention = FlashAttention(spans, self._pool_of_layer, len(padding), width)

        graph = self._graphs.get((size, width))
        if graph is None:
            step = partial(self.decoder, inputs[0], inputs[1], attention)
            graph = self._graphs[size, width] = Graph(inputs, attention, self._record(step))
        else:
            graph.inputs.copy_(inputs)
            for pool in self.pools:
                graph.attention.indices(pool, self.device).copy_(attention.indices(pool, self.device))
        return graph.replay()[: len(spans)].clone()

    def _record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record `step` as a CUDA graph, and return a function that replays it."""
        self._graph_memory = self._graph_memory or torch.cuda.graph_pool_handle()
        # torch's own stream for recording belongs to whichever device recorded first.
        self._stream = self._stream or torch.cuda.Stream(self.device)
        with torch.cuda.device(self.device):
            # Indices are uploaded and kernels set up on first use, which must not be recorded.
            step()
            graph = torch.cuda.CUDAGraph()
            # Another thread may use the device meanwhile, such as to load an adapter.
            with torch.cuda.graph(graph, self._graph_memory, self._stream, capture_error_mode="thread_local"):
                logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay

    def _drop_graphs(self) -> None:
        self._graphs, self._graph_memory = {}, None


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
