"""Packs weights for the GPU, and multiplies by them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.gpu.linear import quantised
from dovetail_kernels.gpu.linear.dispatch import LinearDispatch
from dovetail_kernels.gpu.linear.weight import TritonWeight
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.quantised import Quantised


class TritonLinear:
    def __init__(self, device: torch.device, batch_invariant: bool) -> None:
        self._device = device
        self._dispatch = LinearDispatch(batch_invariant)

    def pack(
        self, matrix: Tensor | Quantised, bias: Tensor | None = None, rows: range | None = None
    ) -> TritonWeight:
        whole_rows = matrix.shape[0]
        matrix, bias = shapes.take_rows(matrix, bias, rows)
        scheme = None
        order = None
        if isinstance(matrix, Quantised):
            scheme = matrix.scheme
            order = None if matrix.order is None else matrix.order.to(self._device)
            data = quantised.pack(matrix, self._device)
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
            whole_rows=whole_rows,
            rows=rows,
        )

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
        matrix, bias = shapes.take_rows(matrix, bias, weight.rows)
        shapes.replacement(weight, weight.scheme or weight.data.dtype, weight.order, matrix, bias)
        if weight.bias is not None:
            weight.bias.copy_(torch.zeros(()) if bias is None else bias)
        elif bias is not None:
            raise ValueError("The weight was packed without a bias, so it has no room for one.")
        if isinstance(matrix, Quantised):
            matrix = quantised.pack(matrix, self._device)
        weight.data.copy_(matrix)

    def embed(self, ids: Tensor, table: Weight, out: Tensor) -> None:
        shapes.embed(ids, table, out)
        table = shapes.narrow(table, TritonWeight)
        if table.scheme:
            quantised.dequantise(table.data, table.scheme, ids, out)
        else:
            torch.index_select(table.data, 0, ids, out=out)

    def matmul(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        shapes.matmul(x, weight, out)
        weight = shapes.narrow(weight, TritonWeight)
        if weight.order is not None:
            x = x.index_select(1, weight.order)
        self._dispatch.linear(x, weight, out)
