"""A linear layer, or several that share an input and are fused into one product."""

import itertools

from torch import Tensor

from dovetail_engine.layers.lora import Lora
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.stored_rows import Outputs, StoredRows, stored_rows
from dovetail_engine.layers.weights import Projection, WeightLoader
from dovetail_kernels.interface.blocks import PackedLinear, PendingNorm
from dovetail_kernels.interface.linear import Weight


class Linear(Module):
    def __init__(
        self, in_features: int, outputs: Outputs, *, bias: bool, adaptable: bool = True
    ) -> None:
        self._outputs = stored_rows(outputs)
        self.has_bias = bias
        self.in_features = in_features
        self.out_features = sum(part.width for part in self._outputs)
        self.weights: tuple[Weight, ...] = ()
        self.lora = Lora(in_features, self._outputs if adaptable else [])

    @property
    def num_weights(self) -> int:
        return self.in_features * self.out_features

    @property
    def packed(self) -> PackedLinear:
        return PackedLinear(self.weights, self.lora.stack)

    def load(self, loader: WeightLoader) -> None:
        parts = [self._read(loader, part) for part in self._outputs]
        # A checkpoint may store the projections in different formats. Only like ones are fused.
        runs = itertools.groupby(parts, lambda part: part.matrix.method)
        self.weights = tuple(loader.pack([*alike]) for _, alike in runs)

    def _read(self, loader: WeightLoader, part: StoredRows) -> Projection:
        stored = loader.projection(part.name, part.rows, self.in_features, self.has_bias)
        return stored if part.selected is None else stored.select(part.selected)

    def forward(self, context: ForwardContext, x: Tensor | PendingNorm, into: str) -> Tensor:
        """`x @ weight.T + bias`, in the buffer named `into`."""
        return self.write(context, x, context.buffer(into, self.out_features))

    def write(self, context: ForwardContext, x: Tensor | PendingNorm, out: Tensor) -> Tensor:
        context.project(x, self.packed, out)
        return out
