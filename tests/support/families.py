"""The model families that are tested, each with the config of a tiny model.

To add a family, add a row. For the packed runner, name it in `selection.py` too. Running this file, as
`make reference` does, writes the table in docs/models.md.
"""

import re
from dataclasses import dataclass
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


@dataclass(frozen=True)
class Family:
    title: str
    path: str
    """The fused pass, the packed runner, its forms for latents and for hybrids, or the stock runner."""
    config: dict
    """Windows must be shorter than the tests' prompts."""
    scopes: str = "ffn qv all"
    """The scopes that `extract` takes."""
    model_type: str | None = None
    """Needed if it is not the row's key."""
    whole: dict | None = None
    """For a multimodal model, the rest of its config."""
    slow: bool = False
    """Whether only `make test-full` runs it."""

    @property
    def runner(self):
        return "stock" if self.path == "stock" else "packed"


SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 2048}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
WINDOW = {"sliding_window": 12}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
QWEN = LLAMA | MIXED | {"use_sliding_window": True}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4}
ROUTED = EXPERTS | {"n_routed_experts": 4}
GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048}

GEMMA_3 = LLAMA | MIXED | {"query_pre_attn_scalar": 6}
GEMMA_4 = LLAMA | MIXED | {"global_head_dim": 16, "pad_token_id": 3, "final_logit_softcapping": 30.0}
GEMMA_4_EDGE = GEMMA_4 | {
    "num_hidden_layers": 4,
    "layer_types": 2 * MIXED["layer_types"],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 300,
}
GEMMA_4_EXPERTS = GEMMA_4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
GRANITE_4 = LLAMA | {"shared_intermediate_size": 48, "num_local_experts": 0, "attention_multiplier": 0.2}
GRANITE_4 |= {"mamba_n_heads": 4}
GRANITE_4_DENSE = GRANITE_4 | {"layer_types": 2 * ["full_attention"], "position_embedding_type": "rope"}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
GRANITE_4_H = GRANITE_4 | RECURRENT | {"mamba_d_state": 4, "mamba_chunk_size": 8}
LFM_2 = LLAMA | {"layer_types": ["conv", "full_attention"]}
LLAMA_4 = LLAMA | {
    "intermediate_size_mlp": 48,
    "num_local_experts": 4,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 12,
    "floor_scale": 10,
}
MINISTRAL_3 = LLAMA | {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 128.0,
        "original_max_position_embeddings": 16,
        "llama_4_scaling_beta": 0.1,
    }
}
NEMOTRON_H = {name: LLAMA[name] for name in LLAMA if name != "num_hidden_layers"} | {
    "hybrid_override_pattern": "M*-",
    "mamba_num_heads": 4,
    "mamba_head_dim": 8,
    "ssm_state_size": 4,
    "n_groups": 2,
    "chunk_size": 8,
}
DELTA_NET = LLAMA | RECURRENT | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_EXPERTS = DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}
LATENT = SIZES | {"intermediate_size": 48, "num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
DEEPSEEK = LATENT | ROUTED | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MISTRAL_4 = DEEPSEEK | {"model_type": "mistral4"}
MISTRAL_4["rope_parameters"] = MINISTRAL_3["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0}
KIMI_LINEAR = LATENT | RECURRENT | QWEN_EXPERTS | {"linear_num_heads": 2, "linear_head_dim": 8}
MULTIMODAL_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"vision_config": VISION | {"image_size": 8, "patch_size": 4, "head_dim": 8}}
QWEN_VISION = {
    "vision_config": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "patch_size": 2}
    | {"out_hidden_size": 32, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
}

FAMILIES = {
    "gpt2": Family("GPT-2", "fused", GPT),
    "llama": Family("Llama 1 to 3", "fused", LLAMA | {"num_hidden_layers": 4}),
    "mistral": Family("Mistral", "fused", LLAMA | WINDOW),
    "qwen2": Family("Qwen2 and 2.5", "fused", QWEN),
    "qwen3": Family("Qwen3", "fused", QWEN),
    "cohere": Family("Cohere", "packed", LLAMA | {"logit_scale": 0.8}),
    "gemma": Family("Gemma", "packed", LLAMA),
    "gemma2": Family("Gemma 2", "packed", GEMMA_3 | {"attn_logit_softcapping": 1.0}),
    "gemma3_text": Family("Gemma 3", "packed", GEMMA_3),
    "gemma3": Family("Gemma 3", "packed", GEMMA_3, whole=PATCHES | {"mm_tokens_per_image": 4}, slow=True),
    "gemma4_text": Family("Gemma 4", "packed", GEMMA_4_EDGE),
    "gemma4_unified": Family("Gemma 4", "packed", GEMMA_4, whole={}, slow=True),
    "gemma4": Family("Gemma 4 with experts", "packed", GEMMA_4_EXPERTS, "qv", whole={}, slow=True),
    "glm4": Family("GLM-4", "packed", LLAMA, slow=True),
    "glm4_moe": Family("GLM-4.5", "packed", LLAMA | ROUTED | {"use_qk_norm": True}, "qv", slow=True),
    "gpt_neox": Family("GPT-NeoX", "packed", SIZES | {"intermediate_size": 48}),
    "gpt_oss": Family(
        "gpt-oss", "packed", LLAMA | MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}, "qv"
    ),
    "granite": Family("Granite 3", "packed", LLAMA | {"logits_scaling": 1.5, "attention_multiplier": 0.2}),
    "granitemoehybrid": Family("Granite 4", "packed", GRANITE_4_DENSE, slow=True),
    "llama4_text": Family("Llama 4", "packed", LLAMA_4, "qv"),
    "ministral3": Family("Ministral 3", "packed", MINISTRAL_3, slow=True),
    "mistral3": Family(
        "Ministral 3", "packed", MINISTRAL_3 | {"model_type": "ministral3"}, whole=PATCHES, slow=True
    ),
    "mixtral": Family("Mixtral", "packed", LLAMA | WINDOW | {"num_local_experts": 4}, "qv"),
    "olmo2": Family("OLMo 2", "packed", LLAMA),
    "olmo3": Family("OLMo 3", "packed", LLAMA | MIXED, slow=True),
    "opt": Family("OPT", "packed", SIZES | {"ffn_dim": 48}),
    "phi": Family("Phi", "packed", LLAMA),
    "phi3": Family("Phi-3 and 4", "packed", LLAMA | WINDOW),
    "qwen3_moe": Family(
        "Qwen3-MoE", "packed", LLAMA | WINDOW | QWEN_EXPERTS | {"use_sliding_window": True}, "qv"
    ),
    "qwen3_vl": Family("Qwen3-VL", "packed", LLAMA | MULTIMODAL_ROPE, whole=QWEN_VISION, slow=True),
    "qwen3_vl_moe": Family(
        "Qwen3-VL-MoE", "packed", LLAMA | MULTIMODAL_ROPE | QWEN_EXPERTS, "qv", whole=QWEN_VISION, slow=True
    ),
    "smollm3": Family("SmolLM3", "packed", QWEN | {"no_rope_layers": [0, 1]}),
    "starcoder2": Family("StarCoder2", "packed", LLAMA | WINDOW),
    "axk1": Family("A.X K1", "latent", DEEPSEEK, "", slow=True),
    "deepseek_v2": Family("DeepSeek-V2", "latent", DEEPSEEK | {"q_lora_rank": None}, "", slow=True),
    "deepseek_v3": Family("DeepSeek-V3 and R1", "latent", DEEPSEEK, ""),
    "glm4_moe_lite": Family("GLM-4.7-Flash", "latent", LATENT | ROUTED, "", slow=True),
    "mistral4": Family("Mistral Small 4", "latent", MISTRAL_4, "", "mistral3", PATCHES, slow=True),
    "minicpm3": Family("MiniCPM3", "latent", LATENT | {"dim_model_base": 16}, "ffn all", slow=True),
    "youtu": Family("Youtu-LLM", "latent", LATENT, "ffn all", slow=True),
    "granite_h": Family("Granite 4 H", "hybrid", GRANITE_4_H, model_type="granitemoehybrid", slow=True),
    "lfm2": Family("LFM2", "hybrid", LFM_2 | {"block_auto_adjust_ff_dim": False}),
    "lfm2_moe": Family("LFM2-MoE", "hybrid", LFM_2 | QWEN_EXPERTS | {"num_dense_layers": 1}, "qv", slow=True),
    "nemotron_h": Family("Nemotron-H", "hybrid", NEMOTRON_H, "qv all", slow=True),
    "qwen3_5": Family("Qwen3.5", "hybrid", DELTA_NET, whole=QWEN_VISION, slow=True),
    "qwen3_5_moe": Family("Qwen3.5-MoE", "hybrid", DELTA_EXPERTS, "qv", whole=QWEN_VISION, slow=True),
    "qwen3_next": Family("Qwen3-Next", "hybrid", DELTA_EXPERTS, "qv", slow=True),
    "kimi_linear": Family("Kimi Linear", "hybrid", KIMI_LINEAR, "qv", slow=True),
    "bloom": Family("BLOOM", "stock", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "falcon": Family("Falcon", "stock", SIZES, "ffn all"),
    "jamba": Family(
        "Jamba",
        "stock",
        LLAMA
        | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    ),
    "mamba": Family("Mamba", "stock", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}, "all"),
    "openai-gpt": Family("GPT-1", "stock", GPT | {"n_positions": 512}, "ffn all"),
    "qwen2_moe": Family(
        "Qwen2-MoE", "stock", QWEN | QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}, "qv"
    ),
}


def table():
    """One line for the families that have a runner and scopes in common."""
    titles = {}
    for family in FAMILIES.values():
        titles.setdefault((family.path, family.scopes), {})[family.title] = None
    lines = ["| Family | Runner | Scopes of `extract` |", "| --- | --- | --- |"]
    for (path, scopes), names in titles.items():
        listed = ", ".join(f"`{scope}`" for scope in scopes.split())
        runner = path if path in ("packed", "stock") else f"packed, {path}"
        lines.append(f"| {', '.join(names)} | {runner} | {listed or 'None'} |")
    return "\n".join(lines) + "\n"


def page():
    """docs/models.md with today's table."""
    text, count = re.subn(r"\| Family \| Runner \|(.*\|\n)+", table(), PAGE.read_text(encoding="utf-8"))
    assert count == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
