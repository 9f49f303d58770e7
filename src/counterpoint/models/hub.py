"""Finds a model on disk or on the hub, and turns the failures of loading it into messages."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
)
from transformers.utils.hub import cached_file

from counterpoint.errors import InputError, first_line
from counterpoint.models.gguf import is_gguf, locate_gguf
from counterpoint.models.hub_kernels import without_hub_kernels

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def locate(name: str | os.PathLike[str]) -> str:
    """Return a folder's absolute path, or else the name as a hub id. A path that is no folder is refused."""
    text = os.fspath(name)
    path = Path(text).expanduser()
    if text and path.is_dir():
        return str(path.resolve())
    if is_gguf(text):
        raise InputError(
            f"{text} is a GGUF model, which can only be run, on the default backend. Here a transformers "
            "checkpoint is needed: give a folder or a hub id."
        )
    if path.is_file():
        raise InputError(f"{text} is a file. Give the model's folder, which holds its config.json.")
    if not text or text.startswith((".", "~")) or path.is_absolute() or text.count("/") > 1:
        raise InputError(f"There is no model folder {text!r}. Check the path, or give a hub id.")
    return text


def locate_any(name: str | os.PathLike[str]) -> str:
    """As `locate`, for a model that may be GGUF."""
    return locate_gguf(name) if is_gguf(name) else locate(name)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn any error from reading the model `name` into an `InputError` with the cause and a remedy."""
    try:
        with without_hub_kernels(name):
            yield
    except InputError:
        raise
    # A damaged file makes torch, pickle and tokenizers raise almost anything, even a bare Exception.
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} needs code of its own to run. If you trust it, pass --trust-remote-code "
                "(trust_remote_code=True in Python)."
            ) from error
        if isinstance(error, ImportError):
            remedy = "Install what it names."
        elif isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            remedy = "It does not fit in memory. Use a 16-bit dtype, device_map auto, or a smaller model."
        elif "No space left" in str(error):
            remedy = "Free some disk space, or set HF_HOME to a folder on a larger disk."
        elif Path(name).is_dir():
            remedy = (
                "The folder needs the config, weights and tokenizer that save_pretrained writes. If a file "
                "was cut short, copy it again."
            )
        else:
            remedy = (
                "Check the hub id, the revision and your connection. A gated model needs `hf auth login`."
            )
        raise InputError(f"Cannot load the model {name}: {first_line(error)}\n{remedy}") from error


def find_file(name: str, file: str, revision: str | None) -> Path | None:
    """Return the path of one of a model's files, downloaded if need be, or `None` if it has no such file."""
    with loading(name):
        found = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def read_json(name: str, file: str, revision: str | None) -> dict[str, Any] | None:
    """Return the object in one of a model's JSON files, or `None` if it has no such file."""
    path = find_file(name, file, revision)
    if path is None:
        return None
    with loading(name):
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} is not a JSON object ({error})") from error


def read_config(name: str, revision: str | None, trust_remote_code: bool) -> PreTrainedConfig:
    """Return the transformers config of a folder or hub id."""
    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        gguf_file = min(Path(name).glob("*.gguf"), default=None)
        remedy = (
            f"one GGUF file, such as {gguf_file}" if gguf_file else "the folder that save_pretrained wrote"
        )
        raise InputError(f"{name} has no config.json. Give {remedy}.")
    with loading(name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    return config


def auto_class(config: PreTrainedConfig) -> Any:
    """Return the `AutoModel` class that loads this config as a model that generates text."""
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    kind = type(config)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM
