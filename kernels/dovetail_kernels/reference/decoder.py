"""The decoder's operations, in float64 and on dense tensors."""

import torch
from torch import Tensor

from dovetail_kernels.interface import Heads, Norm, Rotary
from dovetail_kernels.quantised import Quantised


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    out = x.double() @ matrix.double().T
    return out if bias is None else out + bias.double()


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight.double()


def add_residual(x: Tensor, add: Tensor, add_scale: float = 1.0) -> Tensor:
    return x.double() + add.double() * add_scale


def scale(x: Tensor, factor: float) -> Tensor:
    return x.double() * factor


def silu_gate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.double().chunk(2, dim=-1)
    return gate * torch.sigmoid(gate) * up


def sigmoid_gate(x: Tensor, gates: Tensor, add: Tensor | None = None) -> Tensor:
    gated = x.double() * gates.double().sigmoid()
    return gated if add is None else gated + add.double()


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

    return turn(queries, rotary.query_norm), turn(keys, rotary.key_norm), values


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float | None = None
) -> Tensor:
    """Causal attention over one whole sequence, to `[tokens, heads * dim]`."""
    tokens, heads, dim = queries.shape
    keys, values = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys)
    scores = scores / dim**0.5 if scale is None else scores * scale
    position = torch.arange(tokens, device=queries.device)
    age = position[:, None] - position[None, :]
    scores = scores.masked_fill((age < 0) | (age >= (window or tokens)), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)


def dequantise(matrix: Quantised) -> Tensor:
    def spread(factors: Tensor | None) -> Tensor | int:
        if factors is None:
            return 1
        return factors.float().repeat_interleave(matrix.shape[1] // factors.shape[1], dim=1)

    weights = matrix.codes.float() * (spread(matrix.scales) * spread(matrix.steps))
    if matrix.scheme.offset:
        weights -= spread(matrix.minima) * spread(matrix.minimum_steps)
    return weights
