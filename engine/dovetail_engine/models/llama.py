"""Llama 2 and 3, and the many models that have their layout, such as SmolLM2."""

from typing import Any

from dovetail_engine.layers.attention import Attention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import DecoderLayer
from dovetail_engine.layers.moe import Experts
from dovetail_engine.models.common import Biases, GGUFHeader, feed_forward


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    return build(config, Biases.from_transformers(hf), [None] * config.num_layers)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    return build(config, Biases.from_gguf(header), [None] * config.num_layers)


def build(
    config: ModelConfig, biases: Biases, windows: list[int | None], experts: Experts | None = None
) -> CausalLM:
    def layer(name: str, window: int | None) -> DecoderLayer:
        attention = Attention(
            f"{name}.self_attn",
            config,
            qkv_bias=biases.qkv,
            output_bias=biases.output,
            window=window,
        )
        mlp = feed_forward(name, config, experts, biases.mlp)
        return DecoderLayer(name, config, attention, mlp)

    layers = [layer(f"model.layers.{i}", windows[i]) for i in range(config.num_layers)]
    return CausalLM(config, layers)
