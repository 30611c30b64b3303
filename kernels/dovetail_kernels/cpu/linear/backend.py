"""Packs weights into panels, and multiplies by them."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.cpu.linear import codes, matmul, tiles
from dovetail_kernels.cpu.linear.weight import PanelWeight
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.interface import Precision
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.quantised import Quantised, format_of


class CpuLinear:
    def __init__(self, runtime: CpuRuntime, precision: Precision) -> None:
        self._runtime = runtime
        self._precision = precision

    def pack(self, matrix: Tensor | Quantised, bias: Tensor | None = None) -> Weight:
        weight = matmul.new_weight(self._runtime.arena, matrix, bias, self._tile_for(matrix))
        self._runtime.run(*matmul.pack(matrix, weight))
        return weight

    def part_of(self, weight: Weight, whole_rows: int) -> Weight:
        """Each output is one running sum, however many others there are."""
        return weight

    def pack_stack(
        self, matrices: Sequence[Tensor | Quantised], biases: Tensor | None = None
    ) -> Weight:
        tile = self._tile_for(matrices[0])
        stack = matmul.new_weight(self._runtime.arena, matrices[0], biases, tile, len(matrices))
        for index, matrix in enumerate(matrices):
            self._runtime.run(*matmul.pack(matrix, stack.member(index)))
        return stack

    def overwrite(
        self, weight: Weight, matrix: Tensor | Quantised, bias: Tensor | None = None
    ) -> None:
        weight = shapes.narrow(weight, PanelWeight)
        shapes.replacement(weight, weight.scheme or weight.data.dtype, weight.order, matrix, bias)
        if weight.scheme:
            weight.data.zero_()  # Packing sets some bits of a byte at a time.
        matmul.write_bias(weight, bias)
        self._runtime.run(*matmul.pack(matrix, weight))

    def overwrite_stack(
        self, weight: Weight, matrices: Sequence[Tensor | Quantised], biases: Tensor | None = None
    ) -> None:
        stack = shapes.narrow(weight, PanelWeight)
        assert stack.bias is not None
        for expert, (matrix, room) in enumerate(zip(matrices, stack.bias, strict=True)):
            member = replace(stack.member(expert), bias=room)
            self.overwrite(member, matrix, None if biases is None else biases[expert])

    def embed(self, ids: Tensor, table: Weight, out: Tensor) -> None:
        shapes.embed(ids, table, out)
        table = shapes.narrow(table, PanelWeight)
        if table.scheme:
            self._runtime.run(codes.embed(ids, table, table.scheme, out))
        else:
            self._runtime.run(matmul.embed(ids, table, out))

    def matmul(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        shapes.matmul(x, weight, out)
        weight = shapes.narrow(weight, PanelWeight)
        rounding, inputs = matmul.round_inputs(x, weight, self._runtime.scratch)
        self._runtime.run(*rounding, matmul.linear(inputs, weight, out, self._runtime.threads))

    def _tile_for(self, matrix: Tensor | Quantised) -> str:
        return tiles.fast_tile(format_of(matrix)) if self._precision == "fast" else ""
