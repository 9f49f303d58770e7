"""Chooses a runner. Each must first reproduce the logits of the model's own uncached forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.config import RunnerName
from counterpoint.errors import InputError, first_line
from counterpoint.runners.base import Feed, Runner
from counterpoint.runners.transformers.base import TransformersRunner, input_device
from counterpoint.runners.transformers.fused import FUSED_FAMILIES, can_fuse
from counterpoint.runners.transformers.hybrid import STATEFUL_LAYER_TYPES, HybridRunner
from counterpoint.runners.transformers.packed import FusedRunner, PackedRunner
from counterpoint.runners.transformers.paged import PagedRunner, paging_obstacle
from counterpoint.runners.transformers.stock import Reuse, StockRunner

# A short probe cannot see a window that a family puts only into its mask. So a family is listed only once
# its tests pass with prompts longer than any window.
PACKED_FAMILIES = frozenset(
    {
        *(
            "cohere",
            "gemma",
            "gemma2",
            "gemma3_text",
            "gemma4_text",
            "gemma4_unified_text",
            "glm4",
            "glm4_moe",
        ),
        *("gpt2", "gpt_neox", "gpt_oss", "granite", "granitemoehybrid", "lfm2", "lfm2_moe", "llama"),
        *("llama4_text", "ministral3", "mistral", "mixtral", "nemotron_h", "olmo2", "olmo3", "opt", "phi"),
        *("phi3", "qwen2", "qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next"),
        *("qwen3_vl_moe_text", "qwen3_vl_text", "smollm3", "starcoder2"),
    }
)
STATELESS_LAYER_TYPES = frozenset({"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"})
PROBE_CHUNKS = (4, 3, 1)
PROBE_LENGTH = sum(PROBE_CHUNKS)


@torch.inference_mode()
def choose_runner(
    module: PreTrainedModel, wanted: RunnerName, sample: Sequence[int], *, plain_weights: bool
) -> Runner:
    """Return the `wanted` runner, or for `auto` the fastest one that passes its self-test.

    `sample` is a few tokens of ordinary text. `plain_weights` says that the model is ours to rearrange, and
    that its layers are ordinary linear ones.
    """
    tokens = [sample[index % len(sample)] for index in range(2 * PROBE_LENGTH)]
    texts = [tokens[:PROBE_LENGTH], tokens[: PROBE_LENGTH - 1 : -1]]
    try:
        expected = [_uncached_logits(module, text) for text in texts]
    except Exception as error:
        raise InputError(
            f"{type(module).__name__} does not run on text alone: {first_line(error)}. Use a language model."
        ) from error

    obstacle = "it was asked for" if wanted == "stock" else _packing_obstacle(module)
    fuses = plain_weights and obstacle is None and can_fuse(module)
    if wanted == "paged":
        return _paged(module, fuses, texts, expected)
    if fuses:
        fused = FusedRunner(module)
        if _probe(fused, texts, expected) is None:
            fused.reason = (
                f"{_family(module)} is a supported family, and the fused pass matched its logits at load"
            )
            return fused
    if obstacle is None:
        packed = HybridRunner(module) if _layer_types(module) & STATEFUL_LAYER_TYPES else PackedRunner(module)
        obstacle = _probe(packed, texts, expected)
        if obstacle is None:
            packed.reason = f"{_family(module)} is a supported family, and the logits matched at load"
            return packed
        obstacle = f"on the packed runner {obstacle}"
    if wanted == "packed":
        raise InputError(f"The packed runner cannot take this model: {obstacle}. Use runner auto or stock.")
    return _stock(module, obstacle, texts, expected)


def _stock(module: PreTrainedModel, why: str, texts: list[list[int]], expected: list[Tensor]) -> Runner:
    """The stock runner, with the most use of the model's cache that gives the right logits."""
    for reuse in Reuse:
        if reuse is Reuse.CHUNKS and _chunks_unproven(module):
            continue
        stock = StockRunner(module, reuse)
        failure = _probe(stock, texts, expected)
        if failure is None:
            stock.reason = f"{why}; the model runs with {reuse.value}"
            return stock
    raise InputError(
        f"{type(module).__name__} cannot write text from left to right: given a text in parts, {failure}. "
        "Use a causal language model, in float32 or bfloat16."
    )


def _paged(module: PreTrainedModel, fuses: bool, texts: list[list[int]], expected: list[Tensor]) -> Runner:
    families = ", ".join(sorted(FUSED_FAMILIES))
    unsupported = f"it takes only {families}, unquantised, loaded by name onto one device"
    obstacle = paging_obstacle(module) if fuses else unsupported
    if obstacle is None:
        paged = PagedRunner(module)
        obstacle = _probe(paged, texts, expected)
        if obstacle is None:
            paged.reason = "it was asked for, and the logits matched at load"
            return paged
    raise InputError(f"The paged runner cannot take this model: {obstacle}. Use runner auto.")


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
    return selective or (recurrent and not _exact(module)) or config.model_type == "moshi"


def _exact(module: PreTrainedModel) -> bool:
    return module.dtype == torch.float32 and not getattr(module, "is_quantized", False)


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


def _uncached_logits(module: PreTrainedModel, text: list[int]) -> Tensor:
    ids = torch.tensor([text], device=input_device(module))
    decoder = {"decoder_input_ids": ids} if module.config.is_encoder_decoder else {}
    logits: Tensor = module(input_ids=ids, **decoder, use_cache=False, return_dict=True).logits[0]
    return logits


def _probe(runner: TransformersRunner, texts: list[list[int]], expected: list[Tensor]) -> str | None:
    """Return how the runner fails to give the `expected` logits, or `None` if it gives them.

    Two texts are fed in turns, which also shows up state that a model keeps outside its cache.
    """
    try:
        runner.prepare_self_test()
        caches = [runner.new_cache(text) for text in texts]
        steps = []
        for size in PROBE_CHUNKS:
            feeds = []
            for cache, text in zip(caches, texts, strict=True):
                cache.reserve(len(text))
                feeds.append(Feed(cache, text[cache.length : cache.length + size], logits=size))
            steps.append([output.logits for output in runner.run(feeds)])
        found = torch.cat([logits for text in zip(*steps, strict=True) for logits in text])
    except Exception as error:
        return f"it raised {type(error).__name__}: {first_line(error)}"
    error_share = _relative_error(found, torch.cat(expected))
    if not error_share <= (1e-3 if _exact(runner.module) else 0.1):
        return f"its logits were off by {error_share:.1%}"
    runner.finish_self_test()
    return None


def _relative_error(found: Tensor, expected: Tensor) -> float:
    # Some heads set unused rows to the lowest float, which would swamp the norm.
    found, expected = (logits.float().log_softmax(-1).clamp_min(-100) for logits in (found, expected))
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return float((found - expected).norm() / spread.clamp_min(1e-6))
