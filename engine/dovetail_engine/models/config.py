"""A decoder's shape, read from `config.json`."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from dovetail_engine.layers.rope import Rope
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface import MAX_HEAD_DIM, Heads


@dataclass(frozen=True)
class LayerConfig:
    rope: bool = True
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: Heads
    layers: tuple[LayerConfig, ...]
    rope: Rope
    max_positions: int
    norm_eps: float
    dtype: torch.dtype
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def layer_rows(self) -> int:
        """A layer's weights, in rows of `hidden_size`."""
        attention = self.heads.fused_width + self.heads.query * self.heads.dim
        return attention + 3 * self.intermediate_size

    @property
    def weight_bytes(self) -> int:
        rows = len(self.layers) * self.layer_rows + self.vocab_size * (1 if self.tied_head else 2)
        return rows * self.hidden_size * self.dtype.itemsize

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * len(self.layers) * self.heads.kv * self.heads.dim * self.dtype.itemsize


def checked_heads(query: int, kv: int, dim: int) -> Heads:
    if dim % 2 or not 0 < dim <= MAX_HEAD_DIM or query % kv:
        raise ModelError(
            f"{query} query heads on {kv} KV heads of size {dim} are not supported: "
            f"the counts must divide, and the size must be even and at most {MAX_HEAD_DIM}."
        )
    return Heads(query, kv, dim)


def _layers(config: Any) -> tuple[LayerConfig, ...]:
    count = config.num_hidden_layers
    windows = [None] * count
    if config.model_type == "mistral" and not getattr(config, "layer_types", None):
        windows = [config.sliding_window] * count
    elif config.model_type != "llama":
        windows = [config.sliding_window if "sliding" in t else None for t in config.layer_types]
    ropes = config.no_rope_layers if config.model_type == "smollm3" else [1] * count
    return tuple(LayerConfig(bool(ropes[i]), windows[i]) for i in range(count))


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    """Read a config in either layout. transformers fills in each architecture's defaults."""
    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:  # Its validators raise several kinds.
        raise ModelError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    kind, query_heads = config.model_type, config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // query_heads
    heads = checked_heads(query_heads, config.num_key_value_heads, dim)
    rope = Rope.parse(config.rope_parameters, config.max_position_embeddings)
    biased = kind in ("llama", "qwen3", "smollm3") and config.attention_bias
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=heads,
        layers=_layers(config),
        rope=rope,
        max_positions=rope.reach(config.max_position_embeddings),
        norm_eps=float(config.rms_norm_eps),
        dtype=config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32,
        tied_head=config.tie_word_embeddings,
        qkv_bias=biased or kind == "qwen2",
        output_bias=biased,
        mlp_bias=kind in ("llama", "smollm3") and config.mlp_bias,
        qk_norm=kind == "qwen3",
    )
