"""A fine-tune and its base, loaded side by side to compare their predictions on a text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from counterpoint.errors import InputError, warn
from counterpoint.extraction.scopes import clear_keys, layers_in_scope
from counterpoint.methods.base import Scope
from counterpoint.models.adapter_folder import Factors
from counterpoint.models.hub import locate
from counterpoint.models.loading import LoadSettings, load_model, load_tokenizer
from counterpoint.prompts.encoder import TextEncoder

WINDOW = 256
LEAST_TOKENS = 64

Windows = list[list[int]]


class PairTokenizer:
    """The base's tokenizer, whose tokens both models know."""

    def __init__(self, base: str, adapted: str, settings: LoadSettings, base_revision: str | None) -> None:
        self._tokenizer = load_tokenizer(locate(base), replace(settings, revision=base_revision))
        theirs = load_tokenizer(locate(adapted), settings)
        ours, others = _ordinary_tokens(self._tokenizer), theirs.get_vocab()
        if moved := [token for token, index in ours.items() if others.get(token) != index]:
            raise InputError(
                f"{adapted} has another tokenizer than {base}: {len(moved)} tokens, such as {moved[0]!r}, "
                "are missing or have other ids. Their predictions cannot be compared, so extract with no "
                "text to check or calibrate on."
            )
        self.size = len(self._tokenizer)
        if added := sum(index >= self.size for index in _ordinary_tokens(theirs).values()):
            warn(
                f"{adapted} has {added} tokens that {base} lacks. The text is split into the base's tokens, "
                "and the two are compared on those alone."
            )

    def windows(self, text: str, purpose: str, most: int) -> Windows:
        """At most `most` windows, spread evenly over the text."""
        if not isinstance(text, str):
            raise InputError(f"{purpose} takes the text itself, not {text!r:.80}. Read the file first.")
        encoder = TextEncoder(self._tokenizer)
        tokens = encoder.encode(encoder.shield(text), add_special_tokens=False)
        if len(tokens) < LEAST_TOKENS:
            raise InputError(
                f"The text for {purpose} has {len(tokens)} tokens. Give {LEAST_TOKENS} at the least, and "
                "better some thousands."
            )
        bos = self._tokenizer.bos_token_id
        start = [bos] if self._tokenizer.encode("a")[0] == bos else []
        edges = range(0, len(tokens) - LEAST_TOKENS + 1, WINDOW)
        count = min(most, len(edges))
        chosen = (edges[index * len(edges) // count] for index in range(count))
        return [[*start, *tokens[edge : edge + WINDOW]] for edge in chosen]


def _ordinary_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """A fine-tune often renames the base's reserved tokens, which no text holds."""
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return {token: index for token, index in tokenizer.get_vocab().items() if index not in special}


class Pair:
    def __init__(
        self, base: str, adapted: str, settings: LoadSettings, base_revision: str | None, vocabulary: int
    ) -> None:
        self.adapted = load_model(locate(adapted), settings).requires_grad_(False)
        same = replace(settings, revision=base_revision, dtype=self.adapted.dtype)
        self.base = load_model(locate(base), same).requires_grad_(False)
        heads = (len(model.get_output_embeddings().weight) for model in (self.base, self.adapted))
        self._vocabulary = min(vocabulary, *heads)

    def logprobs(self, model: nn.Module, window: Sequence[int]) -> Tensor:
        """[positions, the base's vocabulary]"""
        tokens = torch.tensor([window], device=self.adapted.device)
        logits: Tensor = model(input_ids=tokens, use_cache=False).logits[0, :, : self._vocabulary]
        return logits.float().log_softmax(-1)

    def divergence(self, target: Tensor, window: Sequence[int]) -> Tensor:
        """KL(target ‖ the fine-tune as it now stands), in nats for each token."""
        found = self.logprobs(self.adapted, window)
        return nn.functional.kl_div(found, target, log_target=True, reduction="batchmean")

    @contextmanager
    def adapted_by(self, factors: Mapping[str, Factors]) -> Iterator[None]:
        """Unlike the engine's adapter, this lets gradients reach the factors."""

        def add(own: Factors, layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
            down, up = (factor.to(outputs) for factor in own)
            return outputs + inputs[0] @ down.T @ up.T

        handles = [
            self.adapted.get_submodule(name).register_forward_hook(partial(add, own))
            for name, own in factors.items()
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    @contextmanager
    def restored(self, scope: Scope) -> Iterator[None]:
        """The fine-tune with the base's own weights in that scope."""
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
