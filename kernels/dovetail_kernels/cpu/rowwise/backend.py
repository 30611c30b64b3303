"""The row-wise operations on the CPU."""

from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.cpu.rowwise import decoder, encoder, vision
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.interface.rowwise import SILU, Gating, Norm


class CpuRowwise:
    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime

    def rms_norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, add_scale: float = 1.0
    ) -> None:
        shapes.rms_norm(x, norm, out, add)
        self._runtime.run(decoder.rms_norm(x, norm, out, add, add_scale))

    def layer_norm(
        self,
        x: Tensor,
        norm: Norm,
        bias: Tensor,
        add: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        shapes.layer_norm(x, norm, bias, add, out)
        self._runtime.run(encoder.layer_norm(x, norm, bias, add, out))

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> None:
        shapes.scale(x, add)
        self._runtime.run(decoder.scale(x, factor, add))

    def softcap(self, x: Tensor, cap: float) -> None:
        self._runtime.run(decoder.softcap(x, cap))

    def glu(
        self, gate_up: Tensor, out: Tensor, gating: Gating = SILU, up: Tensor | None = None
    ) -> None:
        self._runtime.run(decoder.glu(*shapes.glu(gate_up, out, up), out, gating))

    def sigmoid_gate(
        self, x: Tensor, gates: Tensor, out: Tensor, add: Tensor | None = None
    ) -> None:
        shapes.sigmoid_gate(x, gates, out, add)
        self._runtime.run(decoder.sigmoid_gate(x, gates, out, add))

    def gelu(self, x: Tensor, tanh: bool = False) -> None:
        self._runtime.run(encoder.gelu(x, tanh))

    def clamp(self, x: Tensor, low: float, high: float, out: Tensor) -> None:
        shapes.clamp(x, out)
        self._runtime.run(vision.clamp(x, low, high, out))

    def affine(self, x: Tensor, weight: Tensor, bias: Tensor) -> None:
        shapes.affine(x, weight, bias)
        self._runtime.run(vision.affine(x, weight, bias))

    def take_rows(
        self, table: Tensor, ids: Tensor, out: Tensor, axes: Tensor | None = None
    ) -> None:
        shapes.take_rows(table, ids, out, axes)
        self._runtime.run(vision.take_rows(table, ids, out, axes))

    def pool(self, x: Tensor, spans: Tensor, out: Tensor) -> None:
        shapes.pool(x, spans, out)
        self._runtime.run(encoder.pool(x, spans, out))
