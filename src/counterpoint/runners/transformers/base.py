"""What the runners of transformers models have in common."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.models.window import rope_settings
from counterpoint.runners.base import Feed, Output, Runner


class TransformersRunner(Runner):
    """A runner of the transformers model `module`."""

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__(
            device=module.device,
            weight_bytes=sum(parameter.nbytes for parameter in module.parameters()),
            rope_switch=_rope_switch(module),
        )
        self.module = module

    @abstractmethod
    def prepare_self_test(self) -> None:
        """Get ready to make caches, such as by measuring what a token takes. It is called once, at load."""

    def finish_self_test(self) -> None:
        """Reset the pass and token counters, so that the self-test at load is not counted."""
        self.passes = self.tokens_fed = 0

    def _output(self, feed: Feed, logits: Tensor, states: Sequence[Tensor] | None, end: int) -> Output:
        """`states` are the pass's hidden states, each [1, tokens, hidden], and the feed stops at `end`."""
        if states is None:
            return Output(logits)
        head = self.module.get_output_embeddings()
        exits = tuple(head(states[layer][0, end - feed.logits : end]) for layer in feed.exits)
        if not feed.hidden:
            return Output(logits, exits)
        hidden = [states[layer][0, end - feed.hidden : end].to(logits.device) for layer in feed.hidden_layers]
        return Output(logits, exits, torch.cat(hidden, dim=-1))


def _rope_switch(module: PreTrainedModel) -> float:
    for rope in rope_settings(module.config.get_text_config(decoder=True)):
        if rope["rope_type"] == "longrope":
            return int(rope["original_max_position_embeddings"])
    return math.inf
