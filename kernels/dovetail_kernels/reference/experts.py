"""A mixture of experts, in float64 and one row at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor


def route(logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    """Each row's experts in ascending order, and their weights."""
    best = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    experts = best.sort(dim=1).values
    weights = logits.double().softmax(1).gather(1, experts)
    return experts, weights / weights.sum(1, keepdim=True) if renormalise else weights


def project(x: Tensor, matrices: Sequence[Tensor], experts: Tensor) -> Tensor:
    """Each row times the matrix of each of its experts, as `[rows, top_k, out_features]`."""
    chosen = torch.stack([*matrices]).double()[experts]
    return torch.einsum("rkoi,ri->rko", chosen, x.double())


def combine(copies: Tensor, weights: Tensor) -> Tensor:
    """`[rows, top_k, width]` to `[rows, width]`."""
    return (copies.double() * weights.double()[:, :, None]).sum(1)
