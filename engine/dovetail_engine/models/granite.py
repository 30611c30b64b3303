"""Dense Granite 3: Llama's layers, with four constants that scale its activations."""

from typing import Any, NamedTuple, Self

from dovetail_engine.layers.attention import Attention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import DecoderLayer
from dovetail_engine.layers.moe import Experts
from dovetail_engine.models.common import Biases, GGUFHeader, feed_forward


class GraniteScales(NamedTuple):
    embedding: float
    attention: float
    """This replaces 1/√dim."""
    residual: float
    logits: float
    """The logits are divided by this."""

    @classmethod
    def from_transformers(cls, hf: Any) -> Self:
        return cls(
            embedding=float(hf.embedding_multiplier),
            attention=float(hf.attention_multiplier),
            residual=float(hf.residual_multiplier),
            logits=float(hf.logits_scaling),
        )

    @classmethod
    def from_gguf(cls, config: ModelConfig, header: GGUFHeader) -> Self:
        return cls(
            embedding=header.number("embedding_scale", 1.0),
            attention=header.number("attention.scale", config.heads.dim**-0.5),
            residual=header.number("residual_scale", 1.0),
            logits=header.number("logit_scale"),
        )


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    return build(config, Biases.from_transformers(hf), GraniteScales.from_transformers(hf))


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    return build(config, Biases.from_gguf(header), GraniteScales.from_gguf(config, header))


def build(
    config: ModelConfig, biases: Biases, scales: GraniteScales, experts: Experts | None = None
) -> CausalLM:
    def layer(name: str) -> DecoderLayer:
        attention = Attention(
            f"{name}.self_attn",
            config,
            qkv_bias=biases.qkv,
            output_bias=biases.output,
            scale=scales.attention,
        )
        mlp = feed_forward(name, config, experts, biases.mlp)
        return DecoderLayer(name, config, attention, mlp, residual_scale=scales.residual)

    layers = [layer(f"model.layers.{i}") for i in range(config.num_layers)]
    return CausalLM(config, layers, embedding_scale=scales.embedding, logit_scale=1 / scales.logits)
