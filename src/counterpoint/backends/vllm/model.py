"""The model that vLLM holds, as the client knows it, and the adapters that vLLM runs as LoRAs."""

import zlib
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import torch
from transformers import GenerationConfig

from counterpoint.backends.vllm.engine import VllmEngine
from counterpoint.errors import InputError, first_line
from counterpoint.extraction.cache import ExtractionCache
from counterpoint.extraction.checkpoint import Checkpoint
from counterpoint.methods.base import ExtractedFrom
from counterpoint.models.adapter_folder import WEIGHTS, AdapterRecord, read_factors
from counterpoint.models.base import Model
from counterpoint.models.describe import describe_model
from counterpoint.models.hub import auto_class, find_file, loading, locate, read_config
from counterpoint.models.info import Origin
from counterpoint.models.loading import LoadSettings, load_tokenizer
from counterpoint.runners.transformers.adapter import Adapter
from counterpoint.scale.vllm.messages import Lora

# Above the small numbers that `vllm serve` gives its own adapters, and within 31 bits.
FIRST_LORA_NUMBER = 2**30


class VllmModel(Model):
    """Knows the model from its config files. Its weights are read only to check or extract an adapter."""

    def __init__(self, engine: VllmEngine) -> None:
        served = engine.link.config.model_config
        name, revision, trusted = locate(served.model), served.revision, served.trust_remote_code
        self.tokenizer_origin = Origin(locate(served.tokenizer), served.tokenizer_revision)
        settings = LoadSettings(self.tokenizer_origin.revision, trust_remote_code=trusted)
        tokenizer = load_tokenizer(self.tokenizer_origin.name, settings)
        generation = None
        if find_file(name, "generation_config.json", revision):
            with loading(name):
                generation = GenerationConfig.from_pretrained(name, revision=revision or "main")
        info = describe_model(name, read_config(name, revision, trusted), generation, tokenizer)
        super().__init__(replace(info, window=served.max_model_len), tokenizer)
        self.trust_remote_code: bool = trusted
        self._revision = revision
        self._engine = engine
        self._extractions = ExtractionCache(name, revision, None, trusted)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.info.name, self._revision, self.trust_remote_code)

    @cached_property
    def _digests(self) -> dict[str, str] | None:
        return None if self.info.quantised else self._checkpoint.digests()

    def digests(self, layers: Collection[str]) -> dict[str, str] | None:
        """A fingerprint of each matrix in the checkpoint, or `None` if it is quantised."""
        return self._digests

    def extract_adapter(self, wanted: ExtractedFrom) -> Path:
        """The folder of the adapter towards a base, extracted from the two checkpoints on first use."""
        return self._extractions.folder(wanted, self._digests)

    def without_served_adapter(self) -> NoReturn:
        """Always raises, because vLLM is never given a PEFT adapter as its model."""
        raise InputError("On vLLM, lgcd needs an adapter. Write lgcd:adapter=DIR or lgcd:base=MODEL.")

    def load_adapter(self, folder: Path, record: AdapterRecord) -> Lora:
        """Checks the adapter against vLLM's limits, and has vLLM load it as a LoRA."""
        settings = self._engine.link.config.lora_config
        if settings is None:
            raise InputError('An adapter runs as a LoRA on vLLM. Pass engine_args={"enable_lora": True}.')
        if record.rank > settings.max_lora_rank:
            raise InputError(
                f"The adapter {folder} has rank {record.rank}, and vLLM's max_lora_rank is "
                f"{settings.max_lora_rank}. Raise that engine argument."
            )
        if settings.target_modules:
            raise InputError("vLLM's lora_target_modules would drop part of the adapter. Leave it out.")
        self._check_shapes(folder, record)
        # vLLM's prefix cache knows a LoRA by its name, so a rewritten folder needs a new one.
        name = f"{folder.resolve()}@{(folder / WEIGHTS).stat().st_mtime_ns}"
        lora = Lora(name, FIRST_LORA_NUMBER + zlib.crc32(name.encode()) // 4, str(folder.resolve()))
        try:
            with self._engine.lock:
                self._engine.link.load(lora)
        except Exception as error:
            raise InputError(f"vLLM cannot load the adapter {folder}: {first_line(error)}") from error
        return lora

    def _check_shapes(self, folder: Path, record: AdapterRecord) -> None:
        """Fits the adapter to a model with no weights, because vLLM may stop altogether on a wrong shape."""
        config = read_config(self.info.name, self._revision, self.trust_remote_code)
        with loading(self.info.name), torch.device("meta"):
            outline = auto_class(config).from_config(config, trust_remote_code=self.trust_remote_code)
        Adapter(outline, read_factors(folder, record), folder)
