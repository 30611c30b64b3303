"""Blocks on a GPU. The activation is part of a product, and rounding to FP8 is part of a norm."""

from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.composed.blocks import ComposedBlocks
from dovetail_kernels.gpu.linear.backend import TritonLinear
from dovetail_kernels.gpu.linear.weight import MatmulInput, TritonWeight
from dovetail_kernels.gpu.rowwise import decoder
from dovetail_kernels.gpu.rowwise.fp8 import Fp8Rows
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear, PendingNorm
from dovetail_kernels.interface.runtime import ForwardBatch


def single_weight(linear: PackedLinear, batch: ForwardBatch) -> TritonWeight | None:
    """The weight, if the projection is one product with nothing to add to it."""
    if len(linear.weights) > 1 or (linear.lora and batch.adapters is not None):
        return None
    return shapes.narrow(linear.weights[0], TritonWeight)


class TritonBlocks(ComposedBlocks):
    """What it fuses has the bits of the separate launches, which adapters need."""

    linear: TritonLinear

    def norm_project(
        self, x: PendingNorm, linear: PackedLinear, batch: ForwardBatch, out: Tensor
    ) -> None:
        if weight := single_weight(linear, batch):
            self.linear.multiply(self._normalise(x, weight), weight, out)
        else:
            super().norm_project(x, linear, batch, out)

    def gated_mlp(
        self, x: PendingNorm, mlp: GatedWeights, batch: ForwardBatch, out: Tensor
    ) -> None:
        gate_up = single_weight(mlp.gate_up, batch)
        if gate_up is None or self.linear.uses_cublas(gate_up):
            super().gated_mlp(x, mlp, batch, out)
            return
        gated = batch.buffer("gated", gate_up.out_features // 2)
        self.linear.multiply(self._normalise(x, gate_up), gate_up, gated, mlp.gating)
        self.project(mlp.down_input(gated), mlp.down, batch, out)

    def _normalise(self, x: PendingNorm, weight: TritonWeight) -> MatmulInput:
        """Run the norm, and return its result as the product by `weight` reads it."""
        shapes.rms_norm(x.x, x.norm, x.out, x.add)
        group = self.linear.fp8_group(weight, x.out.dtype)
        fp8 = Fp8Rows.empty_like(x.out, group) if group and weight.order is None else None
        decoder.rms_norm(x.x, x.norm, x.out, x.add, x.add_scale, fp8)
        return MatmulInput(fp8.codes, fp8.scales) if fp8 else self.linear.input_for(x.out, weight)
