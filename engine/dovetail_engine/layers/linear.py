"""A linear layer, or several that share an input and are fused into one product."""

import itertools
from collections.abc import Mapping

from torch import Tensor

from dovetail_engine.layers.lora import Lora
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.weights import Projection, WeightLoader
from dovetail_kernels.interface import Weight


class Linear(Module):
    def __init__(self, in_features: int, outputs: Mapping[str, int], *, bias: bool) -> None:
        """`outputs` gives the name and the width of each projection. They come side by side."""
        self.in_features = in_features
        self.out_features = sum(outputs.values())
        self._outputs = outputs
        self._bias = bias
        self.weights: list[Weight] = []
        self.given: dict[str, Projection] = {}
        """Projections that `load` takes from here, because they are not stored as they are used."""
        self.lora = Lora(in_features, outputs)

    @property
    def num_weights(self) -> int:
        return self.in_features * self.out_features

    def load(self, loader: WeightLoader) -> None:
        parts = [
            self.given.pop(name)
            if name in self.given
            else loader.projection(name, rows, self.in_features, self._bias)
            for name, rows in self._outputs.items()
        ]
        # A checkpoint may store the projections in different formats. Only like ones are fused.
        runs = itertools.groupby(parts, lambda part: part.matrix.method)
        self.weights = [loader.pack([*alike]) for _, alike in runs]

    def forward(self, context: ForwardContext, x: Tensor, into: str) -> Tensor:
        """`x @ weight.T + bias`, in the buffer named `into`."""
        return self.write(context, x, context.buffer(into, self.out_features))

    def write(self, context: ForwardContext, x: Tensor, out: Tensor) -> Tensor:
        parts = out.split([weight.out_features for weight in self.weights], dim=1)
        for weight, part in zip(self.weights, parts, strict=True):
            context.kernels.linear(x, weight, part)
        self.lora.add(context.kernels, x, context.adapters, out)
        return out
