"""Attention over one whole sequence, in float64 and on dense tensors."""

import torch
from torch import Tensor

from dovetail_kernels.interface.attention import Heads, Rotary
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.reference.rowwise import rms_norm


def rope(qkv: Tensor, heads: Heads, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
    """Split one whole sequence into queries, keys and values, each `[tokens, heads, dim]`."""
    by_head = qkv.double().unflatten(1, (-1, heads.dim))
    queries, keys, values = by_head.split([heads.query, heads.kv, heads.kv], dim=1)

    def turn(x: Tensor, norm: Norm | None) -> Tensor:
        if norm is not None:
            x = rms_norm(x, norm)
        if rotary.table is None:
            return x
        cos, sin = rotary.table[: len(x), None].double().chunk(2, dim=-1)
        low, high = x[..., : rotary.dim].chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., rotary.dim :]], -1)

    values = values if rotary.value_norm is None else rms_norm(values, rotary.value_norm)
    return turn(queries, rotary.query_norm), turn(keys, rotary.key_norm), values


def causal(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    window: int | None,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention over one whole sequence, to `[tokens, heads * dim]`."""
    tokens, heads, dim = queries.shape
    keys, values = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys)
    scores = scores / dim**0.5 if scale is None else scores * scale
    position = torch.arange(tokens, device=queries.device)
    age = position[:, None] - position[None, :]
    scores = scores.masked_fill((age < 0) | (age >= (window or tokens)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, tokens, 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :tokens], values).flatten(1)


def bidirectional(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Bidirectional attention over one whole sequence, to `[tokens, heads * dim]`."""
    _, heads, dim = queries.shape
    keys, values = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) / dim**0.5
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)
