"""The sizes that every model family has, whichever format they were read from."""

from dataclasses import dataclass

import torch

from dovetail_engine.layers.rope import Rope
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface.attention import MAX_HEAD_DIM, Heads
from dovetail_kernels.interface.rowwise import SILU, Gating


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    heads: Heads
    rope: Rope
    max_positions: int
    norm_eps: float
    norm_offset: float = 0.0
    """This is added to the stored weights of the norms."""
    gating: Gating = SILU
    dtype: torch.dtype
    """The type that the checkpoint stores its float weights in."""
    tied_head: bool


def stored_dtype(named: object) -> torch.dtype:
    """The type of the weights, from what a config names."""
    return next((t for t in (torch.bfloat16, torch.float16) if t == named), torch.float32)


def checked_heads(query: int, kv: int, dim: int) -> Heads:
    if dim % 2 or not 0 < dim <= MAX_HEAD_DIM or query % kv:
        raise ModelError(
            f"{query} query heads on {kv} KV heads of size {dim} are not supported: "
            f"the counts must divide, and the size must be even and at most {MAX_HEAD_DIM}."
        )
    return Heads(query, kv, dim)
