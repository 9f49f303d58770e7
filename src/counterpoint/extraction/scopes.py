"""Which matrices each scope covers."""

import re

from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.errors import InputError
from counterpoint.methods.base import Scope
from counterpoint.models.matrices import in_text_layer, linear_layers

_FEED_FORWARD = re.compile(r"\.(\w*mlp\w*|feed_?forward|ffn|fc[12])(\.|$)")
_QUERY_OR_VALUE = re.compile(r"\.[qv]_proj$")
# Fused attention matrices, by how they lay out queries, keys and values.
_IN_BLOCKS = {"gpt2": "c_attn", "phi3": "qkv_proj"}
_BY_HEAD = {"gpt_neox": "query_key_value", "bloom": "query_key_value"}


def layers_in_scope(module: PreTrainedModel, scope: Scope, name: str) -> list[str]:
    """Return the names of the linear layers in `scope`. `name` is the model's, for a refusal."""
    layers = list(linear_layers(module))
    if scope == "qv":
        fused = (_IN_BLOCKS | _BY_HEAD).get(module.config.model_type)
        layers = [layer for layer in layers if _QUERY_OR_VALUE.search(layer) or layer.endswith(f".{fused}")]
        if not any(layer.endswith((".v_proj", f".{fused}")) for layer in layers):
            layers = []
    else:
        experts = [key for key, _ in module.named_parameters() if in_text_layer(key) and ".experts." in key]
        if experts:
            raise InputError(
                f"{name} is a mixture of experts ({experts[0]}), whose matrices an adapter cannot follow "
                "token by token. Use scope qv, or lgcd:base=MODEL,rank=full."
            )
        if scope == "ffn":
            layers = [layer for layer in layers if _FEED_FORWARD.search(layer)]
    if not layers:
        raise InputError(
            f"No matrices of scope {scope} were recognised in {name} ({type(module).__name__}). "
            "Use scope all, or lgcd:base=MODEL,rank=full."
        )
    return layers


def clear_keys(module: PreTrainedModel, layer: str, difference: Tensor) -> None:
    """Zero the keys' rows of a fused attention matrix [outputs, inputs], which scope `qv` leaves out."""
    config = module.config
    if _QUERY_OR_VALUE.search(layer):
        return
    heads = config.num_attention_heads
    if config.model_type in _BY_HEAD:
        difference.unflatten(0, (heads, 3, -1))[:, 1] = 0
    else:
        key_heads = getattr(config, "num_key_value_heads", heads)
        difference.unflatten(0, (heads + 2 * key_heads, -1))[heads : heads + key_heads] = 0
