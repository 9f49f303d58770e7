"""What is known of a model without running it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from counterpoint.errors import InputError
from counterpoint.models.served_adapter import adapter_layers
from counterpoint.models.window import context_window

SAMPLE_TEXT = "The old bridge over the river was closed for repairs last spring, and it opened again in May."


@dataclass(frozen=True)
class Origin:
    """Where Counterpoint loaded a model from."""

    name: str
    revision: str | None


class ModelInfo:
    digests: dict[str, str] | None
    """Of its matrices, unless they are quantised or wrapped."""

    def __init__(
        self,
        module: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        origin: Origin | None,
        max_model_len: int | None,
    ) -> None:
        """`module` need have no weights."""
        self.module = module.eval()
        self.tokenizer = tokenizer
        self.origin = origin
        self.name = origin.name if origin else module.name_or_path or type(module).__name__
        self.config: Any = module.config.get_text_config(decoder=True)
        self.model_type = str(module.config.model_type)
        self.has_encoder = bool(module.config.is_encoder_decoder)
        self.serves_adapter = bool(adapter_layers(module))
        self.quantised = getattr(module.config, "quantization_config", None) is not None
        self.tied_embeddings = bool(getattr(self.config, "tie_word_embeddings", False))
        self.layers: int = getattr(self.config, "num_hidden_layers", 0)
        self.window = self._window(max_model_len)
        self.embedding_rows: int = getattr(module.get_input_embeddings(), "num_embeddings", 0) or (
            self.config.vocab_size
        )
        self.vocabulary_size = min(max(self.vocabulary.values(), default=0) + 1, self.config.vocab_size)
        self.eos = self._eos()

        self.sample = [token for token in tokenizer.encode(SAMPLE_TEXT) if token < self.vocabulary_size]
        if len(self.vocabulary) <= len(tokenizer.all_special_ids) or not self.sample:
            raise InputError(f"{self.name} has no usable tokenizer. Save the tokenizer beside the model.")

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.tokenizer.get_vocab()

    @property
    def decoder_start(self) -> list[int]:
        """What an encoder-decoder model's output begins with."""
        settings = self.module.generation_config
        start = settings.bos_token_id if settings.decoder_start_token_id is None else None
        tokens = (start, settings.decoder_start_token_id, settings.forced_bos_token_id)
        return [token for token in tokens if isinstance(token, int)]

    def check_shares_vocabulary(self, name: str, vocabulary: Mapping[str, int]) -> None:
        """Refuses a second model that would read any of this one's tokens as another."""
        for token, index in sorted(self.vocabulary.items(), key=lambda item: item[1]):
            if index < self.vocabulary_size and (theirs := vocabulary.get(token)) != index:
                raise InputError(
                    f"The tokenizers do not match: {self.name} has the token {token!r} at {index}, and "
                    f"{name} {'lacks it' if theirs is None else f'has it at {theirs}'}. "
                    "Use two models with one tokenizer, such as two sizes of a family."
                )

    def check_hidden_states(self, method: str, *, through_head: bool) -> None:
        if self.has_encoder:
            raise InputError(f"{method} needs a decoder-only model, and {self.name} has an encoder.")
        width = getattr(self.module.get_output_embeddings(), "in_features", None)
        if through_head and width != getattr(self.config, "hidden_size", 0):
            raise InputError(
                f"{method} puts early layers through the output head, and the head of {self.name} does not "
                "take them. Use another method."
            )

    def _window(self, wanted: int | None) -> int | None:
        own = context_window(self.config)
        if wanted is not None and own is not None and wanted > own:
            raise InputError(f"max_model_len is {wanted}, but {self.name} has a window of {own}. Lower it.")
        return wanted or own

    def _eos(self) -> tuple[int, ...]:
        configured = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        tokens = [
            *(configured if isinstance(configured, list) else [configured]),
            self.tokenizer.eos_token_id,
        ]
        return tuple(sorted({t for t in tokens if isinstance(t, int) and 0 <= t < self.vocabulary_size}))
