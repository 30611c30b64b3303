"""Linear methods: how a matrix in one storage format is fused, compared and packed.

The loader gives each matrix its method, so one model can mix formats and no layer asks which it
has. A packed `Weight` carries its format on to the kernels, which choose how to multiply by it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.sampling import Screen
from dovetail_kernels.quantised import SCHEMES, Quantised, Scheme, format_of

Packable = Tensor | Quantised
"""A matrix as the kernels take it."""


def describe(matrix: Packable) -> str:
    """Its shape and format in words, which are the same for any that could overwrite it."""
    rows, columns = matrix.shape
    words = f"a {rows} by {columns} matrix in {format_of(matrix)}"
    if isinstance(matrix, Quantised) and matrix.order is not None:
        words += f", in the column order {hash(tuple(matrix.order.tolist())):x}"
    return words


class Packer(Protocol):
    """Where a method puts its matrices, and a layer its other values. See `packers.py`."""

    def pack(self, matrix: Packable, bias: Tensor | None = None) -> Weight: ...

    def pack_stack(self, matrices: Sequence[Packable], biases: Tensor | None = None) -> Weight: ...

    def pack_screen(self, matrix: Tensor) -> Screen: ...

    def keep(self, tensor: Tensor) -> Tensor:
        """The tensor to hold for these values, which are on the device."""

    def constant(self, name: str, value: float) -> float:
        """A number that is captured with the kernels' launches, so that it can never change."""

    def ties_head(self, equals_embedding: bool) -> bool:
        """Whether the head and the embedding are one weight."""


class LinearMethod(Protocol):
    """Matrices whose methods are equal can be fused into one weight."""

    def concatenate(self, parts: list[Any]) -> Any:
        """One matrix with the rows of all the parts."""

    def select(self, data: Any, rows: Tensor) -> Any: ...

    def equal(self, a: Any, b: Any) -> bool: ...

    def pack(self, packer: Packer, data: Any, bias: Tensor | None, dtype: torch.dtype) -> Weight:
        """Copy a matrix to the device, for a model that computes in `dtype`."""

    def pack_stack(
        self, packer: Packer, parts: list[Any], biases: Tensor | None, dtype: torch.dtype
    ) -> Weight:
        """`pack` a matrix for each expert."""

    def pack_screen(self, packer: Packer, data: Any, dtype: torch.dtype) -> Screen | None:
        """A screen for a head, if it would be much smaller than the head itself."""


class Matrix(NamedTuple):
    """An `[out_features, in_features]` matrix as it was read. Only its method looks at `data`."""

    method: LinearMethod
    data: Any

    def select(self, rows: Tensor | None) -> "Matrix":
        """None selects them all."""
        return self if rows is None else Matrix(self.method, self.method.select(self.data, rows))

    def equals(self, other: "Matrix") -> bool:
        same_format = self.method == other.method
        return self is other or (same_format and self.method.equal(self.data, other.data))


@dataclass(frozen=True)
class FloatMethod:
    def concatenate(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts)

    def select(self, data: Tensor, rows: Tensor) -> Tensor:
        """Adjacent rows are a view, so that a rank makes no copy of its share of a file."""
        first = int(rows[0])
        adjacent = rows.equal(torch.arange(first, first + len(rows)))
        return data[first : first + len(rows)] if adjacent else data[rows]

    def equal(self, a: Tensor, b: Tensor) -> bool:
        return torch.equal(a, b)

    def pack(self, packer: Packer, data: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Weight:
        return packer.pack(data.to(dtype), bias)

    def pack_stack(
        self, packer: Packer, parts: list[Tensor], biases: Tensor | None, dtype: torch.dtype
    ) -> Weight:
        return packer.pack_stack([part.to(dtype) for part in parts], biases)

    def pack_screen(self, packer: Packer, data: Tensor, dtype: torch.dtype) -> Screen | None:
        divides = data.shape[1] % SCHEMES["Q8_0"].block == 0
        return packer.pack_screen(data.to(dtype)) if divides else None


@dataclass(frozen=True)
class BlockMethod:
    """Codes with a scale for each block, as in GGUF. They stay quantised in memory."""

    scheme: Scheme
    order: bytes = field(default=b"", repr=False)
    """That of the columns, if they were sorted. Matrices in different orders cannot be fused."""

    def concatenate(self, parts: list[Quantised]) -> Quantised:
        return Quantised.stack(parts)

    def select(self, data: Quantised, rows: Tensor) -> Quantised:
        return data.select(rows)

    def equal(self, a: Quantised, b: Quantised) -> bool:
        pairs = zip(a.tensors, b.tensors, strict=True)
        return all(torch.equal(x, y) for x, y in pairs if x is not None and y is not None)

    def pack(
        self, packer: Packer, data: Quantised, bias: Tensor | None, dtype: torch.dtype
    ) -> Weight:
        return packer.pack(data, bias)

    def pack_stack(
        self, packer: Packer, parts: list[Quantised], biases: Tensor | None, dtype: torch.dtype
    ) -> Weight:
        return packer.pack_stack(parts, biases)

    def pack_screen(self, packer: Packer, data: Quantised, dtype: torch.dtype) -> None:
        return None
