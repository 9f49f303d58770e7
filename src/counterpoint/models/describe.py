"""Reads a `ModelInfo` from transformers' configs and a tokenizer."""

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from counterpoint.errors import InputError
from counterpoint.models.info import ModelInfo
from counterpoint.models.window import context_window


def describe_model(
    name: str,
    config: PreTrainedConfig,
    generation: GenerationConfig | None,
    tokenizer: PreTrainedTokenizerBase,
    max_model_len: int | None = None,
) -> ModelInfo:
    """Describes a model that need not be loaded. `max_model_len` lowers its window."""
    text_config = config.get_text_config(decoder=True)
    generation = generation or GenerationConfig.from_model_config(config)
    vocabulary = tokenizer.get_vocab()
    if len(vocabulary) <= len(tokenizer.all_special_ids):
        raise no_tokenizer(name)
    vocabulary_size = min(max(vocabulary.values()) + 1, text_config.vocab_size)

    configured = generation.eos_token_id
    eos = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return ModelInfo(
        name=name,
        model_type=config.model_type,
        layers=getattr(text_config, "num_hidden_layers", 0),
        window=lowered_window(name, context_window(config), max_model_len),
        vocabulary_size=vocabulary_size,
        embedding_rows=text_config.vocab_size,
        eos=tuple(
            sorted({token for token in eos if isinstance(token, int) and 0 <= token < vocabulary_size})
        ),
        has_encoder=bool(config.is_encoder_decoder),
        decoder_start=_decoder_start(generation) if config.is_encoder_decoder else (),
        tied_embeddings=bool(getattr(text_config, "tie_word_embeddings", False)),
        quantised=getattr(config, "quantization_config", None) is not None,
    )


def lowered_window(name: str, window: int | None, max_model_len: int | None) -> int | None:
    """The model's window, or `max_model_len` if the user gave that. A larger one is refused."""
    if max_model_len and window and max_model_len > window:
        raise InputError(f"max_model_len is {max_model_len}, but {name} has a window of {window}. Lower it.")
    return max_model_len or window


def no_tokenizer(name: str) -> InputError:
    """The error for a checkpoint whose tokenizer is missing or knows no words."""
    return InputError(f"{name} has no usable tokenizer. Save the tokenizer beside the model.")


def _decoder_start(generation: GenerationConfig) -> tuple[int, ...]:
    start = generation.decoder_start_token_id
    tokens = (generation.bos_token_id if start is None else start, generation.forced_bos_token_id)
    return tuple(token for token in tokens if isinstance(token, int))
