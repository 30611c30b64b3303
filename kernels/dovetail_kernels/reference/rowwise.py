"""Norms, activations, copies and pooling, in float64."""

import torch
from torch import Tensor

from dovetail_kernels.interface.rowwise import SILU, Gating, Norm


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


def layer_norm(x: Tensor, norm: Norm, bias: Tensor, add: Tensor | None = None) -> Tensor:
    total = x.double() if add is None else add_residual(x, add)
    return torch.layer_norm(total, x.shape[1:], norm.weight.double(), bias.double(), norm.eps)


def gelu(x: Tensor, tanh: bool = False) -> Tensor:
    if tanh:
        return torch.nn.functional.gelu(x.double(), approximate="tanh")
    return x.double() * torch.special.ndtr(x.double())


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    return x.double().clamp(low, high)


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.double() * weight.double() + bias.double()


def take_rows(table: Tensor, ids: Tensor, out: Tensor, axes: Tensor | None = None) -> Tensor:
    """What `out` becomes."""
    sources = ids[:, None].expand_as(out) if axes is None else ids[axes].T
    taken = table.gather(0, sources.long().clamp(min=0))
    return torch.where(sources >= 0, taken, out).double()


def pool(x: Tensor, spans: Tensor) -> Tensor:
    return torch.stack([x[first : first + n].double().mean(0) for first, n in spans.tolist()])
