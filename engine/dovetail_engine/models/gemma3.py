"""Gemma 3: norms at both ends of each branch, and five layers in six that slide."""

from dataclasses import replace
from typing import Any

import torch

from dovetail_engine.layers.attention import Attention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import SandwichLayer
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.layers.rope import Rope
from dovetail_engine.models.common import GGUFHeader, sliding_windows
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface.rowwise import GELU_TANH

GGUF_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_LAYERS_OF_27B = 62


def sliding_rope(config: ModelConfig, hf: Any) -> Rope:
    """`config` has the rope of the full layers. This also refuses Gemma's encoders."""
    if hf.use_bidirectional_attention in (True, "all"):
        raise ModelError("This is not a causal model, so it cannot generate text.")
    settings = hf.rope_parameters.get("sliding_attention")
    return Rope.parse(settings, config.max_positions) if settings else config.rope


def rounded_root(width: int, dtype: torch.dtype) -> float:
    """Embeddings are multiplied by this. It was rounded to the weights' type in training."""
    return float(torch.tensor(width**0.5).to(dtype))


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    if hf.attn_logit_softcapping or hf.attention_bias:
        raise ModelError("Gemma 3 with attn_logit_softcapping or attention_bias is not supported.")
    scale = hf.query_pre_attn_scalar**-0.5
    cap = hf.final_logit_softcapping
    config = replace(config, norm_offset=1.0)
    return _build(config, sliding_rope(config, hf), sliding_windows(hf), scale, cap)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    """The file lacks the scale of the scores. Only the 27B's is not that of its heads."""
    count = config.num_layers
    heads = config.heads
    scale = (config.hidden_size // heads.query if count == _LAYERS_OF_27B else heads.dim) ** -0.5
    window = header.optional_count("attention.sliding_window")
    windows = [window if (index + 1) % 6 else None for index in range(count)]
    rope = Rope(header.number("rope.freq_base_swa", 10_000.0))
    return _build(config, rope, windows, scale, header.number("final_logit_softcapping", 0.0))


def _build(
    config: ModelConfig, rope: Rope, windows: list[int | None], scale: float, cap: float | None
) -> CausalLM:
    config = replace(config, gating=GELU_TANH)

    def layer(name: str, window: int | None) -> SandwichLayer:
        layer_config = replace(config, rope=rope) if window else config
        attention = Attention(
            f"{name}.self_attn", layer_config, qk_norm=True, window=window, scale=scale
        )
        return SandwichLayer(name, config, attention, GatedMLP(f"{name}.mlp", config))

    layers = [layer(f"model.layers.{i}", window) for i, window in enumerate(windows)]
    root = rounded_root(config.hidden_size, config.dtype)
    return CausalLM(config, layers, embedding_scale=root, logit_cap=cap)
