"""Each block as a run of separate launches."""

from torch import Tensor

from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear, PendingNorm
from dovetail_kernels.interface.linear import LinearKernels
from dovetail_kernels.interface.lora import LoraKernels
from dovetail_kernels.interface.rowwise import RowwiseKernels
from dovetail_kernels.interface.runtime import ForwardBatch


class ComposedBlocks:
    def __init__(self, linear: LinearKernels, rowwise: RowwiseKernels, lora: LoraKernels) -> None:
        self.linear = linear
        self.rowwise = rowwise
        self.lora = lora

    def project(self, x: Tensor, linear: PackedLinear, batch: ForwardBatch, out: Tensor) -> None:
        for weight, columns in zip(linear.weights, out.split(linear.widths, dim=1), strict=True):
            self.linear.matmul(x, weight, columns)
        if linear.lora and batch.adapters is not None:
            self.lora.add(x, linear.lora, batch.adapters, out)

    def norm_project(
        self, x: PendingNorm, linear: PackedLinear, batch: ForwardBatch, out: Tensor
    ) -> None:
        self.rowwise.rms_norm(x.x, x.norm, x.out, x.add, x.add_scale)
        self.project(x.out, linear, batch, out)

    def gated_mlp(
        self, x: PendingNorm, mlp: GatedWeights, batch: ForwardBatch, out: Tensor
    ) -> None:
        gate_up = batch.buffer("gate_up", sum(mlp.gate_up.widths))
        gated = batch.buffer("gated", gate_up.shape[1] // 2)
        self.norm_project(x, mlp.gate_up, batch, gate_up)
        self.rowwise.glu(gate_up, gated, mlp.gating)
        self.project(mlp.down_input(gated), mlp.down, batch, out)
