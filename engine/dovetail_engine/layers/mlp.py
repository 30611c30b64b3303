"""The gated feed-forward block."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN
from dovetail_engine.layers.share import Share
from dovetail_kernels.interface.blocks import GatedWeights, PendingNorm
from dovetail_kernels.interface.runtime import Bounds


def gate_and_up_rows(own: Tensor, inner: int) -> Tensor:
    """The rows of the fused projections that give these of `inner` activations."""
    return torch.cat([own, inner + own])


def gathering(context: ForwardContext, bounds: Bounds | None) -> Callable[[Tensor], Tensor] | None:
    """The `gather` of `GatedWeights`."""
    return functools.partial(context.gather, bounds=bounds) if bounds else None


class GatedMLP(Module):
    """`down(activation(gate(x)) * up(x))`. With `fused`, the first two are stored as one."""

    def __init__(
        self, name: str, config: ModelConfig, *, bias: bool = False, fused: bool = False
    ) -> None:
        width = config.hidden_size
        inner = config.intermediate_size
        stored = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        if fused:
            stored = {f"{name}.gate_up_proj": 2 * inner}
        self._gating = config.gating
        self.gate_up = Linear(width, stored, bias=bias)
        self.down = Linear(inner, {f"{name}.down_proj": width}, bias=bias)
        self._inner_bounds: Bounds | None = None

    def can_split(self, size: int) -> bool:
        return self.down.in_features >= size and super().can_split(size)

    def split(self, share: Share) -> None:
        inner = self.down.in_features
        self._inner_bounds = share.bounds(inner)
        self.gate_up.keep_outputs(gate_and_up_rows(share.rows(inner), inner))
        self.down.split(share)

    def forward(self, context: ForwardContext, x: PendingNorm, into: str = HIDDEN) -> Tensor:
        gather = gathering(context, self._inner_bounds)
        weights = GatedWeights(self.gate_up.packed, self.down.packed, self._gating, gather)
        out = context.buffer(into, self.down.out_features)
        part = self.down.own_columns(context, out)
        context.kernels.blocks.gated_mlp(x, weights, context, part)
        return self.down.gather(context, part, out)
