"""The model that vLLM holds, as the client knows it, and the adapters that vLLM runs as LoRAs."""

import zlib
from functools import cached_property
from pathlib import Path

import torch
from transformers import GenerationConfig

from counterpoint.backends.vllm.engine import VllmEngine
from counterpoint.errors import InputError, first_line
from counterpoint.extraction.checkpoint import Checkpoint
from counterpoint.models.adapter_folder import WEIGHTS, AdapterRecord, read_factors
from counterpoint.models.hub import auto_class, find_file, loading, read_config
from counterpoint.models.info import ModelInfo, Origin
from counterpoint.models.loading import LoadSettings, load_tokenizer
from counterpoint.planning.store import Library
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.runners.transformers.adapter import Adapter
from counterpoint.scale.vllm.messages import Lora

# Above the small numbers that `vllm serve` gives its own adapters, and within 31 bits.
FIRST_LORA_NUMBER = 2**30


class WeightlessCard(ModelInfo):
    def __init__(self, origin: Origin, tokenizer: Origin, window: int, trust_remote_code: bool) -> None:
        name, revision = origin.name, origin.revision
        config = read_config(name, revision, trust_remote_code)
        with loading(name), torch.device("meta"):
            module = auto_class(config).from_config(config, trust_remote_code=trust_remote_code)
            if find_file(name, "generation_config.json", revision):
                module.generation_config = GenerationConfig.from_pretrained(name, revision=revision or "main")
        settings = LoadSettings(tokenizer.revision, trust_remote_code=trust_remote_code)
        super().__init__(module, load_tokenizer(tokenizer.name, settings), origin, None)
        self.window = window
        self._source = name, revision, trust_remote_code

    @cached_property
    def digests(self) -> dict[str, str] | None:  # type: ignore[override]
        return None if self.quantised else Checkpoint(*self._source).digests()


class VllmLibrary(Library[ModelInfo, Lora]):
    def __init__(self, main: ModelInfo, trust_remote_code: bool, engine: VllmEngine) -> None:
        super().__init__(main, trust_remote_code)
        self._engine = engine

    def _other(self, name: str) -> tuple[ModelInfo, PromptBuilder]:
        raise InputError(f"vLLM runs one model, so it cannot also run {name}. Use the default backend.")

    def _without_served_adapter(self) -> Lora:
        raise InputError("On vLLM, lgcd needs an adapter. Write lgcd:adapter=DIR or lgcd:base=MODEL.")

    def _read_adapter(self, folder: Path, record: AdapterRecord) -> Lora:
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
        # vLLM may stop altogether on an adapter of the wrong shape.
        Adapter(self.main.module, read_factors(folder, record), folder)
        # vLLM's prefix cache knows a LoRA by its name, so a rewritten folder needs a new one.
        name = f"{folder.resolve()}@{(folder / WEIGHTS).stat().st_mtime_ns}"
        lora = Lora(name, FIRST_LORA_NUMBER + zlib.crc32(name.encode()) // 4, str(folder.resolve()))
        try:
            with self._engine.lock:
                self._engine.link.load(lora)
        except Exception as error:
            raise InputError(f"vLLM cannot load the adapter {folder}: {first_line(error)}") from error
        return lora
