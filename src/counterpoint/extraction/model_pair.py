"""A fine-tune and its base, loaded side by side to compare their predictions on a text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from counterpoint.errors import InputError
from counterpoint.extraction.checkpoint import Checkpoint
from counterpoint.extraction.scopes import clear_keys, layers_in_scope
from counterpoint.methods.base import Scope
from counterpoint.models.adapter_folder import Factors
from counterpoint.models.loading import LoadSettings, load_model

Windows = list[list[int]]
"""Runs of consecutive tokens from a text, each of which the models read in one pass."""


class ModelPair:
    """Loads both checkpoints. They are compared on the first `vocabulary` tokens, which both know."""

    def __init__(
        self, base: Checkpoint, adapted: Checkpoint, settings: LoadSettings, vocabulary: int
    ) -> None:
        self.adapted = load_model(adapted.name, replace(settings, revision=adapted.revision))
        self.base = load_model(base.name, replace(settings, revision=base.revision, dtype=self.adapted.dtype))
        self._vocabulary = vocabulary
        for model in (self.base, self.adapted):
            model.requires_grad_(False)
            self._vocabulary = min(self._vocabulary, len(model.get_output_embeddings().weight))

    def logprobs(self, model: nn.Module, window: Sequence[int]) -> Tensor:
        """Return one model's log-probabilities on a window: [positions, the shared vocabulary]."""
        tokens = torch.tensor([window], device=self.adapted.device)
        logits: Tensor = model(input_ids=tokens, use_cache=False).logits[0, :, : self._vocabulary]
        return logits.float().log_softmax(-1)

    def divergence(self, target: Tensor, window: Sequence[int]) -> Tensor:
        """Return KL(target ‖ the fine-tune as it now stands) on a window, in nats for each token."""
        found = self.logprobs(self.adapted, window)
        return nn.functional.kl_div(found, target, log_target=True, reduction="batchmean")

    @contextmanager
    def adapted_by(self, factors: Mapping[str, Factors]) -> Iterator[None]:
        """Add the factors to the fine-tune inside this block. Gradients can reach them."""

        def add(change: Factors, layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
            down, up = (factor.to(outputs) for factor in change)
            return outputs + inputs[0] @ down.T @ up.T

        handles = [
            self.adapted.get_submodule(name).register_forward_hook(partial(add, change))
            for name, change in factors.items()
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    @contextmanager
    def restored(self, scope: Scope) -> Iterator[None]:
        """Give the fine-tune the base's weights in that scope, inside this block."""
        layers = {name: self.adapted.get_submodule(name) for name in layers_in_scope(self.adapted, scope, "")}
        originals = {name: layer.weight for name, layer in layers.items()}
        for name, layer in layers.items():
            theirs = self.base.get_parameter(f"{name}.weight")
            if scope == "qv":
                ours = self.adapted.get_parameter(f"{name}.weight")
                difference = theirs - ours
                clear_keys(self.adapted, name, difference.T if isinstance(layer, Conv1D) else difference)
                theirs = nn.Parameter(ours + difference, requires_grad=False)
            layer.weight = theirs
        try:
            yield
        finally:
            for name, layer in layers.items():
                layer.weight = originals[name]

    @contextmanager
    def merged(self, weight: float) -> Iterator[None]:
        """Move every weight of the fine-tune this share of the way to the base's, inside this block.

        Each is computed when it is read, so no third model is held in memory.
        """
        theirs = dict(self.base.named_parameters(remove_duplicate=False))
        with ExitStack() as undo:
            for name, ours in list(self.adapted.named_parameters(remove_duplicate=False)):
                if name not in theirs or theirs[name].shape[1:] != ours.shape[1:]:
                    raise InputError(
                        f"The base has no {name} of shape {list(ours.shape)}. It must be the checkpoint that "
                        "the fine-tune started from."
                    )
                path, _, attribute = name.rpartition(".")
                layer = self.adapted.get_submodule(path)
                towards = _Towards(theirs[name].data, weight)
                parametrize.register_parametrization(layer, attribute, towards, unsafe=True)
                undo.callback(parametrize.remove_parametrizations, layer, attribute, leave_parametrized=False)
            yield


class _Towards(nn.Module):
    def __init__(self, target: Tensor, weight: float) -> None:
        super().__init__()
        self.target, self.share = target, weight

    def forward(self, ours: Tensor) -> Tensor:
        if ours.shape == self.target.shape:
            return ours.lerp(self.target, self.share)
        shared = min(len(ours), len(self.target))  # an added token keeps the fine-tune's row
        return torch.cat([ours[:shared].lerp(self.target[:shared], self.share), ours[shared:]])
