"""The operations of encoders and embedders, in float64."""

import torch
from torch import Tensor

from dovetail_kernels.interface import Norm


def layer_norm(x: Tensor, norm: Norm, bias: Tensor, add: Tensor) -> Tensor:
    total = x.double() + add.double()
    return torch.layer_norm(total, x.shape[1:], norm.weight.double(), bias.double(), norm.eps)


def gelu(x: Tensor) -> Tensor:
    return x.double() * torch.special.ndtr(x.double())


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Bidirectional attention over one whole sequence, to `[tokens, heads * dim]`."""
    _, heads, dim = queries.shape
    keys, values = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) / dim**0.5
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)


def pool(x: Tensor, spans: Tensor) -> Tensor:
    return torch.stack([x[first : first + n].double().mean(0) for first, n in spans.tolist()])
