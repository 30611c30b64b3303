"""A linear layer, or several that share an input and are fused into one product."""

import itertools
from collections.abc import Mapping

from torch import Tensor

from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.weights import WeightLoader
from dovetail_kernels.interface import Weight


class Linear(Module):
    def __init__(self, in_features: int, outputs: Mapping[str, int], *, bias: bool) -> None:
        """`outputs` gives the name and the width of each projection. They come side by side."""
        self.in_features, self.out_features = in_features, sum(outputs.values())
        self._outputs, self._bias = outputs, bias
        self._weights: list[Weight] = []

    @property
    def num_weights(self) -> int:
        return self.in_features * self.out_features

    def load(self, loader: WeightLoader) -> None:
        source, widths = loader.source, self._outputs
        matrices = {
            name: source.take_matrix(f"{name}.weight", width, self.in_features)
            for name, width in widths.items()
        }
        # A checkpoint may store the projections in different formats. Only like ones are fused.
        for _, alike in itertools.groupby(matrices, lambda name: matrices[name].method):
            names = list(alike)
            biases = [source.take(f"{name}.bias", widths[name]) for name in names if self._bias]
            self._weights.append(loader.pack([matrices[name] for name in names], biases))

    def forward(self, context: ForwardContext, x: Tensor, into: str) -> Tensor:
        """`x @ weight.T + bias`, in the buffer named `into`."""
        out = context.buffer(into, self.out_features)
        parts = out.split([weight.out_features for weight in self._weights], dim=1)
        for weight, part in zip(self._weights, parts, strict=True):
            context.kernels.linear(x, weight, part)
        return out
