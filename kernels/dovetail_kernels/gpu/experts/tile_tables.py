"""The tiles of the experts' products. They follow the load: an expert's mean number of copies.

The float tiles follow those that SGLang measured on an H100 for 128 experts. The quantised ones are
those of a dense layer. `split_k` marks a tile that adds up the rows' copies itself.
"""

import math
from collections.abc import Iterator

import triton

from dovetail_kernels.gpu.chip import Chip
from dovetail_kernels.gpu.linear.tile_tables import fitted, plain_tile, quantised_decode_tile
from dovetail_kernels.gpu.linear.weight import TritonWeight
from dovetail_kernels.gpu.tuning.tiles import Tile, TileTable
from dovetail_kernels.quantised import Scheme

_MOST_LOAD_COMBINED = 64
"""Above this, a tile has a multiprocessor to itself, whose tensor cores would idle as it adds."""

_MOST_LONE_ROWS = 4
"""Above this, too many rows share an expert for tiles of a single copy to be worth timing."""

_FLOAT_TILES = {
    0.5: Tile(16, 64, 128, num_warps=4, num_stages=4),
    8: Tile(16, 128, 128, num_warps=4, num_stages=3),
    16: Tile(32, 128, 128, num_warps=4, num_stages=2),
    64: Tile(64, 128, 64, num_warps=4, num_stages=3),
    math.inf: Tile(128, 256, 64, num_warps=8, num_stages=4),
}
"""Each is under the highest load that it is chosen for."""


def _narrowed(tile: Tile) -> Tile:
    """Half of a tile whose 8 warps would have a multiprocessor to themselves.

    Two halves fit on one, so that one multiplies while the other finds its rows or stores them.
    """
    if tile.num_warps < 8 or tile.block_k < 256:
        return tile
    return tile._replace(block_n=tile.block_n // 2, num_warps=4, num_stages=3)


def _quantised_tiles(scheme: Scheme) -> TileTable:
    return {
        8: _narrowed(quantised_decode_tile(scheme, 16)),
        16: _narrowed(quantised_decode_tile(scheme, 32)),
        64: quantised_decode_tile(scheme, 64),
        math.inf: Tile(64 if scheme.code == "e4m3" else 128, 128, 128, num_warps=8, num_stages=4),
    }


def default_tiles(
    stack: TritonWeight, itemsize: int, top_k: int, combines: bool, chip: Chip
) -> TileTable:
    scheme = stack.scheme
    by_load = _quantised_tiles(scheme) if scheme else _FLOAT_TILES
    if itemsize == 4:
        by_load = dict.fromkeys((_MOST_LOAD_COMBINED, math.inf), plain_tile(scheme, itemsize))
    tiles = {
        load: fitted(tile, scheme, chip)._replace(split_k=combines and load <= _MOST_LOAD_COMBINED)
        for load, tile in by_load.items()
    }
    lone = tiles[min(tiles)]._replace(block_m=1)
    if 2 * top_k * triton.cdiv(stack.out_features, lone.block_n) < chip.multiprocessors:
        lone = lone._replace(block_n=max(lone.block_n // 2, 64 if scheme else 32), num_warps=4)

    table: dict[float, Tile] = {1: lone}
    for load, tile in tiles.items():
        max_rows = load if load == math.inf else int(load * len(stack.data) / top_k)
        table.setdefault(max(max_rows, 1), tile)
    return table


def candidates(
    stack: TritonWeight, itemsize: int, top_k: int, combines: bool, rows: int
) -> list[Tile]:
    if itemsize == 4:
        return []
    load = triton.cdiv(rows * top_k, len(stack.data))
    largest = min(max(triton.next_power_of_2(2 * load), 16), 128)
    block_ms = [block_m for block_m in (largest // 2, largest) if block_m >= 16]
    if rows <= _MOST_LONE_ROWS:
        block_ms = [1] if rows == 1 else [1, 16]
    return [
        tile._replace(split_k=split_k)
        for block_m in block_ms
        for tile in _candidates(stack.scheme, block_m)
        for split_k in _splits(combines, block_m)
    ]


def _splits(combines: bool, block_m: int) -> tuple[bool, ...]:
    return (False, True) if combines and block_m >= 64 else (combines,)


def _candidates(scheme: Scheme | None, block_m: int) -> Iterator[Tile]:
    if block_m >= 64:
        for block_n, num_warps in ((128, 4), (128, 8), (64, 4) if scheme else (256, 8)):
            if not scheme or block_m * block_n <= 2048 * num_warps:
                yield Tile(block_m, block_n, 128 if scheme else 64, num_warps, num_stages=3)
                yield Tile(block_m, block_n, 128 if scheme else 64, num_warps, num_stages=4)
        return
    for block_n, num_warps in ((64, 4), (128, 4), (128, 8) if scheme else (32, 4)):
        yield Tile(block_m, block_n, 128, num_warps, num_stages=3)
        yield Tile(block_m, block_n, 128, num_warps, num_stages=5)
        yield Tile(block_m, block_n, 256, num_warps, num_stages=3)
