"""Loads a model into the runtime that its files are for: llama.cpp for GGUF, and otherwise transformers."""

import os

from transformers import PreTrainedTokenizerBase

from counterpoint.config import EngineConfig
from counterpoint.errors import InputError, needing_extra
from counterpoint.models.gguf import is_gguf, locate_gguf
from counterpoint.models.loading import LoadSettings, load_tokenizer
from counterpoint.runners.model import RunnerModel
from counterpoint.runners.transformers.model import TransformersModel

# The arguments that a GGUF model cannot follow, the values that do no harm, and what to do instead.
_NOT_FOR_GGUF = {
    "dtype": (("auto",), "Its precision is the file's."),
    "quantization": ((), "Its precision is the file's."),
    "device": (("auto", "cpu"), "Its layers go to the GPU if there is one, and gpu_layers says how many."),
    "device_map": ((), "Its layers go to the GPU if there is one, and gpu_layers says how many."),
    "runner": (("auto", "llamacpp"), "Only the llamacpp runner reads it."),
}


def load_main_model(
    model: object, tokenizer: PreTrainedTokenizerBase | None, config: EngineConfig
) -> RunnerModel:
    """Loads the model that the user named or passed. The arguments are those of `LLM`."""
    if isinstance(model, str | os.PathLike) and is_gguf(model):
        if tokenizer is not None:
            raise InputError("A GGUF model has its own tokenizer. Leave out the tokenizer.")
        _check_gguf_arguments(config)
        return _load_gguf(locate_gguf(model), config)
    if config.gpu_layers is not None or config.runner == "llamacpp":
        raise InputError("gpu_layers and the llamacpp runner are for a GGUF model. Leave them out.")
    return TransformersModel.load(model, tokenizer, config)


def load_second_model(main: RunnerModel, name: str, config: EngineConfig) -> RunnerModel:
    """Loads a model to contrast with `main`, which was loaded by `config`. They must share a vocabulary."""
    # The paged and llamacpp runners take only some models, and the second model need not be one.
    runner = config.runner if config.runner in ("packed", "stock") else "auto"
    config = config.model_copy(update={"revision": None, "max_model_len": None, "runner": runner})
    if is_gguf(name):
        second = _load_gguf(name, config)
    else:
        if isinstance(main, TransformersModel) and main.origin is None:
            config = config.model_copy(update={"dtype": main.module.dtype, "device": main.runner.device})
        # The tokenizer first, so that a mismatch is refused before the weights are downloaded.
        tokenizer = load_tokenizer(name, LoadSettings(trust_remote_code=config.trust_remote_code))
        main.check_shares_vocabulary(name, tokenizer.get_vocab())
        second = TransformersModel.load(name, tokenizer, config)
    vocabulary, size = second.tokenizer.get_vocab(), second.info.vocabulary_size
    main.check_shares_vocabulary(name, {token: index for token, index in vocabulary.items() if index < size})
    if second.info.has_encoder != main.info.has_encoder:
        raise InputError(f"Only one of {main.info.name} and {name} has an encoder. Use two alike.")
    return second


def load_any_tokenizer(name: str, settings: LoadSettings) -> PreTrainedTokenizerBase:
    """Loads only the tokenizer of a model that may be GGUF."""
    if not is_gguf(name):
        return load_tokenizer(name, settings)
    with needing_extra("gguf", "A GGUF model"):
        from counterpoint.runners.llamacpp.model import load_gguf_tokenizer
    return load_gguf_tokenizer(name, settings.revision)


def _check_gguf_arguments(config: EngineConfig) -> None:
    """Refuses the loading arguments that a GGUF model cannot follow."""
    for argument, (harmless, reason) in _NOT_FOR_GGUF.items():
        value = getattr(config, argument)
        if value is not None and str(value) not in harmless:
            raise InputError(f"{argument} cannot be {value} for a GGUF model. {reason} Leave {argument} out.")
    if config.gpu_layers and str(config.device) == "cpu":
        raise InputError("device is cpu, and gpu_layers asks for a GPU. Keep one.")


def _load_gguf(name: str, config: EngineConfig) -> RunnerModel:
    with needing_extra("gguf", "A GGUF model"):
        from counterpoint.runners.llamacpp.model import GgufModel
    return GgufModel(name, config)
