"""The row-wise operations on a GPU."""

from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.gpu.rowwise import decoder, encoder, vision
from dovetail_kernels.interface.rowwise import SILU, Gating, Norm


class TritonRowwise:
    def rms_norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, add_scale: float = 1.0
    ) -> None:
        shapes.rms_norm(x, norm, out, add)
        decoder.rms_norm(x, norm, out, add, add_scale)

    def layer_norm(
        self,
        x: Tensor,
        norm: Norm,
        bias: Tensor,
        add: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        shapes.layer_norm(x, norm, bias, add, out)
        encoder.layer_norm(x, norm, bias, add, out)

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> None:
        shapes.scale(x, add)
        decoder.scale(x, factor, add)

    def softcap(self, x: Tensor, cap: float) -> None:
        decoder.softcap(x, cap)

    def glu(
        self, gate_up: Tensor, out: Tensor, gating: Gating = SILU, up: Tensor | None = None
    ) -> None:
        gate, up = shapes.glu(gate_up, out, up)
        decoder.glu(gate, up, out, gating)

    def sigmoid_gate(
        self, x: Tensor, gates: Tensor, out: Tensor, add: Tensor | None = None
    ) -> None:
        shapes.sigmoid_gate(x, gates, out, add)
        decoder.sigmoid_gate(x, gates, out, add)

    def gelu(self, x: Tensor, tanh: bool = False) -> None:
        encoder.gelu(x, tanh)

    def clamp(self, x: Tensor, low: float, high: float, out: Tensor) -> None:
        shapes.clamp(x, out)
        vision.clamp(x, low, high, out)

    def affine(self, x: Tensor, weight: Tensor, bias: Tensor) -> None:
        shapes.affine(x, weight, bias)
        vision.affine(x, weight, bias)

    def take_rows(
        self, table: Tensor, ids: Tensor, out: Tensor, axes: Tensor | None = None
    ) -> None:
        shapes.take_rows(table, ids, out, axes)
        vision.take_rows(table, ids, out, axes)

    def pool(self, x: Tensor, spans: Tensor, out: Tensor) -> None:
        shapes.pool(x, spans, out)
        encoder.pool(x, spans, out)
