"""Mistral: Llama with no biases, and a sliding window in all of its layers or in some."""

from typing import Any

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.models import llama
from dovetail_engine.models.common import Biases, sliding_windows


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    if getattr(hf, "layer_types", None):
        return llama.build(config, Biases(), sliding_windows(hf))
    return llama.build(config, Biases(), [hf.sliding_window] * config.num_layers)
