"""Builds a model without its weights, and its sampling defaults, from a GGUF file's metadata."""

import math
from dataclasses import replace
from typing import Any

import torch

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig, checked_heads
from dovetail_engine.layers.rope import Rope
from dovetail_engine.loader.generation import checked_defaults
from dovetail_engine.loader.gguf.blocks import FLOATS, to_floats
from dovetail_engine.loader.gguf.files import GGUFFiles
from dovetail_engine.loader.gguf.names import ROPE_TENSORS
from dovetail_engine.protocol.errors import ModelError

_MAX_POSITIONS = 1 << 24  # Positions are fp32 in the rotary table.
_SAMPLING_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def sampling_defaults(files: GGUFFiles) -> dict[str, Any]:
    found = {
        name: files.metadata.get(f"general.sampling.{key}", kind, None)
        for name, (key, kind) in _SAMPLING_KEYS.items()
    }
    return checked_defaults(found, files.path)


def _rope(files: GGUFFiles, positions: int, dim: int) -> Rope:
    metadata = files.metadata
    prefix = f"{files.architecture}.rope"

    def scaling(key: str, kind: type = float) -> Any:
        # Zero is written for "unset".
        key = f"{prefix}.scaling.{key}"
        return metadata.positive(key, kind) if metadata.get(key, kind, 0) else None

    factor = scaling("factor") or metadata.positive(f"{prefix}.scale_linear", float, None)
    kind = metadata.get(f"{prefix}.scaling.type", str, "linear" if factor else "none")
    if kind not in ("none", "linear", "yarn", "longrope"):
        metadata.refuse(f"{prefix}.scaling.type", "none, linear, yarn or longrope")
    settings = {
        "rope_type": "default" if kind in ("none", "longrope") else kind,
        "rope_theta": metadata.positive(f"{prefix}.freq_base", float, 10_000.0),
        "partial_rotary_factor": metadata.get(f"{prefix}.dimension_count", int, dim) / dim,
        "factor": factor or 1.0,
        "original_max_position_embeddings": scaling("original_context_length", int),
        "attention_factor": scaling("yarn_attn_factor"),
        "beta_fast": scaling("yarn_beta_fast"),
        "beta_slow": scaling("yarn_beta_slow"),
        "truncate": metadata.get(f"{prefix}.scaling.yarn_truncate", bool, True),
    }
    if settings["rope_theta"] <= 1:
        metadata.refuse(f"{prefix}.freq_base", "above one")
    rope = Rope.parse(settings, positions)
    dim = rope.rotary_dim(dim)
    plain, short, long = (_divisors(files, name, dim) for name in ROPE_TENSORS)
    if (kind == "longrope" or short or long) and not (short and long):
        raise ModelError(f"{files.path} has longrope scaling, but not both lists of its factors.")
    if long:
        trained = metadata.positive(f"{prefix}.scaling.original_context_length", int)
        rope = replace(rope, trained_length=trained, long_divisors=long)
    return replace(rope, gain=rope.gain * (scaling("attn_factor") or 1), divisors=plain or short)


def _divisors(files: GGUFFiles, name: str, dim: int) -> tuple[float, ...]:
    """The scaling of Llama 3, Gemma 4 and Phi is stored as its result."""
    if not (stored := files.tensors.get(f"{name}.weight")):
        return ()
    if stored.kind in FLOATS and stored.shape == (dim // 2,):
        divisors = tuple(to_floats(stored.kind, stored.map())[0].tolist())
        if all(0 < divisor < math.inf for divisor in divisors):
            return divisors
    raise ModelError(f"In {files.path}, {name} must be {dim // 2} floats above zero.")


def _count_layers(files: GGUFFiles) -> int:
    metadata = files.metadata
    kind = files.architecture
    count = metadata.positive(f"{kind}.block_count", int)
    if f"blk.{count - 1}.attn_norm.weight" not in files.tensors or count > len(files.tensors):
        raise ModelError(f"{files.path} lacks the tensors of its {count} layers.")
    return files.num_layers


def _dtype(files: GGUFFiles) -> torch.dtype:
    kinds = {stored.kind for stored in files.tensors.values() if len(stored.shape) > 1}
    if len(kinds) > 1:
        kinds.discard("F32")
    return FLOATS.get(kinds.pop(), torch.bfloat16) if len(kinds) == 1 else torch.bfloat16


def model_from_header(files: GGUFFiles) -> CausalLM:
    config = _common_config(files)
    if config.rope.share != 1 and not files.family.partial_rope:
        raise ModelError(f"{files.architecture} has no partial_rotary_factor other than 1.")
    return files.family.module.from_gguf(config, files)


def _common_config(files: GGUFFiles) -> ModelConfig:
    metadata = files.metadata
    tensors = files.tensors
    kind = files.architecture
    hidden = metadata.positive(f"{kind}.embedding_length", int)
    embedding = tensors.get("token_embd.weight")
    if not embedding or embedding.shape[1:] != (hidden,):
        raise ModelError(f"{files.path} lacks a token_embd.weight that is {hidden} wide.")
    layers = _count_layers(files)

    def of_last_layer(key: str, default: int | None) -> int:
        absent = f"{kind}.{key}" not in metadata.values
        return default if absent and default is not None else files.counts(key, layers)[-1]

    queries = metadata.positive(f"{kind}.attention.head_count", int)
    heads = checked_heads(
        queries,
        of_last_layer("attention.head_count_kv", queries),
        metadata.positive(f"{kind}.attention.key_length", int, hidden // queries),
    )
    positions = metadata.positive(f"{kind}.context_length", int)
    rope = _rope(files, positions, heads.dim)
    if max(positions, rope.trained_length * rope.factor) > _MAX_POSITIONS:
        raise ModelError(f"{files.path} claims a context of more than {_MAX_POSITIONS:,} tokens.")
    shared = files.optional_count("expert_shared_feed_forward_length")
    return ModelConfig(
        vocab_size=embedding.shape[0],
        hidden_size=hidden,
        intermediate_size=of_last_layer("feed_forward_length", 0 if shared else None),
        heads=heads,
        num_layers=layers,
        rope=rope,
        max_positions=rope.reach(positions),
        norm_eps=metadata.positive(f"{kind}.attention.layer_norm_rms_epsilon", float),
        dtype=_dtype(files),
        tied_head="output.weight" not in tensors,
    )
