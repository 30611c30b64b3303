"""Builds a model, without its weights, from the content of `config.json`."""

from typing import Any

import torch
from transformers import AutoConfig

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig, checked_heads
from dovetail_engine.layers.rope import Rope
from dovetail_engine.models.registry import BY_MODEL_TYPE
from dovetail_engine.protocol.errors import ModelError


def model_from_config(raw: dict[str, Any]) -> CausalLM:
    """Read a config in the old or the new layout. transformers fills in each family's defaults."""
    try:
        hf = AutoConfig.for_model(**raw)
    except Exception as error:  # Its validators raise several kinds.
        raise ModelError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    family, config = BY_MODEL_TYPE[raw["model_type"]], _common_config(hf)
    if config.rope.share != 1 and not family.partial_rope:
        raise ModelError(f"{family.architecture} has no partial_rotary_factor other than 1.")
    return family.module.from_transformers(config, hf)


def _common_config(hf: Any) -> ModelConfig:
    """Where layers differ, the heads are those of the last, and the rope that of the full ones."""
    mixed = getattr(hf, "is_heterogeneous", False)
    last = hf.per_layer_config[hf.num_hidden_layers - 1] if mixed else hf
    dim = getattr(last, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    heads = checked_heads(hf.num_attention_heads, last.num_key_value_heads, dim)
    rope = Rope.parse(
        hf.rope_parameters.get("full_attention", hf.rope_parameters), hf.max_position_embeddings
    )
    return ModelConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        intermediate_size=getattr(hf, "intermediate_size", 0),
        num_layers=hf.num_hidden_layers,
        heads=heads,
        rope=rope,
        max_positions=rope.reach(hf.max_position_embeddings),
        norm_eps=float(hf.rms_norm_eps),
        dtype=hf.dtype if hf.dtype in (torch.bfloat16, torch.float16) else torch.float32,
        tied_head=hf.tie_word_embeddings,
    )
