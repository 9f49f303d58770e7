"""Turns a hub id or a folder into a transformers model and its tokenizer."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from counterpoint.errors import InputError
from counterpoint.models.hub import auto_class, find_file, loading, read_config, read_json
from counterpoint.models.hub_kernels import check_needs_no_kernel
from counterpoint.models.peft_folder import attach_adapter, is_for_multimodal_model, peft_base, read_adapter

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class LoadSettings:
    """The arguments of `LLM` that say which weights to load, in what type, and onto which device."""

    revision: str | None = None
    dtype: str | torch.dtype | None = None
    device: str | torch.device | None = None
    device_map: str | dict[str, Any] | None = None
    trust_remote_code: bool = False


def load_model(name: str, settings: LoadSettings, *, multimodal: bool = False) -> PreTrainedModel:
    """Load a model by folder or hub id. A PEFT adapter is loaded onto its base.

    `multimodal` asks for the whole of a checkpoint whose text part could be loaded alone.
    """
    placement = _placement(settings)
    dtype = choose_dtype(settings.dtype, placement)
    base = peft_base(name, settings.revision)
    if base:
        tokens = len(load_tokenizer(name, settings)) if _has_tokenizer(name, settings) else 0
        stored = read_adapter(name, settings.revision)
        base_settings = replace(settings, revision=base.revision)
        base_model = load_model(base.name, base_settings, multimodal=is_for_multimodal_model(stored))
        return attach_adapter(base_model, name, settings.revision, stored, tokens)
    config = read_config(name, settings.revision, settings.trust_remote_code)
    # Older releases of transformers default to a kernel that drops the cap without a word.
    capped = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None) is not None
    whole = multimodal and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto: Any = AutoModelForImageTextToText if whole else auto_class(config)
    with loading(name):
        module, report = auto.from_pretrained(
            name,
            revision=settings.revision,
            dtype=dtype,
            device_map=None if placement == "cpu" else placement,
            trust_remote_code=settings.trust_remote_code,
            attn_implementation="eager" if capped else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # transformers fills such weights with random numbers and carries on.
    mismatched = [key for key, *_ in report["mismatched_keys"]]
    absent = sorted([*report["missing_keys"], *mismatched])
    if absent:
        raise InputError(
            f"{name} is not a whole {type(module).__name__}: {len(absent)} weights, such as {absent[0]}, "
            "are missing or of the wrong shape. Use the checkpoint of a model that generates text."
        )
    assert isinstance(module, PreTrainedModel)
    check_needs_no_kernel(name, module.config)
    return module


def load_tokenizer(name: str, settings: LoadSettings) -> PreTrainedTokenizerBase:
    """Load a model's tokenizer and chat template. A PEFT adapter that has none takes its base's."""
    tokenizer: PreTrainedTokenizerBase
    base = peft_base(name, settings.revision)
    if base and not _has_tokenizer(name, settings):
        tokenizer = load_tokenizer(base.name, replace(settings, revision=base.revision))
        tokenizer.chat_template = _separate_chat_template(name, settings.revision) or tokenizer.chat_template
        return tokenizer
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(
            name,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            # mistral-common's tokenizer has no chat template, and cannot read a control token from text.
            mistral_format=False,
        )
    if not tokenizer.chat_template:
        tokenizer.chat_template = _separate_chat_template(name, settings.revision)
    if base and not tokenizer.chat_template:
        # Saving a tokenizer with an adapter leaves out a template that the base keeps in a file apart.
        tokenizer.chat_template = _separate_chat_template(*base)
    return tokenizer


def check_tokenizer(tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse a tokenizer that the user loaded, if prompts cannot be written with it."""
    if type(tokenizer).__name__ == "MistralCommonBackend":
        raise InputError(
            "This tokenizer is mistral-common's, which has no chat template and cannot read control tokens "
            "from text. Load it with AutoTokenizer.from_pretrained(name, mistral_format=False)."
        )


def _has_tokenizer(name: str, settings: LoadSettings) -> bool:
    return find_file(name, "tokenizer_config.json", settings.revision) is not None


def _separate_chat_template(name: str, revision: str | None) -> str | None:
    """A template outside the tokenizer's config. Multimodal models keep theirs with the processor."""
    jinja = find_file(name, "chat_template.jinja", revision)
    if jinja:
        with loading(name):
            return jinja.read_text(encoding="utf-8-sig")
    for file in ("chat_template.json", "processor_config.json"):
        contents = read_json(name, file, revision)
        if contents and contents.get("chat_template"):
            return str(contents["chat_template"])
    return None


def _placement(settings: LoadSettings) -> str | dict[str, Any]:
    if settings.device_map is None:
        return choose_device(settings.device)
    if settings.device is not None:
        raise InputError("Give device or device_map, not both.")
    if isinstance(settings.device_map, dict) or settings.device_map in DEVICE_MAPS:
        return settings.device_map
    return choose_device(settings.device_map, f", or a device map: {', '.join(DEVICE_MAPS)}")


def choose_device(wanted: str | torch.device | None, alternatives: str = "") -> str:
    """Return the `wanted` device if it exists, or by default the accelerator, or else the CPU.

    `alternatives` is added to the message that lists the devices.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if wanted is None or wanted == "auto":
        return str(accelerator or "cpu")
    present = ["cpu"]
    if accelerator:
        present.append(str(accelerator))
        present += [f"{accelerator}:{index}" for index in range(torch.accelerator.device_count())]
    if str(wanted) not in present:
        raise InputError(f"There is no device {str(wanted)!r} here. Use {', '.join(present)}{alternatives}.")
    return str(wanted)


def choose_dtype(wanted: str | torch.dtype | None, placement: str | dict[str, Any]) -> str | torch.dtype:
    """Return the `wanted` dtype. The default is float32 on a CPU, and elsewhere `auto`, the checkpoint's."""
    if wanted is None or wanted == "auto":
        places = set(map(str, placement.values())) if isinstance(placement, dict) else {placement}
        on_cpu = places <= {"cpu", "disk"} or not torch.accelerator.is_available()
        return torch.float32 if on_cpu else "auto"
    dtype = DTYPES.get(str(wanted).removeprefix("torch."))
    if dtype is None:
        raise InputError(f"Unknown dtype {wanted!r}. Use auto, {', '.join(DTYPES)}.")
    return dtype
