"""Granite 3 with a mixture of experts in each layer."""

from typing import Any

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.models import granite
from dovetail_engine.models.common import (
    Biases,
    GGUFHeader,
    experts_from_gguf,
    experts_from_transformers,
)


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    biases = Biases(hf.attention_bias, hf.attention_bias)
    experts = experts_from_transformers(hf, config.intermediate_size)
    return granite.build(config, biases, granite.GraniteScales.from_transformers(hf), experts)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    scales = granite.GraniteScales.from_gguf(config, header)
    experts = experts_from_gguf(header, config.intermediate_size)
    return granite.build(config, Biases.from_gguf(header), scales, experts)
