"""Chooses a runner. Each must first pass its self-test."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from counterpoint.config import RunnerName
from counterpoint.errors import InputError, first_line, warn
from counterpoint.runners.base import Runner
from counterpoint.runners.transformers.attention_flash import PAGE_TOKENS, FlashAttention, flash_obstacle
from counterpoint.runners.transformers.attention_gathered import GatheredAttention
from counterpoint.runners.transformers.attention_in_place import InPlaceAttention
from counterpoint.runners.transformers.base import input_device
from counterpoint.runners.transformers.fused import can_fuse
from counterpoint.runners.transformers.graphs import GraphRunner
from counterpoint.runners.transformers.hybrid import STATEFUL_LAYER_TYPES, HybridRunner
from counterpoint.runners.transformers.latent import latent_layers
from counterpoint.runners.transformers.packed import FusedRunner, PackedRunner
from counterpoint.runners.transformers.self_test import SelfTest, is_exact
from counterpoint.runners.transformers.stock import Reuse, StockRunner

# A short probe cannot see a window that a family puts only into its mask. So a family is listed only once
# its tests pass with prompts longer than any window.
PACKED_FAMILIES = frozenset(
    {
        *("cohere", "gemma", "gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"),
        *("glm4", "glm4_moe"),
        *("gpt2", "gpt_neox", "gpt_oss", "granite", "granitemoehybrid", "lfm2", "lfm2_moe", "llama"),
        *("llama4_text", "ministral3", "mistral", "mixtral", "nemotron_h", "olmo2", "olmo3", "opt", "phi"),
        *("phi3", "qwen2", "qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next"),
        *("qwen3_vl_moe_text", "qwen3_vl_text", "smollm3", "starcoder2"),
        # With latent attention:
        *("axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_linear", "minicpm3"),
        *("mistral4", "youtu"),
    }
)
STATELESS_LAYER_TYPES = frozenset({"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"})
PROBE_CHUNKS = (4, 3, 1)
FLASH_DEVICES = ("cuda",)


@torch.inference_mode()
def choose_runner(
    module: PreTrainedModel, wanted: RunnerName, sample: Sequence[int], *, plain_weights: bool
) -> Runner:
    """Return the `wanted` runner, or for `auto` the fastest one that passes its self-test.

    `sample` is a few tokens of ordinary text. `plain_weights` says that the model is ours to rearrange, and
    that its layers are ordinary linear ones.
    """
    try:
        test = SelfTest(module, sample, PROBE_CHUNKS)
    except Exception as error:
        raise InputError(
            f"{type(module).__name__} does not run on text alone: {first_line(error)}. Use a language model."
        ) from error

    obstacle = "it was asked for" if wanted == "stock" else _packing_obstacle(module)
    fuses = plain_weights and obstacle is None and can_fuse(module)
    unfit = refusal = None
    if wanted == "paged" or (wanted == "auto" and input_device(module).type in FLASH_DEVICES):
        unfit = obstacle or paged_obstacle(module)
        if unfit is None:
            paged = GraphRunner(module) if fuses else _packed_kind(module)(module, FlashAttention)
            refusal = _flash_failure(paged, sample)
            if refusal is None:
                paged.reason = f"{_family(module)} is a supported family, and FlashAttention matched at load"
                return paged
        if wanted == "paged":
            raise InputError(f"The paged runner cannot take this model: {unfit or refusal}. Use runner auto.")
    if refusal:
        warn(f"FlashAttention failed its test at load, so slower attention is used: {refusal}.")

    why_not_paged = f"; the paged runner is not used, as {unfit or refusal}" if unfit or refusal else ""
    on_cpu = input_device(module).type == "cpu"
    attention = InPlaceAttention if on_cpu else GatheredAttention
    failures: list[str] = []
    if fuses:
        fused = FusedRunner(module, attention)
        failure = test.failure(fused)
        if failure is None:
            fused.reason = (
                f"{_family(module)} is a supported family, and the fused pass matched its logits at load"
                + why_not_paged
            )
            return fused
        failures.append(f"on the fused pass {failure}")
    if obstacle is None:
        packed = _packed_kind(module)(module, attention)
        failure = test.failure(packed)
        if failure is None:
            matched = f"{_family(module)} is a supported family, and the logits matched at load"
            packed.reason = "; ".join([matched, *failures]) + why_not_paged
            _warn_of(failures, "the model's own forward pass")
            return packed
        failures.append(f"on the packed runner {failure}")
        obstacle = "; ".join(failures)
    if wanted == "packed":
        raise InputError(f"The packed runner cannot take this model: {obstacle}. Use runner auto or stock.")
    stock = _stock(module, obstacle, test)
    _warn_of(failures, "the stock runner")
    return stock


def paged_obstacle(module: PreTrainedModel) -> str | None:
    """Return why the paged runner is not even tried on this model of a packed family, or `None` if it is."""
    if latent_layers(module):
        return "its kernel cannot read the cache of latent attention"
    return flash_obstacle(module)


def _warn_of(failures: Sequence[str], replacement: str) -> None:
    if failures:
        warn(f"A faster path failed its test at load, so {replacement} is used: {'; '.join(failures)}.")


def _packed_kind(module: PreTrainedModel) -> type[PackedRunner]:
    return HybridRunner if _layer_types(module) & STATEFUL_LAYER_TYPES else PackedRunner


def _flash_failure(runner: PackedRunner, sample: Sequence[int]) -> str | None:
    """The texts run from one page onto the next, and their last step replays a graph on new inputs."""
    try:
        test = SelfTest(runner.module, sample, (PAGE_TOKENS - 2, 3, 1, 1))
    except Exception as error:
        return f"the model's own pass raised {type(error).__name__}: {first_line(error)}"
    return test.failure(runner)


def _stock(module: PreTrainedModel, why: str, test: SelfTest) -> Runner:
    """The stock runner, with the most use of the model's cache that gives the right logits."""
    for reuse in Reuse:
        if reuse is Reuse.CHUNKS and _chunks_unproven(module):
            continue
        stock = StockRunner(module, reuse)
        failure = test.failure(stock)
        if failure is None:
            stock.reason = f"{why}; the model runs with {reuse.value}"
            return stock
    raise InputError(
        f"{type(module).__name__} cannot write text from left to right: given a text in parts, {failure}. "
        "Use a causal language model, in float32 or bfloat16."
    )


def _chunks_unproven(module: PreTrainedModel) -> bool:
    """Whether feeding a cache several tokens could go wrong in a way that the probe cannot see.

    Such a model gets its prompt whole and then single tokens, exactly as in transformers' `generate`.
    """
    config = module.config.get_text_config(decoder=True)
    # These choose which keys to keep only once the text is longer than any probe.
    selective = any(getattr(config, name, None) for name in ("index_topk", "keep_window_size"))
    # Some recurrent layers restart on a chunk, and rounding in half precision can hide that.
    unusual = _layer_types(module) - STATELESS_LAYER_TYPES
    recurrent = bool(unusual or getattr(module, "_is_stateful", False))
    return selective or (recurrent and not is_exact(module)) or config.model_type == "moshi"


def _family(module: PreTrainedModel) -> str:
    return str(module.config.get_text_config(decoder=True).model_type)


def _layer_types(module: PreTrainedModel) -> set[str]:
    return set(getattr(module.config.get_text_config(decoder=True), "layer_types", None) or ())


def _packing_obstacle(module: PreTrainedModel) -> str | None:
    if module.config.is_encoder_decoder:
        return "the model has an encoder"
    others = _layer_types(module) - STATELESS_LAYER_TYPES - STATEFUL_LAYER_TYPES
    if others:
        return f"the model has {', '.join(sorted(others))} layers"
    if _family(module) not in PACKED_FAMILIES or not type(module).__module__.startswith("transformers."):
        return f"the packed runner is not tested with {type(module).__name__}"
    return None
