"""A dense product, as the tuner sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.chip import Chip
from dovetail_kernels.gpu.linear import tile_tables, tma
from dovetail_kernels.gpu.linear.matmul import matmul
from dovetail_kernels.gpu.linear.weight import MatmulInput, TritonWeight, type_name
from dovetail_kernels.gpu.tuning.tiles import Tile, TileRunner, TileTable
from dovetail_kernels.interface.rowwise import SILU, Gating

_TMA_BLOCK_M = 128
_ALIGNMENT = 16  # Triton compiles for whether a pointer or an integer is a multiple of this.


def gating_name(gating: Gating) -> str:
    if gating == SILU:
        return "silu"
    return f"gated({gating.slope:g},{gating.cubic:g},{gating.limit:g},{gating.offset:g})"


@dataclass(frozen=True)
class MatmulProblem:
    weight: TritonWeight
    gating: Gating | None
    input_dtype: torch.dtype
    output_dtype: torch.dtype
    output_stride: int
    output_offset: int
    """The elements between an aligned address and the output's first."""
    chip: Chip

    @classmethod
    def of(
        cls, x: MatmulInput, weight: TritonWeight, gating: Gating | None, out: Tensor, chip: Chip
    ) -> "MatmulProblem":
        offset = int(out.storage_offset()) % (_ALIGNMENT // out.itemsize)
        return cls(weight, gating, x.values.dtype, out.dtype, out.stride(0), offset, chip)

    @property
    def name(self) -> str:
        weight = self.weight
        words = [
            f"matmul {weight.out_features}x{weight.in_features} {weight.format_name}",
            f"{type_name(self.input_dtype)}>{type_name(self.output_dtype)}",
        ]
        if weight.span:
            words.append(f"span={weight.span}")
        if weight.bias is not None:
            words.append(f"bias={type_name(weight.bias.dtype)}")
        if self.gating:
            words.append(gating_name(self.gating))
        if self.output_stride % _ALIGNMENT:
            words.append(f"stride={self.output_stride}")
        if self.output_offset:
            words.append("unaligned")
        return " ".join(words)

    @property
    def plain_tile(self) -> Tile:
        return tile_tables.plain_tile(self.weight.scheme, self.input_dtype.itemsize)

    @property
    def default_tiles(self) -> TileTable:
        return tile_tables.default_tiles(self.weight, self.input_dtype.itemsize, self.chip)

    def candidates(self, rows: int) -> Sequence[Tile]:
        return tile_tables.candidates(self.weight, self.input_dtype.itemsize, rows)

    def sample(self, rows: int) -> TileRunner:
        weight = self.weight
        x = MatmulInput.random(rows, weight, self.input_dtype)
        columns = weight.out_features // 2 if self.gating else weight.out_features
        stride = max(self.output_stride, columns)
        storage = weight.data.new_empty(self.output_offset + rows * stride, dtype=self.output_dtype)
        out = storage.as_strided((rows, columns), (stride, 1), self.output_offset)
        counters = ArrivalCounters(out.device)

        def run(tile: Tile) -> Tensor:
            self.launch(x, out, tile, counters)
            return out

        return run

    def launch(self, x: MatmulInput, out: Tensor, tile: Tile, counters: ArrivalCounters) -> None:
        if self._takes_tma(tile):
            tma.matmul(x.values, self.weight, out, tile, self.chip, self.gating)
        else:
            matmul(x, self.weight, out, tile, counters, self.gating)

    def _takes_tma(self, tile: Tile) -> bool:
        """An fp32 result would need more shared memory on its way out than the stages leave."""
        weight = self.weight
        if tile.plain or tile.block_m < _TMA_BLOCK_M or not self.chip.has_tma:
            return False
        one_type = weight.data.dtype == self.input_dtype == self.output_dtype
        aligned = weight.in_features * weight.data.itemsize % _ALIGNMENT == 0
        return one_type and aligned and self.input_dtype.itemsize == 2
