"""A lean forward pass for the commonest families, with fused projections and few calls for each layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from counterpoint.runners.transformers.adapter import Adapter
from counterpoint.runners.transformers.attention import Attention, AttentionLayer
from counterpoint.runners.transformers.linear import Layout, give_up_weight, weight_and_bias

FUSED_FAMILIES = frozenset({"gpt2", "llama", "mistral", "qwen2", "qwen3"})

Function = Callable[[Tensor], Tensor]
AdaptedRows = Sequence[tuple[Adapter, slice]]
"""Each adapter of a pass, with the tokens that it applies to."""


@dataclass(frozen=True)
class Trim:
    """The rows whose logits are wanted. In the last layer, the others need only their keys and values."""

    rows: Tensor
    adapted: AdaptedRows


class Projection:
    """Linear layers with one input, computed as one."""

    def __init__(self, *layers: nn.Module) -> None:
        self._layers = layers
        self._widths = [len(weight_and_bias(layer)[0]) for layer in layers]
        self._multiply: Function = lambda inputs: torch.cat([layer(inputs) for layer in layers], dim=-1)

    def fuse(self, layout: Layout) -> None:
        """Join the weights into one matrix in `layout`. The model's own forward pass then no longer works."""
        weights, biases = zip(*map(weight_and_bias, self._layers), strict=True)
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        fused = layout(weight, None if biases[0] is None else torch.cat(biases))
        self._multiply = fused.forward
        for layer in self._layers:
            give_up_weight(layer, fused)

    def __call__(self, inputs: Tensor, adapted: AdaptedRows) -> Tensor:
        """Return the layers' outputs side by side, with each adapter added to its tokens."""
        outputs = self._multiply(inputs)
        for adapter, rows in adapted:
            if adapter.covers(self._layers):
                adapted_inputs = inputs[rows]
                for layer, part in zip(self._layers, outputs[rows].split(self._widths, -1), strict=True):
                    adapter.add(layer, adapted_inputs, part)
        return outputs


@dataclass(frozen=True)
class DecoderLayer:
    """The parts of one transformer layer, in a form that is the same for every fused family."""

    attention_norm: Function
    qkv: Projection
    output: Projection
    feed_forward_norm: Function
    up: Projection
    activation: Function
    down: Projection
    scale: float
    window: int | None = None
    head_norms: tuple[Function, Function] | None = None


def can_fuse(module: PreTrainedModel) -> bool:
    """Return whether `FusedDecoder` can run this model."""
    # A model that accelerate has spread over devices moves its tensors in hooks, which this pass skips.
    hooked = any(hasattr(child, "_hf_hook") for child in module.modules())
    return module.config.model_type in FUSED_FAMILIES and not hooked


class FusedDecoder:
    """The forward pass of `module`, written out for tokens of many branches in one row."""

    def __init__(self, module: PreTrainedModel) -> None:
        self._module = module
        body: Any = module.base_model
        self._body = body
        config = module.config
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = getattr(config, "num_key_value_heads", self.heads)
        self.head_size: int = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        self._rotary = config.model_type != "gpt2"
        if self._rotary:
            self.blocks = [_llama_block(layer, config) for layer in body.layers]
            self._final_norm = _rms_norm(body.norm)
        else:
            self.blocks = [_gpt2_block(layer, config) for layer in body.h]
            self._final_norm = body.ln_f.forward
        self._embed = module.get_input_embeddings().forward
        self._head: Function = module.get_output_embeddings()

    def fuse(self, layout: Layout) -> None:
        """Move every weight into `layout`. Until then the pass calls the model's own layers."""
        head = layout(*weight_and_bias(self._module.get_output_embeddings()))
        self._module.set_output_embeddings(head)
        self._head = head.forward
        for block in self.blocks:
            for projection in (block.qkv, block.output, block.up, block.down):
                projection.fuse(layout)

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Attention,
        adapted: AdaptedRows = (),
        trim: Trim | None = None,
        states: list[Tensor] | None = None,
    ) -> Tensor:
        """Return logits for every token, or for those of `trim`.

        `tokens` and `positions` are [tokens]. If `states` is given, each layer's hidden states are added to
        it, as transformers returns them.
        """
        hidden = self._embed(tokens)  # [tokens, hidden size]
        if self._rotary:
            cos, sin = (part[0, :, None] for part in self._body.rotary_emb(hidden, positions[None]))
            sin[..., : self.head_size // 2].neg_()
        else:
            hidden += self._body.wpe(positions)
        rotated = self.heads + self.kv_heads
        for index, block in enumerate(self.blocks):
            if states is not None:
                states.append(hidden[None])
            qkv = block.qkv(block.attention_norm(hidden), adapted).view(len(hidden), -1, self.head_size)
            query, entries = qkv[:, : self.heads], qkv[:, self.heads :].unflatten(1, (2, -1))
            if block.head_norms:
                for part, norm in zip((query, entries[:, 0]), block.head_norms, strict=True):
                    part.copy_(norm(part))
            if self._rotary:
                # RoPE on the queries and keys together, in place. `sin` already has the rotation's signs.
                both = qkv[:, :rotated]
                swapped = both.roll(self.head_size // 2, -1)
                both.mul_(cos).addcmul_(swapped, sin)

            trimmed = trim is not None and states is None and index == len(self.blocks) - 1
            by_head = query.transpose(0, 1)[None], entries.permute(1, 2, 0, 3)
            kept = trim.rows if trim and trimmed else None
            mixed = attention(AttentionLayer(index, block.scale, block.window), *by_head, kept)[0].flatten(1)
            if trim and trimmed:
                hidden, adapted = hidden[trim.rows], trim.adapted
            hidden = block.output(mixed, adapted).add_(hidden)

            inner = block.activation(block.up(block.feed_forward_norm(hidden), adapted))
            hidden = block.down(inner, adapted).add_(hidden)
        hidden = self._final_norm(hidden)
        if states is not None:
            states.append(hidden[None])
            hidden = hidden[trim.rows] if trim else hidden
        return self._head(hidden)


def _rms_norm(norm: Any) -> Function:
    return partial(
        torch.rms_norm, normalized_shape=norm.weight.shape, weight=norm.weight, eps=norm.variance_epsilon
    )


def _llama_block(layer: Any, config: Any) -> DecoderLayer:
    attention, mlp = layer.self_attn, layer.mlp
    activate = partial(functional.silu, inplace=True) if config.hidden_act == "silu" else mlp.act_fn

    def gated(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        return activate(gate) * up

    # Mistral has one window for all layers. Qwen sets it on the layers that slide.
    window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)
    normed = hasattr(attention, "q_norm")
    return DecoderLayer(
        attention_norm=_rms_norm(layer.input_layernorm),
        qkv=Projection(attention.q_proj, attention.k_proj, attention.v_proj),
        output=Projection(attention.o_proj),
        feed_forward_norm=_rms_norm(layer.post_attention_layernorm),
        up=Projection(mlp.gate_proj, mlp.up_proj),
        activation=gated,
        down=Projection(mlp.down_proj),
        scale=attention.scaling,
        window=window,
        head_norms=(_rms_norm(attention.q_norm), _rms_norm(attention.k_norm)) if normed else None,
    )


def _gpt2_block(layer: Any, config: Any) -> DecoderLayer:
    tanh_gelu = config.activation_function == "gelu_new"
    return DecoderLayer(
        attention_norm=layer.ln_1.forward,
        qkv=Projection(layer.attn.c_attn),
        output=Projection(layer.attn.c_proj),
        feed_forward_norm=layer.ln_2.forward,
        up=Projection(layer.mlp.c_fc),
        activation=partial(functional.gelu, approximate="tanh") if tanh_gelu else layer.mlp.act,
        down=Projection(layer.mlp.c_proj),
        scale=layer.attn.scaling,
    )
