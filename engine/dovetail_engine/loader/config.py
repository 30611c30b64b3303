"""Builds a model, without its weights, from the content of `config.json`."""

from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig, checked_heads, stored_dtype
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.rope import Rope
from dovetail_engine.models import bert
from dovetail_engine.models.registry import BY_MODEL_TYPE, ENCODERS
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling


def parsed_config(raw: dict[str, Any]) -> Any:
    """Read a config in the old or the new layout. transformers fills in each family's defaults."""
    try:
        return AutoConfig.for_model(**raw)
    except Exception as error:  # Its validators raise several kinds.
        raise ModelError(f"config.json is not valid: {' '.join(str(error).split())}") from error


def pooled_model(raw: dict[str, Any], pooling: Pooling) -> Model:
    if raw["model_type"] in ENCODERS:
        return bert.from_transformers(parsed_config(raw), pooling)
    if raw.get("use_bidirectional_attention") or raw.get("is_causal") is False:
        raise ModelError("A decoder with bidirectional attention is not supported.")
    return replace(model_from_config(raw), pooling=pooling)


def model_from_config(raw: dict[str, Any]) -> CausalLM:
    hf = parsed_config(raw)
    family = BY_MODEL_TYPE[raw["model_type"]]
    config = _common_config(hf)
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
        dtype=stored_dtype(hf.dtype),
        tied_head=hf.tie_word_embeddings,
    )
