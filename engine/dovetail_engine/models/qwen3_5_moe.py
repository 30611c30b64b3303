"""Qwen3.5 and 3.6 with a mixture of experts in each layer, and one expert that all rows share."""

import functools
from dataclasses import replace
from typing import Any

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.moe import Experts, SharedExpertMoE
from dovetail_engine.models import qwen3_5
from dovetail_engine.models.common import GGUFHeader, experts_from_gguf

GGUF_NAMES = qwen3_5.GGUF_NAMES


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    experts = Experts(hf.num_experts, hf.num_experts_per_tok, hf.moe_intermediate_size)
    config = replace(config, intermediate_size=hf.shared_expert_intermediate_size, norm_offset=1.0)
    mlp = functools.partial(SharedExpertMoE, experts=experts)
    return qwen3_5.build(config, qwen3_5.hybrid_from_transformers(hf), mlp)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    experts = experts_from_gguf(header, header.count("expert_feed_forward_length"))
    config = replace(config, intermediate_size=header.count("expert_shared_feed_forward_length"))
    mlp = functools.partial(SharedExpertMoE, experts=experts)
    return qwen3_5.build(config, qwen3_5.hybrid_from_gguf(config, header), mlp)
