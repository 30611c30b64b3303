"""A linear layer, or several that share an input and are fused into one product."""

import itertools

from torch import Tensor

from dovetail_engine.layers.lora import Lora
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.share import Share
from dovetail_engine.layers.stored_rows import Outputs, narrowed, stored_rows
from dovetail_engine.layers.weights import WeightLoader
from dovetail_kernels.interface.blocks import PackedLinear, PendingNorm
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.runtime import Bounds


class Linear(Module):
    def __init__(
        self, in_features: int, outputs: Outputs, *, bias: bool, adaptable: bool = True
    ) -> None:
        self.outputs = stored_rows(outputs)
        self.has_bias = bias
        self.in_features = in_features
        self._whole_widths = [part.width for part in self.outputs]
        self.out_features = sum(self._whole_widths)
        self._bounds: Bounds | None = None
        """Each rank's outputs, if they are gathered."""
        self.weights: tuple[Weight, ...] = ()
        self.lora = Lora(in_features, self.outputs if adaptable else [])

    @property
    def num_weights(self) -> int:
        return self.in_features * sum(self._whole_widths)

    @property
    def packed(self) -> PackedLinear:
        return PackedLinear(self.weights, self.lora.stack)

    def can_split(self, size: int) -> bool:
        return self.out_features >= size

    def split(self, share: Share) -> None:
        """Each rank multiplies by some of the rows, and gathers the others' results."""
        self._bounds = share.bounds(self.out_features)
        self._narrow(share.rows(self.out_features))

    def keep_outputs(self, outputs: Tensor) -> None:
        """Split it so that it gives only these. They must be in the order of the projections."""
        self.out_features = len(outputs)
        self._narrow(outputs)

    def _narrow(self, outputs: Tensor) -> None:
        self.outputs = narrowed(self.outputs, outputs)
        self.lora = self.lora.narrowed(outputs)

    def load(self, loader: WeightLoader) -> None:
        parts = [
            loader.projection(part.name, part.rows, self.in_features, self.has_bias, part.selected)
            for part in self.outputs
        ]
        # A checkpoint may store the projections in different formats. Only like ones are fused.
        weights = []
        for _, run in itertools.groupby(range(len(parts)), lambda i: parts[i].matrix.method):
            alike = list(run)
            whole_rows = sum(self._whole_widths[i] for i in alike)
            weights.append(loader.part_of(loader.pack([parts[i] for i in alike]), whole_rows))
        self.weights = tuple(weights)

    def forward(self, context: ForwardContext, x: Tensor | PendingNorm, into: str) -> Tensor:
        """`x @ weight.T + bias`, in the buffer named `into`."""
        return self.write(context, x, context.buffer(into, self.out_features))

    def write(self, context: ForwardContext, x: Tensor | PendingNorm, out: Tensor) -> Tensor:
        part = self.own_columns(context, out)
        context.project(x, self.packed, part)
        return self.gather(context, part, out)

    def own_columns(self, context: ForwardContext, out: Tensor) -> Tensor:
        """Where a product by `packed` goes, before `gather` completes `out` from it."""
        return context.own_columns(out, sum(self.packed.widths)) if self._bounds else out

    def gather(self, context: ForwardContext, part: Tensor, out: Tensor) -> Tensor:
        return context.gather(part, self._bounds, out)
