"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values. Late layers may slide."""

from typing import Any

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.models import llama
from dovetail_engine.models.common import Biases, GGUFHeader, sliding_windows


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    return llama.build(config, Biases(qkv=True), sliding_windows(hf))


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    return llama.from_gguf(config, header)
