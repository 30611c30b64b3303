"""Packs weights for the GPU, and multiplies by them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.chip import current_chip
from dovetail_kernels.gpu.linear import cublas, dequantise, layout, tile_tables
from dovetail_kernels.gpu.linear.matmul import matmul
from dovetail_kernels.gpu.linear.problem import MatmulProblem
from dovetail_kernels.gpu.linear.weight import MatmulInput, TritonWeight
from dovetail_kernels.gpu.rowwise.fp8 import quantise_fp8
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_kernels.interface import Precision
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.rowwise import Gating
from dovetail_kernels.quantised import Quantised


class TritonLinear:
    def __init__(
        self,
        device: torch.device,
        tuner: Tuner,
        counters: ArrivalCounters,
        batch_invariant: bool,
        precision: Precision,
    ) -> None:
        self._device = device
        self._tuner = tuner
        self._counters = counters
        self._batch_invariant = batch_invariant
        self._chip = current_chip()
        self.fp8_products = precision == "fast" and self._chip.has_fp8

    def pack(self, matrix: Tensor | Quantised, bias: Tensor | None = None) -> TritonWeight:
        scheme = None
        order = None
        if isinstance(matrix, Quantised):
            scheme = matrix.scheme
            order = None if matrix.order is None else matrix.order.to(self._device)
            data = layout.pack(matrix, self._device)
            bias = None if bias is None else bias.to(self._device, copy=True)
        else:
            data = matrix.to(self._device, memory_format=torch.contiguous_format, copy=True)
            bias = None if bias is None else bias.to(data, copy=True)
        return TritonWeight(
            out_features=matrix.shape[0],
            in_features=matrix.shape[1],
            data=data,
            bias=bias,
            scheme=scheme,
            order=order,
            whole_rows=matrix.shape[0],
        )

    def part_of(self, weight: Weight, whole_rows: int) -> Weight:
        return replace(shapes.narrow(weight, TritonWeight), whole_rows=whole_rows)

    def pack_stack(
        self, matrices: Sequence[Tensor | Quantised], biases: Tensor | None = None
    ) -> Weight:
        first = self.pack(matrices[0])
        data = first.data.new_empty(len(matrices), *first.data.shape)
        for expert, matrix in enumerate(matrices):
            data[expert] = self.pack(matrix).data
        biases = None if biases is None else biases.to(self._device).contiguous()
        return replace(first, data=data, bias=biases)

    def overwrite(
        self, weight: Weight, matrix: Tensor | Quantised, bias: Tensor | None = None
    ) -> None:
        weight = shapes.narrow(weight, TritonWeight)
        shapes.replacement(weight, weight.scheme or weight.data.dtype, weight.order, matrix, bias)
        if weight.bias is not None:
            weight.bias.copy_(torch.zeros(()) if bias is None else bias)
        elif bias is not None:
            raise ValueError("The weight was packed without a bias, so it has no room for one.")
        if isinstance(matrix, Quantised):
            matrix = layout.pack(matrix, self._device)
        weight.data.copy_(matrix)

    def overwrite_stack(
        self, weight: Weight, matrices: Sequence[Tensor | Quantised], biases: Tensor | None = None
    ) -> None:
        stack = shapes.narrow(weight, TritonWeight)
        for expert, (matrix, data) in enumerate(zip(matrices, stack.data, strict=True)):
            room = None if stack.bias is None else stack.bias[expert]
            member = replace(stack, data=data, bias=room)
            self.overwrite(member, matrix, None if biases is None else biases[expert])

    def embed(self, ids: Tensor, table: Weight, out: Tensor) -> None:
        shapes.embed(ids, table, out)
        table = shapes.narrow(table, TritonWeight)
        if table.layout:
            dequantise.embed(ids, table.data, table.layout, out)
        else:
            torch.index_select(table.data, 0, ids, out=out)

    def matmul(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        shapes.matmul(x, weight, out)
        weight = shapes.narrow(weight, TritonWeight)
        self.multiply(self.input_for(x, weight), weight, out)

    def uses_cublas(self, weight: TritonWeight) -> bool:
        return weight.scheme is None and not self._batch_invariant

    def fp8_group(self, weight: TritonWeight, dtype: torch.dtype) -> int | None:
        """If rows of `dtype` are rounded to FP8 for this weight, the values that share a scale."""
        scheme = weight.scheme
        rounds = self.fp8_products and dtype.itemsize == 2
        return scheme.group if rounds and scheme and scheme.code == "e4m3" else None

    def input_for(self, x: Tensor, weight: TritonWeight) -> MatmulInput:
        """This costs a launch for a weight with sorted columns, and one for an FP8 product."""
        if weight.order is not None:
            x = x.index_select(1, weight.order)
        if group := self.fp8_group(weight, x.dtype):
            fp8 = quantise_fp8(x, group)
            return MatmulInput(fp8.codes, fp8.scales)
        return MatmulInput(x)

    def multiply(
        self, x: MatmulInput, weight: TritonWeight, out: Tensor, gating: Gating | None = None
    ) -> None:
        """`matmul`. A `gating` is applied to the result's two halves, which cuBLAS cannot do."""
        rows = len(x.values)
        columns = weight.out_features // 2 if gating else weight.out_features
        shapes.expect("The input of matmul", x.values, rows, weight.in_features)
        shapes.expect("The output of matmul", out, rows, columns)
        if gating is None and self.uses_cublas(weight):
            cublas.matmul(x.values, weight.data, weight.bias, out)
        else:
            problem = MatmulProblem.of(x, weight, gating, out, self._chip)
            problem.launch(x, out, self._tuner.tile(problem, rows), self._counters)

    def multiply_marked(self, x: Tensor, weight: TritonWeight, marks: Tensor, out: Tensor) -> None:
        """The marked columns get the bits that `matmul` gives them under `batch_invariant`."""
        tile = tile_tables.plain_tile(weight.scheme, x.itemsize)
        matmul(self.input_for(x, weight), weight, out, tile, self._counters, marks=marks)
