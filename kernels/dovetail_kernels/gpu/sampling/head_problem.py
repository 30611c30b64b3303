"""The fused head, as the tuner sees it.

Its plain form writes the logits with the matmul, and reads them with the sampler's own kernels. So
the start-up check shows on each GPU that a token does not depend on which way it is drawn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.chip import Chip
from dovetail_kernels.gpu.linear import tile_tables
from dovetail_kernels.gpu.linear.matmul import matmul
from dovetail_kernels.gpu.linear.weight import MatmulInput, TritonWeight, type_name
from dovetail_kernels.gpu.rowwise.decoder import softcap
from dovetail_kernels.gpu.sampling import edits
from dovetail_kernels.gpu.sampling.fused_head import GatheredDraws, fused_head, gather_draws
from dovetail_kernels.gpu.sampling.ranking import row_blocks
from dovetail_kernels.gpu.sampling.sampler import find_block_ranks
from dovetail_kernels.gpu.tuning.tiles import Tile, TileRunner, TileTable
from dovetail_kernels.interface.sampling import DrawSettings, Masks
from dovetail_kernels.interface.step import Draws, OutputHead

_FLOAT_TILES = {
    16: Tile(16, 128, 128, num_warps=4, num_stages=3),
    32: Tile(32, 128, 64, num_warps=4, num_stages=5),
    64: Tile(64, 128, 64, num_warps=4, num_stages=4),
    math.inf: Tile(128, 128, 64, num_warps=4, num_stages=3),
}
"""Two of each fit a multiprocessor of Hopper, so that one multiplies while the other selects."""
_LARGE_QUANTISED_TILE = Tile(128, 128, 128, num_warps=8, num_stages=4)


@dataclass(frozen=True)
class HeadProblem:
    head: OutputHead
    weight: TritonWeight
    """That of `head`."""
    dtype: torch.dtype
    """That of the final states."""
    input_dtype: torch.dtype
    """That of the states as they are multiplied."""
    chip: Chip
    counters: ArrivalCounters

    @property
    def name(self) -> str:
        weight = self.weight
        words = [
            f"head {self.head.size}x{weight.in_features} {weight.format_name}",
            type_name(self.input_dtype),
        ]
        if weight.span:
            words.append(f"span={weight.span}")
        if self.head.cap:
            words.append("capped")
        if self.head.allowed is not None:
            words.append("masked")
        return " ".join(words)

    @property
    def plain_tile(self) -> Tile:
        return tile_tables.plain_tile(self.weight.scheme, self.input_dtype.itemsize)

    @property
    def default_tiles(self) -> TileTable:
        scheme = self.weight.scheme
        if self.input_dtype.itemsize == 4:
            return {math.inf: self.plain_tile._replace(block_n=self._block_n, plain=False)}
        tiles = dict(_FLOAT_TILES)
        if self.chip.capability != 90:  # Only Hopper's code fits the largest tile in four warps.
            tiles[math.inf] = tiles[math.inf]._replace(num_warps=8)
        if scheme:
            tiles = {rows: tile_tables.quantised_decode_tile(scheme, rows) for rows in (16, 32, 64)}
            # With spans or FP8 there is a second sum, and no registers for a larger tile.
            is_heavy = self.weight.span or scheme.code == "e4m3"
            tiles[math.inf] = tiles.pop(64) if is_heavy else _LARGE_QUANTISED_TILE
        return {
            max_rows: tile_tables.fitted(tile._replace(block_n=self._block_n), scheme, self.chip)
            for max_rows, tile in tiles.items()
        }

    def candidates(self, rows: int) -> Sequence[Tile]:
        tiles = tile_tables.candidates(self.weight, self.input_dtype.itemsize, rows)
        return [tile for tile in tiles if tile.block_n == self._block_n and not tile.split_k]

    def sample(self, rows: int) -> TileRunner:
        x = MatmulInput.random(rows, self.weight, self.input_dtype)
        logits = self.head.logits
        scratch = logits.new_empty((rows, logits.stride(0)))[:, : logits.shape[1]]
        head = self.head._replace(logits=scratch)
        hidden = logits.new_empty((rows, self.weight.in_features), dtype=self.dtype)
        draws = _sample_draws(rows, logits.device)
        gathered = gather_draws(hidden, draws.rows, draws, head.size)
        num_blocks = -(-head.size // self._block_n)
        return lambda tile: self._block_ranks(x, head, gathered, tile)[:, :num_blocks]

    def run(self, x: MatmulInput, draws: GatheredDraws, tile: Tile) -> Tensor:
        """The rank that each block of tokens offers to each draw."""
        return self._block_ranks(x, self.head, draws, tile)

    @property
    def _block_n(self) -> int:
        return row_blocks(self.head.size).block_v

    def _block_ranks(
        self, x: MatmulInput, head: OutputHead, draws: GatheredDraws, tile: Tile
    ) -> Tensor:
        if not tile.plain:
            return fused_head(x, self.weight, head, draws, tile)
        logits = head.logits[: len(draws.kinds)]
        matmul(x, self.weight, logits, tile, self.counters)
        if head.cap:
            softcap(logits, head.cap)
        logits = logits[:, : head.size]
        if head.allowed is not None:
            edits.mask(logits, Masks(head.allowed[None], torch.zeros_like(draws.kinds)))
        return find_block_ranks(logits, draws.settings)


def _sample_draws(rows: int, device: torch.device) -> Draws:
    """Unfiltered, greedy and filtered draws in turn. The last few of many take no noise."""
    indices = torch.arange(rows, device=device)
    top_k = indices % 3
    top_k[max(rows - 5, 1) :].clamp_(min=1)
    ones = torch.ones(rows, dtype=torch.float64, device=device)
    settings = DrawSettings(
        temperature=0.7 * ones,
        top_p=ones,
        min_p=0 * ones,
        top_k=top_k,
        seed=indices,
        counter=indices,
    )
    return Draws(rows=indices.int(), cells=indices.int(), settings=settings)
