"""Qwen3: each head of the queries and the keys is normalised before it is rotated."""

from typing import Any

from dovetail_engine.layers.attention import Attention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import DecoderLayer
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.models.common import Biases, GGUFHeader, sliding_windows


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    return _build(config, Biases(hf.attention_bias, hf.attention_bias), sliding_windows(hf))


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    return _build(config, Biases.from_gguf(header), [None] * config.num_layers)


def _build(config: ModelConfig, biases: Biases, windows: list[int | None]) -> CausalLM:
    def layer(name: str, window: int | None) -> DecoderLayer:
        attention = Attention(
            f"{name}.self_attn",
            config,
            qkv_bias=biases.qkv,
            output_bias=biases.output,
            qk_norm=True,
            window=window,
        )
        mlp = GatedMLP(f"{name}.mlp", config, bias=biases.mlp)
        return DecoderLayer(name, config, attention, mlp)

    layers = [layer(f"model.layers.{i}", windows[i]) for i in range(config.num_layers)]
    return CausalLM(config, layers)
