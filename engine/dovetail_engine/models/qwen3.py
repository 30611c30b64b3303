"""Qwen3: each head of the queries and the keys is normalised before it is rotated."""

from collections.abc import Sequence
from typing import Any

from dovetail_engine.layers.attention import Attention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import DecoderLayer
from dovetail_engine.layers.moe import Experts
from dovetail_engine.models.common import Biases, GGUFHeader, feed_forward, sliding_windows


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    return build(config, Biases(hf.attention_bias, hf.attention_bias), sliding_windows(hf))


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    return build(config, Biases.from_gguf(header), [None] * config.num_layers)


def build(
    config: ModelConfig,
    biases: Biases,
    windows: list[int | None],
    experts: Sequence[Experts | None] = (),
) -> CausalLM:
    """`experts` has an entry for each layer, unless all are dense."""

    def layer(index: int) -> DecoderLayer:
        name = f"model.layers.{index}"
        attention = Attention(
            f"{name}.self_attn",
            config,
            qkv_bias=biases.qkv,
            output_bias=biases.output,
            qk_norm=True,
            window=windows[index],
        )
        mlp = feed_forward(name, config, experts[index] if experts else None, biases.mlp)
        return DecoderLayer(name, config, attention, mlp)

    return CausalLM(config, [layer(index) for index in range(config.num_layers)])
