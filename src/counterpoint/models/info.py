"""What is known of a model without running it. Nothing here depends on the library that runs the model."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Origin:
    """Where Counterpoint loaded a model from: a hub id or a folder, and a revision."""

    name: str
    revision: str | None


@dataclass(frozen=True)
class ModelInfo:
    """A model's sizes, window and end tokens."""

    name: str
    model_type: str
    """The family, as in `config.json` or a GGUF file's header."""
    layers: int
    window: int | None
    """The most tokens that a prompt and its answer may have together. `None` is no limit."""
    vocabulary_size: int
    """How many tokens can be written. The output head may have more rows, as padding."""
    embedding_rows: int
    """How many tokens can be read."""
    eos: tuple[int, ...]
    has_encoder: bool = False
    decoder_start: tuple[int, ...] = ()
    """The tokens that an encoder-decoder model's output begins with."""
    tied_embeddings: bool = False
    serves_adapter: bool = False
    """Whether the model is a PEFT adapter on a base."""
    quantised: bool = False
    hidden_states: Literal["any", "last", "none"] = "any"
    """Which layers' hidden states its runner can return."""
    has_early_exits: bool = False
    """Whether the output head can take those of early layers too, as DoLa needs."""
