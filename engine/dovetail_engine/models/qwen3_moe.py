"""Qwen3 with a mixture of experts in all of its layers, or in some."""

from typing import Any

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.models import qwen3
from dovetail_engine.models.common import (
    Biases,
    GGUFHeader,
    experts_from_gguf,
    experts_from_transformers,
)


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    experts = experts_from_transformers(hf, hf.moe_intermediate_size, hf.norm_topk_prob)
    by_layer = [
        None if index in hf.mlp_only_layers or (index + 1) % hf.decoder_sparse_step else experts
        for index in range(config.num_layers)
    ]
    biases = Biases(hf.attention_bias, hf.attention_bias)
    return qwen3.build(config, biases, [hf.sliding_window] * config.num_layers, by_layer)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    experts = experts_from_gguf(header, header.count("expert_feed_forward_length"))
    by_layer = [
        None if header.has_tensor(f"blk.{index}.ffn_up.weight") else experts
        for index in range(config.num_layers)
    ]
    return qwen3.build(config, Biases.from_gguf(header), [None] * config.num_layers, by_layer)
