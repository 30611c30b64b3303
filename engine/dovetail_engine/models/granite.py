"""Dense Granite 3: Llama's layers, with four constants that scale its activations."""

from typing import Any, NamedTuple

from dovetail_engine.layers.attention import Attention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import DecoderLayer
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.models.common import Biases, GGUFHeader


class GraniteScales(NamedTuple):
    embedding: float
    attention: float
    """This replaces 1/√dim."""
    residual: float
    logits: float
    """The logits are divided by this."""


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    given = hf.embedding_multiplier, hf.attention_multiplier, hf.residual_multiplier
    scales = GraniteScales(*map(float, (*given, hf.logits_scaling)))
    return _build(config, Biases.from_transformers(hf), scales)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    scales = GraniteScales(
        embedding=header.number("embedding_scale", 1.0),
        attention=header.number("attention.scale", config.heads.dim**-0.5),
        residual=header.number("residual_scale", 1.0),
        logits=header.number("logit_scale"),
    )
    return _build(config, Biases.from_gguf(header), scales)


def _build(config: ModelConfig, biases: Biases, scales: GraniteScales) -> CausalLM:
    def layer(name: str) -> DecoderLayer:
        attention = Attention(
            f"{name}.self_attn",
            config,
            qkv_bias=biases.qkv,
            output_bias=biases.output,
            scale=scales.attention,
        )
        mlp = GatedMLP(f"{name}.mlp", config, bias=biases.mlp)
        return DecoderLayer(name, config, attention, mlp, residual_scale=scales.residual)

    layers = [layer(f"model.layers.{i}") for i in range(config.num_layers)]
    return CausalLM(config, layers, embedding_scale=scales.embedding, logit_scale=1 / scales.logits)
