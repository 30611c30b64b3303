"""The gated delta net, in float64 and over one whole sequence."""

import torch
from torch import Tensor
from torch.nn import functional

from dovetail_kernels.interface.recurrent import TAPS, DeltaShape, DeltaWeights
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.reference.rowwise import rms_norm


def delta_net(projected: Tensor, shape: DeltaShape, weights: DeltaWeights) -> Tensor:
    """`S ← decay·S`, then `S ← S + k ⊗ β(v − Sᵀk)`, and the output is `norm(Sᵀq) · silu(z)`."""
    heads = shape.value_heads
    keys_width = shape.key_heads * shape.key_dim
    inputs, z, b, a = projected.double().split([shape.channels, shape.out_width, heads, heads], 1)
    windows = functional.pad(inputs, (0, 0, TAPS - 1, 0)).unfold(0, TAPS, 1)
    mixed = functional.silu((windows * weights.taps.double().T).sum(-1))
    q, k, v = mixed.split([keys_width, keys_width, shape.out_width], dim=1)
    head = torch.arange(heads)
    key_head = head % shape.key_heads if shape.tiled else head // (heads // shape.key_heads)
    q = _unit_length(q.unflatten(1, (-1, shape.key_dim))[:, key_head]) / shape.key_dim**0.5
    k = _unit_length(k.unflatten(1, (-1, shape.key_dim))[:, key_head])
    v = v.unflatten(1, (heads, -1))
    decays = torch.exp(weights.rates.double() * functional.softplus(a + weights.biases.double()))
    state = q.new_zeros(heads, shape.key_dim, shape.value_dim)
    outputs = []
    for t, beta in enumerate(b.sigmoid()):
        state = state * decays[t, :, None, None]
        correction = beta[:, None] * (v[t] - torch.einsum("hkv,hk->hv", state, k[t]))
        state = state + k[t, :, :, None] * correction[:, None, :]
        outputs.append(torch.einsum("hkv,hk->hv", state, q[t]))
    normed = rms_norm(torch.stack(outputs), Norm(weights.norm, weights.eps))
    return normed.flatten(1) * functional.silu(z)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def shift(x: Tensor) -> Tensor:
    return functional.pad(x.double(), (0, 0, 1, -1))
