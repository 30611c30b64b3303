"""Phi-3 and Phi-4: Llama with fused projections, and often with only part of a head rotated."""

from typing import Any

from dovetail_engine.layers.attention import Attention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import DecoderLayer
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.models.common import GGUFHeader

GGUF_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    return _build(config, hf.sliding_window)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    return _build(config, header.optional_count("attention.sliding_window"))


def _build(config: ModelConfig, window: int | None) -> CausalLM:
    def layer(name: str) -> DecoderLayer:
        # Some checkpoints name a window that is longer than their context.
        sliding = window if window and window < config.max_positions else None
        attention = Attention(f"{name}.self_attn", config, fused=True, window=sliding)
        return DecoderLayer(name, config, attention, GatedMLP(f"{name}.mlp", config, fused=True))

    return CausalLM(config, [layer(f"model.layers.{i}") for i in range(config.num_layers)])
