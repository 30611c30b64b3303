"""The decoder's operations, in float64 and on dense tensors."""

import torch
from torch import Tensor

from dovetail_kernels.interface import SILU, Gating, Heads, Norm, Rotary
from dovetail_kernels.lora import LoraPair
from dovetail_kernels.quantised import E2M1_VALUES, Quantised


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    out = x.double() @ matrix.double().T
    return out if bias is None else out + bias.double()


def lora(x: Tensor, pair: LoraPair) -> Tensor:
    return linear(linear(x, pair.down), pair.up) * pair.scale


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight.double()


def add_residual(x: Tensor, add: Tensor, add_scale: float = 1.0) -> Tensor:
    return x.double() + add.double() * add_scale


def scale(x: Tensor, factor: float, add: Tensor | None = None) -> Tensor:
    return (x.double() if add is None else add_residual(x, add)) * factor


def softcap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x.double() / cap)


def glu(gate_up: Tensor, gating: Gating = SILU) -> Tensor:
    gate, up = gate_up.double().chunk(2, dim=-1)
    gate = gate.clamp(max=gating.limit)
    up = up.clamp(-gating.limit, gating.limit)
    return (
        gate * torch.sigmoid(gating.slope * (gate + gating.cubic * gate**3)) * (up + gating.offset)
    )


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

    values = values if rotary.value_norm is None else rms_norm(values, rotary.value_norm)
    return turn(queries, rotary.query_norm), turn(keys, rotary.key_norm), values


def attention(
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


def dequantise(matrix: Quantised) -> Tensor:
    def spread(factors: Tensor | None) -> Tensor | int:
        if factors is None:
            return 1
        return factors.float().repeat_interleave(matrix.shape[1] // factors.shape[1], dim=1)

    scheme = matrix.scheme
    bits = matrix.codes.view(torch.uint8)
    codes = (bits if scheme.offset else matrix.codes).float()
    if scheme.code == "e4m3":
        codes = bits.view(torch.float8_e4m3fn).float()
    elif scheme.code == "e2m1":
        sizes = codes.new_tensor(E2M1_VALUES)
        codes = torch.cat([sizes, -sizes])[bits.long()]
    scales = (
        matrix.scales if scheme.scale_bytes > 1 else (matrix.scales.int() << 23).view(torch.float32)
    )
    weights = codes * (spread(scales) * spread(matrix.steps))
    if scheme.offset:
        weights -= spread(matrix.minima) * spread(matrix.minimum_steps)
    return weights if matrix.order is None else weights[:, matrix.order.argsort()]


def round_to_int8(x: Tensor) -> Tensor:
    """Each run of 32 values becomes integers up to 127 times one scale, as under `fast`."""
    runs = x.unflatten(1, (-1, 32))
    scales = (runs.abs().amax(2, keepdim=True) / 127).clamp(min=1e-30)
    return ((runs / scales).round() * scales).flatten(1)
