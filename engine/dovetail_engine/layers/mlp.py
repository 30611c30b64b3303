"""The gated feed-forward block."""

from torch import Tensor

from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN
from dovetail_kernels.interface.blocks import GatedWeights, PendingNorm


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

    def forward(self, context: ForwardContext, x: PendingNorm, into: str = HIDDEN) -> Tensor:
        weights = GatedWeights(self.gate_up.packed, self.down.packed, self._gating)
        out = context.buffer(into, self.down.out_features)
        context.kernels.blocks.gated_mlp(x, weights, context, out)
        return out
