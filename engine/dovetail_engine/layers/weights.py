"""What a layer loads its weights through."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dovetail_engine.layers.linear_methods import Matrix, Packer
from dovetail_engine.layers.packers import FirstPacker
from dovetail_engine.layers.rope import Rope, long_rope_offset
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.sampling import Screen

RopeTables = dict[tuple[Rope, int], Tensor]
"""By the rope and the size of a head."""


class TensorSource(Protocol):
    """A checkpoint's tensors, under their names in transformers. Each can be taken once."""

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor: ...

    def take_matrix(
        self, name: str, rows: int, columns: int, selected: Tensor | None = None
    ) -> Matrix:
        """A projection's or an embedding's weight, in the format that it is stored in.

        With `selected`, it has only those rows. The others stay unread if the format allows.
        """

    def take_stack(
        self,
        name: str,
        count: int,
        rows: int,
        columns: int,
        transposed: bool = False,
        selected: Tensor | None = None,
    ) -> list[Matrix]:
        """`take_matrix`, for a tensor that holds a matrix for each of `count` experts.

        With `transposed`, each is stored as `[columns, rows]` floats.
        """

    def discard(self, *prefixes: str) -> None:
        """Leave any tensors with these prefixes unread."""

    def bytes_of(self, prefix: str, dtype: torch.dtype) -> int:
        """What the tensors with this prefix take in memory, with float matrices in `dtype`."""

    def check_all_taken(self, ignored: tuple[str, ...] = ()) -> None:
        """Refuse a checkpoint that has a tensor left, unless its prefix is one of `ignored`."""


class Projection(NamedTuple):
    matrix: Matrix
    bias: Tensor | None = None

    def select(self, rows: Tensor | None) -> "Projection":
        """The projection onto just these outputs, or all of them."""
        if rows is None:
            return self
        return Projection(self.matrix.select(rows), None if self.bias is None else self.bias[rows])


class Stack(NamedTuple):
    """A projection for each expert."""

    matrices: list[Matrix]
    biases: Tensor | None = None


def _fused(matrices: Sequence[Matrix]) -> Any:
    parts = [matrix.data for matrix in matrices]
    return matrices[0].method.concatenate(parts) if len(parts) > 1 else parts[0]


class WeightLoader:
    """Moves tensors from a checkpoint to one device, for a context of `positions` tokens."""

    def __init__(
        self,
        source: TensorSource,
        kernels: Kernels,
        dtype: torch.dtype,
        positions: int,
        short_window: int = 0,
        *,
        packer: Packer | None = None,
        rope_tables: RopeTables | None = None,
    ) -> None:
        """An update passes a packer that writes in place, and the tables of the first load."""
        self.source = source
        self.packer = packer or FirstPacker(kernels)
        self._kernels = kernels
        self._dtype = dtype
        self._positions = positions
        self._short_window = short_window
        self._rope_tables = {} if rope_tables is None else rope_tables
        self._shared: dict[str, Projection] = {}

    def vector(self, name: str, *shape: int) -> Tensor:
        """A copy on the device, in fp32. A layer may change it in place while it loads."""
        stored = self.source.take(name, *shape)
        return self.keep(stored.to(self._kernels.device, torch.float32, copy=True))

    def keep(self, tensor: Tensor) -> Tensor:
        """A tensor that a layer derives from its weights passes here, so that updates reach it."""
        return self.packer.keep(tensor)

    def ones(self, width: int) -> Tensor:
        """The weight of a norm that has none."""
        return torch.ones(width, device=self._kernels.device)

    def constant(self, name: str, shape: tuple[int, ...] = (1,)) -> float:
        """A stored number that kernels take as an argument. An update may not change it."""
        return self.packer.constant(name, float(self.source.take(name, *shape)))

    def kv_scales(self, name: str, heads: int, selected: Tensor | None = None) -> Tensor | None:
        """A layer's scale for each KV head, if the cache is FP8 and the checkpoint has one."""
        wanted = self._kernels.kv_cache_dtype == "fp8" and name in self.source
        return self.keep_some(self.vector(name, heads), selected) if wanted else None

    def keep_some(self, vector: Tensor, selected: Tensor | None) -> Tensor:
        """A rank's values of what `vector` gave. None selects them all."""
        return vector if selected is None else self.keep(vector[selected])

    def projection(
        self, name: str, rows: int, columns: int, bias: bool, selected: Tensor | None = None
    ) -> Projection:
        if name in self._shared:
            return self._shared[name].select(selected)
        matrix = self.source.take_matrix(f"{name}.weight", rows, columns, selected)
        if not bias:
            return Projection(matrix)
        biases = self.source.take(f"{name}.bias", rows)
        return Projection(matrix, biases if selected is None else biases[selected])

    @contextlib.contextmanager
    def sharing(self, name: str, rows: int, columns: int, bias: bool) -> Iterator[None]:
        """Inside it, this projection can be taken more than once."""
        self._shared[name] = self.projection(name, rows, columns, bias)
        try:
            yield
        finally:
            del self._shared[name]

    def pack(self, parts: Sequence[Projection]) -> Weight:
        """Fuse projections that have the same method into one weight."""
        matrices = [part.matrix for part in parts]
        biases = [part.bias for part in parts if part.bias is not None]
        bias = torch.cat(biases).to(self._dtype) if biases else None
        return matrices[0].method.pack(self.packer, _fused(matrices), bias, self._dtype)

    def part_of(self, weight: Weight, whole_rows: int) -> Weight:
        """The weight as a rank's rows of a matrix that has so many, unless it has them all."""
        if weight.out_features == whole_rows:
            return weight
        return self._kernels.linear.part_of(weight, whole_rows)

    def pack_stack(self, stacks: Sequence[Stack]) -> Weight:
        """Fuse stacks that have the same method, expert by expert, into one weight."""
        fused = [_fused(matrices) for matrices in zip(*(s.matrices for s in stacks), strict=True)]
        biases = [stack.biases for stack in stacks if stack.biases is not None]
        bias = torch.cat(biases, dim=1).to(self._dtype) if biases else None
        return stacks[0].matrices[0].method.pack_stack(self.packer, fused, bias, self._dtype)

    def pack_screen(self, head: Matrix) -> Screen | None:
        return head.method.pack_screen(self.packer, head.data, self._dtype)

    def pack_floats(self, name: str, rows: int, columns: int, bias: Tensor | None = None) -> Weight:
        """For a matrix that is never quantised at load, such as a router."""
        return self.packer.pack(self.source.take(name, rows, columns).to(self._dtype), bias)

    def pack_tensor(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        """For floats that are stored in another shape or order."""
        bias = None if bias is None else bias.to(self._dtype)
        return self.packer.pack(matrix.contiguous().to(self._dtype), bias)

    def rope_table(self, rope: Rope, dim: int) -> Tensor:
        """Layers that rotate alike share one table.

        With a short window, the rows for short sequences are followed by those for long ones.
        """
        if (rope, dim) not in self._rope_tables:
            table = rope.table(self._positions, dim, long=self._short_window > 0)
            if self._short_window:
                offset = long_rope_offset(self._short_window, self._kernels.attention.page_size)
                table = torch.cat([rope.table(offset, dim), table])
            self._rope_tables[rope, dim] = table.to(self._kernels.device)
        return self._rope_tables[rope, dim]
