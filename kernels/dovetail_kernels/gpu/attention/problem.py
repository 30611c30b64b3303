"""The tiles of attention, for the tuner."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.attention import paged, work_list
from dovetail_kernels.gpu.attention.paging import PAGE_SIZE, TritonCache
from dovetail_kernels.gpu.attention.work_list import Tiling, block_size
from dovetail_kernels.gpu.chip import current_chip
from dovetail_kernels.gpu.tuning.tiles import Tile, TileRunner, TileTable
from dovetail_kernels.interface.attention import Heads, PagedBatch, StepShape
from dovetail_kernels.kv_pages import CODE_DTYPE, SCALE_DTYPE

_BLOCK_BYTES = 16 << 10  # The smallest GPUs' shared memory holds two blocks of keys and of values.
_SAMPLE_BYTES = 64 << 20  # This is more than an H100's L2 cache.
_SAMPLE_DECODE_ROWS = 192
_RANDOM_PAGES = 64


class AttentionProblem:
    """Attention for one shape of heads. Windows, sinks and encoders share its compiled kernels.

    A launch has the registers of its largest tile, even for its decode rows. So a few rows get no
    prefill tile, and up to a full batch they get one that leaves room for two programs on an SM.
    """

    def __init__(
        self,
        heads: Heads,
        dtype: torch.dtype,
        device: torch.device,
        programs: int,
        counters: ArrivalCounters,
        scale_pitch: int = 0,
    ) -> None:
        """Only an FP8 cache has a `scale_pitch`."""
        self._scale_pitch = scale_pitch
        self._heads = heads
        self._dtype = dtype
        self._device = device
        self._programs = programs
        self._counters = counters
        self._chip = current_chip()
        self._block_d = block_size(heads.dim)
        self.name = (
            f"attention {heads.query}/{heads.kv}x{heads.dim} {str(dtype).removeprefix('torch.')}"
        )
        if scale_pitch:
            self.name += f" fp8/{scale_pitch}"

    @property
    def plain_tile(self) -> Tile:
        return self._tile(0, num_warps=4)._replace(split_k=False, plain=True)

    @property
    def default_tiles(self) -> TileTable:
        decode_only = self._tile(0, num_warps=4)
        largest = self._tile(128, num_warps=8)
        if self._block_d > 128:  # Four warps have too few registers for 64 such queries.
            return {32: decode_only, math.inf: largest}
        return {32: decode_only, 512: self._tile(64, num_warps=4), math.inf: largest}

    def candidates(self, rows: int) -> Sequence[Tile]:
        shapes = [(0, 4), (0, 8)] if rows <= 256 else []
        if rows * self._heads.group > 16:
            shapes += [(64, 4), (128, 8)]
        tiles = [self._tile(queries, num_warps) for queries, num_warps in shapes]
        staged = [tile._replace(num_stages=stages) for tile in tiles for stages in (2, 3, 4)]
        return list(dict.fromkeys(staged))

    def sample(self, rows: int) -> TileRunner:
        """Decode rows with contexts of many lengths, and a chunk of a long prompt.

        The longest are split on this GPU. A tile's first run uploads its work list.
        """
        decode_rows = min(rows - rows // 4, _SAMPLE_DECODE_ROWS)
        longest = 10 * self._programs
        starts = [int(longest / math.sqrt(row + 1)) for row in range(decode_rows)]
        counts = [1] * decode_rows
        if rows > decode_rows:
            starts.append(2 * longest)
            counts.append(rows - decode_rows)
        step = StepShape(np.array(starts), np.array(counts), rows, len(counts))

        num_pages = (step.starts + step.counts) // PAGE_SIZE.value + 1
        cache = self._random_cache(int(num_pages.sum()))
        pages = self._upload(
            np.random.default_rng(0).permutation(num_pages.sum()) % len(cache.keys)
        )
        first_page = self._upload((num_pages.cumsum() - num_pages).repeat(counts))
        first_rows = step.counts.cumsum() - step.counts
        positions = self._upload((step.starts - first_rows).repeat(counts) + np.arange(rows))
        qkv = torch.randn(rows, self._heads.fused_width, dtype=self._dtype, device=self._device)
        out = qkv.new_empty(rows, self._heads.query * self._heads.dim)

        @functools.cache
        def planned(tile: Tile) -> PagedBatch:
            work = work_list.plan(self.tiling(tile), step, window=None)
            return PagedBatch(positions, first_page, pages, self._upload(work))

        def run(tile: Tile) -> Tensor:
            paged.attention(qkv, planned(tile), cache, out, self.tiling(tile), self._counters)
            return out

        return run

    def tiling(self, tile: Tile) -> Tiling:
        return Tiling(self._heads, tile, self._programs, self._register_limit())

    def _register_limit(self) -> int | None:
        """Left to itself in these cases, ptxas would take fewer registers and spill."""
        fp8 = self._scale_pitch > 0
        if self._dtype == torch.float32:
            return 255 if fp8 else 128
        small_fp8_on_sm_80 = fp8 and self._block_d <= 64 and self._chip.capability == 80
        return 255 if self._block_d > 128 or small_fp8_on_sm_80 else None

    def _tile(self, max_queries: int, num_warps: int) -> Tile:
        """The largest tile whose two accumulators leave room in the registers for the scores.

        It is at least a decode tile. All tiles have the same keys in a block, since each block
        rescales the sums.
        """
        block_n = min(max(_BLOCK_BYTES // (self._block_d * self._dtype.itemsize), 16), 64)
        # Widening FP8 codes takes registers, of which large heads and sm_80 have none to spare.
        fp8 = self._scale_pitch > 0
        if self._dtype == torch.float32:  # Without tensor cores, the operands take registers too.
            num_warps = 8
            acc_per_thread = 8
            block_n = 16 if fp8 else block_n
        elif fp8 and self._block_d > 256:
            num_warps = 8
            acc_per_thread = 32
        elif fp8 and self._chip.capability < 90:
            acc_per_thread = 32
        elif self._chip.shared_bytes < 128 << 10 or (self._chip.capability < 90 and num_warps == 4):
            acc_per_thread = 32  # More would not fit in shared memory, or would spill.
        else:
            acc_per_thread = 64
        queries = min(32 * num_warps * acc_per_thread // self._block_d, max_queries)
        return Tile(
            block_m=max(queries, block_size(self._heads.group)),
            block_n=block_n,
            block_k=self._block_d,
            num_warps=num_warps,
            num_stages=2 if fp8 and self._block_d == 256 and queries >= 64 else 3,
            split_k=True,
        )

    def _random_cache(self, pages: int) -> TritonCache:
        shape = (2, _RANDOM_PAGES, self._heads.kv, PAGE_SIZE.value, self._heads.dim)
        random_pages = torch.randn(shape, dtype=self._dtype, device=self._device)
        if self._scale_pitch:
            random_pages = random_pages.to(torch.float8_e4m3fn).view(CODE_DTYPE)
        copies = min(pages // _RANDOM_PAGES, _SAMPLE_BYTES // random_pages.nbytes)
        keys, values = random_pages.repeat(1, max(copies, 1), 1, 1, 1)
        cache = TritonCache(self._heads, keys, values, self._dtype)
        if not self._scale_pitch:
            return cache
        scales = torch.rand(len(keys), self._heads.kv, self._scale_pitch, 2, device=self._device)
        return replace(cache, scales=(scales + 0.5).to(SCALE_DTYPE), scale_pitch=self._scale_pitch)

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int32)).to(self._device)
