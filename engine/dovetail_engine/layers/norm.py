"""The norms, and the residual stream whose additions are fused into them."""

from typing import Protocol

from torch import Tensor

from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.weights import WeightLoader
from dovetail_kernels.interface.blocks import PendingNorm
from dovetail_kernels.interface.rowwise import Norm

HIDDEN = "hidden"
RESIDUAL = "residual"
"""The buffers of a branch's input and output, and of the stream that branches are added to."""


class NormConfig(Protocol):
    """The config of a model or of a vision tower."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def norm_eps(self) -> float: ...

    @property
    def norm_offset(self) -> float: ...


class RMSNorm(Module):
    norm: Norm

    def __init__(
        self, name: str, config: NormConfig, width: int = 0, *, scale: float = 1.0
    ) -> None:
        """`width` replaces the hidden size. `scale` multiplies the output, by way of the weight."""
        self.name = name
        self._config = config
        self._scale = scale
        self._width = width or config.hidden_size

    def load(self, loader: WeightLoader) -> None:
        weight = loader.vector(f"{self.name}.weight", self._width).add_(self._config.norm_offset)
        self.norm = Norm(weight.mul_(self._scale), self._config.norm_eps)

    def forward(self, context: ForwardContext, x: Tensor) -> Tensor:
        """Normalise in place."""
        context.kernels.rowwise.rms_norm(x, self.norm, x)
        return x


class LayerNorm(Module):
    def __init__(self, name: str, config: NormConfig, width: int = 0) -> None:
        self._name = name
        self._eps = config.norm_eps
        self._width = width or config.hidden_size

    def load(self, loader: WeightLoader) -> None:
        self._norm = Norm(loader.vector(f"{self._name}.weight", self._width), self._eps)
        self._bias = loader.vector(f"{self._name}.bias", self._width)

    def forward(
        self,
        context: ForwardContext,
        x: Tensor,
        add: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        """`x += add`, and then `out = norm(x)`. Without `out`, that replaces `x`."""
        context.kernels.rowwise.layer_norm(x, self._norm, self._bias, add, out)


class ResidualStream:
    """An addition waits for the next norm, so that one kernel does both."""

    def __init__(self, context: ForwardContext, width: int) -> None:
        self.values = context.buffer(RESIDUAL, width)
        self._hidden = context.buffer(HIDDEN, width)
        self._kernels = context.kernels
        self._update: Tensor | None = None
        self._scale = 1.0

    def add(self, update: Tensor, scale: float = 1.0) -> None:
        self._update = update
        self._scale = scale

    def rescale(self, factor: float) -> Tensor:
        """Make the addition now, and multiply the stream. The addition must be unscaled."""
        assert self._scale == 1
        update = self._update
        self._update = None
        self._kernels.rowwise.scale(self.values, factor, update)
        return self.values

    def pending_norm(self, norm: RMSNorm) -> PendingNorm:
        """The input of a branch, whose first product must run it."""
        update = self._update
        self._update = None
        return PendingNorm(self.values, norm.norm, self._hidden, update, self._scale)

    def normalise(self, norm: RMSNorm) -> Tensor:
        pending = self.pending_norm(norm)
        self._kernels.rowwise.rms_norm(
            pending.x, pending.norm, pending.out, pending.add, pending.add_scale
        )
        return pending.out
