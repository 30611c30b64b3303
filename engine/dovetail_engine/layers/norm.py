"""RMSNorm, and the residual stream whose additions are fused into it."""

from torch import Tensor

from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.weights import WeightLoader
from dovetail_kernels.interface import Norm

HIDDEN, RESIDUAL = "hidden", "residual"
"""The buffers of a branch's input and output, and of the stream that branches are added to."""


class RMSNorm(Module):
    norm: Norm

    def __init__(self, name: str, width: int, eps: float, *, scale: float = 1.0) -> None:
        """`scale` multiplies the output. It is folded into the weight."""
        self.name, self._width, self._eps, self._scale = name, width, eps, scale

    def load(self, loader: WeightLoader) -> None:
        weight = loader.vector(f"{self.name}.weight", self._width)
        self.norm = Norm(weight.mul_(self._scale), self._eps)


class ResidualStream:
    """An addition waits for the next norm, so that one kernel does both."""

    def __init__(self, context: ForwardContext, width: int) -> None:
        self.values = context.buffer(RESIDUAL, width)
        self._hidden, self._kernels = context.buffer(HIDDEN, width), context.kernels
        self._update: Tensor | None = None
        self._scale = 1.0

    def add(self, update: Tensor, scale: float = 1.0) -> None:
        self._update, self._scale = update, scale

    def normalise(self, norm: RMSNorm) -> Tensor:
        update, self._update = self._update, None
        self._kernels.rms_norm(self.values, norm.norm, self._hidden, update, self._scale)
        return self._hidden
