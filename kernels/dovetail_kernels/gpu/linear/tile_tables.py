"""The tiles of a product, by its format and its row count.

The float tiles follow those that vLLM measured on Hopper for its invariant matmul. Its tables come
down to one rule, which is kept here: take the largest tile that still gives most multiprocessors a
program. The largest is from Triton's matmul tutorial. The quantised tiles are chosen by their
machine code.

A quantised tile has at least 64 outputs and 16 rows, so that it gets one tensor-core instruction at
any row count. Triton orders a dequantised K differently for the other instruction.
"""

import itertools
import math
from collections.abc import Iterator

import triton

from dovetail_kernels.gpu.chip import Chip
from dovetail_kernels.gpu.linear.weight import TritonWeight
from dovetail_kernels.gpu.tuning.tiles import Tile, TileTable
from dovetail_kernels.quantised import Scheme

_ROW_COUNTS = 16, 32, 64, 128, 256, 1024, math.inf
_MANY_ROWS = 4096  # This stands for the last.
_BUSY_SHARE = 0.7

_FLOAT_TILES = (
    Tile(128, 256, 64, num_warps=8, num_stages=3),
    Tile(128, 128, 64, num_warps=8, num_stages=5),
    Tile(128, 64, 128, num_warps=4, num_stages=4),
    Tile(64, 128, 128, num_warps=4, num_stages=4),
    Tile(64, 64, 128, num_warps=4, num_stages=5),
    Tile(32, 128, 128, num_warps=4, num_stages=5),
    Tile(32, 64, 128, num_warps=4, num_stages=5),
    Tile(32, 32, 128, num_warps=4, num_stages=5),
    Tile(16, 64, 128, num_warps=4, num_stages=5),
    Tile(16, 32, 128, num_warps=4, num_stages=5),
    Tile(16, 16, 256, num_warps=4, num_stages=5),
)
"""From the fastest for each product to the one that makes the most programs."""


def _quantised_tiles(scheme: Scheme) -> tuple[Tile, ...]:
    """Those that sum all of K, in the same order as `_FLOAT_TILES`."""
    small = Tile(64, 64, 128, num_warps=4, num_stages=4)
    if scheme.code == "e4m3":
        # It has a third accumulator, for each group. One of 128 by 128 would spill.
        return Tile(64, 128, 128, num_warps=8, num_stages=4), small
    return Tile(128, 128, 128, num_warps=8, num_stages=4), small


def quantised_decode_tile(scheme: Scheme, block_m: int) -> Tile:
    """A thread's fixed cost for each step is large, so it takes as many weights as it can hold."""
    if scheme.code == "e4m3":
        return Tile(block_m, 128, 128, num_warps=4 if block_m == 16 else 8, num_stages=5)
    if block_m > 32:
        return Tile(block_m, 128, 128, num_warps=8, num_stages=4)
    light = scheme.bits == 4 and not scheme.has_sub_scales
    return Tile(block_m, 128, 256, num_warps=4 if light and block_m == 16 else 8, num_stages=4)


def plain_tile(scheme: Scheme | None, itemsize: int) -> Tile:
    """`itemsize` is that of an activation. fp32 uses no tensor cores, and has only this tile."""
    if itemsize == 4:
        block_k = scheme.group if scheme and scheme.code == "e4m3" else 32
        return Tile(16, 64, block_k, num_warps=8, num_stages=2, plain=True)
    return Tile(64, 64, 128 if scheme else 64, num_warps=4, num_stages=2, plain=True)


def fitted(tile: Tile, scheme: Scheme | None, chip: Chip) -> Tile:
    """The tile, with as many of its stages as the chip's shared memory holds."""
    weight_bytes = scheme.block_bytes / scheme.block if scheme else 2
    stage_bytes = tile.block_k * (2 * tile.block_m + weight_bytes * tile.block_n)
    free_bytes = chip.shared_bytes
    if scheme and chip.capability != 90:
        # Only on Hopper does Triton keep a dequantised tile in registers all the way to the dot.
        free_bytes -= 2 * tile.block_n * tile.block_k
    stages = int(free_bytes // stage_bytes)
    if stages < 3 and tile.block_k > (128 if scheme else 16):
        return fitted(tile._replace(block_k=tile.block_k // 2), scheme, chip)
    return tile._replace(num_stages=max(min(tile.num_stages, stages), 2))


def _default_tile(weight: TritonWeight, rows: int, chip: Chip) -> Tile:
    def fills_the_chip(tile: Tile) -> bool:
        programs = triton.cdiv(rows, tile.block_m) * triton.cdiv(weight.out_features, tile.block_n)
        # The largest tile runs alone on a multiprocessor, so its last wave must not count for much.
        waves = 4 if tile.block_n > 128 else _BUSY_SHARE
        return tile.block_m <= rows and programs >= waves * chip.multiprocessors

    scheme = weight.scheme
    if scheme is None:
        tiles = [tile for tile in _FLOAT_TILES if 4 * tile.block_m >= min(rows, 128)]
        return next(filter(fills_the_chip, tiles), tiles[-1])
    split = quantised_decode_tile(scheme, min(rows, 64))._replace(split_k=weight.span is not None)
    return split if rows <= 64 else next(filter(fills_the_chip, _quantised_tiles(scheme)), split)


def default_tiles(weight: TritonWeight, itemsize: int, chip: Chip) -> TileTable:
    if itemsize == 4:
        return {math.inf: plain_tile(weight.scheme, itemsize)}

    def tile_for(max_rows: float) -> Tile:
        tile = _default_tile(weight, int(min(max_rows, _MANY_ROWS)), chip)
        return fitted(tile, weight.scheme, chip)

    return {max(run): tile for tile, run in itertools.groupby(_ROW_COUNTS, tile_for)}


def candidates(weight: TritonWeight, itemsize: int, rows: int) -> list[Tile]:
    if itemsize == 4:
        return []
    largest = min(max(triton.next_power_of_2(rows), 16), 256)
    block_ms = [block_m for block_m in (largest // 2, largest) if block_m >= 16]
    if weight.scheme is None:
        return [tile for block_m in block_ms for tile in _float_candidates(block_m)]
    splits = (False, True) if weight.span and rows <= 256 else (False,)
    return [
        tile._replace(split_k=split_k)
        for block_m in block_ms
        for tile in _quantised_candidates(block_m)
        for split_k in splits
    ]


def _float_candidates(block_m: int) -> Iterator[Tile]:
    if block_m <= 64:
        for block_n in (16, 32, 64, 128):
            yield Tile(block_m, block_n, 128, num_warps=4, num_stages=5)
            yield Tile(block_m, block_n, 256, num_warps=4, num_stages=3)
    else:
        for block_n, num_warps in ((64, 4), (128, 4), (128, 8), (256, 8)):
            if block_m * block_n <= 4096 * num_warps:
                yield Tile(block_m, block_n, 64, num_warps, num_stages=4)
                yield Tile(block_m, block_n, 128, num_warps, num_stages=3)


def _quantised_candidates(block_m: int) -> Iterator[Tile]:
    for block_n, num_warps in ((64, 4), (128, 8), (128, 4)):
        if block_m * block_n <= 4096 * num_warps:
            yield Tile(block_m, block_n, 128, num_warps, num_stages=4)
            if block_m <= 32:
                yield Tile(block_m, block_n, 256, num_warps, num_stages=3)
