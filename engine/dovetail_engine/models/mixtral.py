"""Mixtral: Mistral with a mixture of experts in each layer."""

from typing import Any

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.models import llama
from dovetail_engine.models.common import (
    Biases,
    GGUFHeader,
    experts_from_gguf,
    experts_from_transformers,
)


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    experts = experts_from_transformers(hf, config.intermediate_size)
    return llama.build(config, Biases(), [hf.sliding_window] * config.num_layers, experts)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    experts = experts_from_gguf(header, config.intermediate_size)
    return llama.build(config, Biases(), [None] * config.num_layers, experts)
