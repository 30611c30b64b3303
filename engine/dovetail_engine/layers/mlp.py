"""The gated feed-forward block."""

from torch import Tensor

from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN


class GatedMLP(Module):
    """`down(activation(gate(x)) * up(x))`. With `fused`, the first two are stored as one."""

    def __init__(
        self, name: str, config: ModelConfig, *, bias: bool = False, fused: bool = False
    ) -> None:
        width = config.hidden_size
        inner = config.intermediate_size
        halves = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gating = config.gating
        stored = {f"{name}.gate_up_proj": 2 * inner} if fused else halves
        self.gate_up = Linear(width, stored, bias=bias)
        self.down = Linear(inner, {f"{name}.down_proj": width}, bias=bias)

    def forward(self, context: ForwardContext, x: Tensor, into: str = HIDDEN) -> Tensor:
        gated = context.buffer("gated", self.down.in_features)
        context.kernels.glu(self.gate_up.forward(context, x, "gate_up"), gated, self._gating)
        return self.down.forward(context, gated, into)
