"""SmolLM3: some layers, by default every fourth, have no rotary positions (NoPE)."""

from typing import Any

from dovetail_engine.layers.attention import Attention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import DecoderLayer
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.models.common import Biases, GGUFHeader, sliding_windows


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    # Despite its name, no_rope_layers holds 1 for a layer that does rotate.
    ropes = [bool(flag) for flag in hf.no_rope_layers]
    return _build(config, Biases.from_transformers(hf), ropes, sliding_windows(hf))


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    count = config.num_layers
    ropes = header.flags("attention.rope_pattern", count) or [i % 4 != 3 for i in range(count)]
    return _build(config, Biases.from_gguf(header), ropes, [None] * count)


def _build(
    config: ModelConfig, biases: Biases, ropes: list[bool], windows: list[int | None]
) -> CausalLM:
    def layer(name: str, rope: bool, window: int | None) -> DecoderLayer:
        attention = Attention(
            f"{name}.self_attn",
            config,
            qkv_bias=biases.qkv,
            output_bias=biases.output,
            rope=rope,
            window=window,
        )
        mlp = GatedMLP(f"{name}.mlp", config, bias=biases.mlp)
        return DecoderLayer(name, config, attention, mlp)

    layers = [layer(f"model.layers.{i}", ropes[i], windows[i]) for i in range(config.num_layers)]
    return CausalLM(config, layers)
