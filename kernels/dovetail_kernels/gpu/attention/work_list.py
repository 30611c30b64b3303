"""Plans a step's attention on the host, as a work list that the kernels read from the device.

A sequence's rows are cut into tiles. A tile's context is counted in spans, which lie at fixed
positions, and a tile with more than its share of them is split over several programs. The grid and
the scratch memory follow from bounds alone, so one CUDA graph serves every step of a size.
"""

from dataclasses import dataclass

import numpy as np

from dovetail_kernels.interface.attention import Heads, StepShape

ITEM_WIDTH = 4
"""An item holds a tile's first row, its row count, the number of a split, and the splits in all."""

_MAX_SPLITS = 32
_KEYS_PER_QUERY = 8  # A split reads at least so many, or writing its part would cost too much.


def _block_size(least: int) -> int:
    """A side of a tile. Tensor cores take none under 16."""
    return max(16, 1 << (least - 1).bit_length())


@dataclass(frozen=True)
class Tiling:
    """How attention is cut up for a model and a GPU. Nothing in it depends on the step."""

    heads: Heads
    itemsize: int
    programs: int
    """How many programs keep the GPU busy."""
    batch_invariant: bool

    @property
    def block_d(self) -> int:
        return _block_size(self.heads.dim)

    @property
    def _max_block(self) -> int:
        """The rows that fit in 16 KiB, so that the smallest GPUs' shared memory holds a few."""
        return max(16, min(64, 16384 // (self.block_d * self.itemsize)))

    @property
    def block_n(self) -> int:
        """The keys in a block. With `batch_invariant`, a second softmax needs their registers."""
        crowded = self.batch_invariant and self.block_d > 64
        return max(16, self._max_block // 2) if crowded else self._max_block

    @property
    def block_m(self) -> int:
        """The queries in a tile: each token has one for every head that shares the KV head."""
        return max(self._max_block, _block_size(self.heads.group))

    @property
    def tile_tokens(self) -> int:
        return self.block_m // self.heads.group

    @property
    def num_warps(self) -> int:
        """With fewer, the kernel would spill registers."""
        if self.heads.dim > 256 or self.max_registers:
            return 16
        return 4 if self.itemsize == 2 else 8

    @property
    def max_registers(self) -> int | None:
        """For fp32 heads of this size, ptxas would stop at fewer registers and spill."""
        return 128 if self.itemsize == 4 and self.block_d == 64 else None

    @property
    def span(self) -> int:
        """With `batch_invariant` every span costs a merge, so they are longer."""
        return 512 if self.batch_invariant else 128

    @property
    def spare_items(self) -> int:
        """How many items splitting may add to a step."""
        return max(self.programs // self.heads.kv, 1)

    @property
    def max_splits(self) -> int:
        """Parts are merged one after another, which pays only up to a point if they are short."""
        return self.spare_items + 1 if self.batch_invariant else _MAX_SPLITS

    def max_items(self, rows: int, sequences: int) -> int:
        tiles = min(rows, sequences + rows // self.tile_tokens)
        return tiles + min(self.spare_items, tiles * (self.max_splits - 1))

    def max_parts(self, rows: int) -> int:
        """Each row of a split tile leaves one part for each split."""
        added = min(self.spare_items * min(self.tile_tokens, rows), rows * (self.max_splits - 1))
        return min(rows, added) + added


def items_offset(rows: int) -> int:
    """Where a work list's items start. Before them are the bounds of each row's parts."""
    return (rows // ITEM_WIDTH + 1) * ITEM_WIDTH


def _expand_runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths end to end: each element's run, and its index in that run."""
    runs = np.arange(len(lengths)).repeat(lengths)
    run_starts = lengths.cumsum() - lengths
    return runs, np.arange(len(runs)) - run_starts[runs]


def plan(tiling: Tiling, step: StepShape, window: int | None) -> np.ndarray:
    """The work list. Row `r` has parts `list[r]` up to `list[r + 1]`. Unused items have no rows."""
    tile_tokens = tiling.tile_tokens
    span = tiling.span

    # From here on, each array has an entry for each tile.
    positions = step.starts
    num_tokens = step.counts
    sequences = np.arange(len(num_tokens))
    if num_tokens.max() > tile_tokens:
        sequences, tile_indices = _expand_runs(-(-num_tokens // tile_tokens))
        tokens_before = tile_indices * tile_tokens
        positions = positions[sequences] + tokens_before
        num_tokens = np.minimum(num_tokens[sequences] - tokens_before, tile_tokens)
    first_rows = num_tokens.cumsum() - num_tokens
    kv_ends = positions + num_tokens if step.causal else (step.starts + step.counts)[sequences]
    num_spans = (kv_ends - 1) // span + 1
    if window:
        num_spans -= np.maximum(positions + 1 - window, 0) // span
    fair_share = num_spans * tiling.spare_items // num_spans.sum() + 1
    min_split_keys = np.maximum(num_tokens * (tiling.heads.group * _KEYS_PER_QUERY), span)
    num_splits = np.minimum(fair_share, num_spans * span // min_split_keys)
    num_splits = np.maximum(np.minimum(num_splits, tiling.max_splits), 1)

    offset = items_offset(step.rows)
    max_items = tiling.max_items(step.rows, step.max_sequences)
    work = np.zeros(offset + ITEM_WIDTH * max_items, np.int32)
    part_ends = (num_splits * (num_splits > 1)).repeat(num_tokens).cumsum()
    work[1 : len(part_ends) + 1] = part_ends
    work[len(part_ends) + 1 : offset] = part_ends[-1]

    # The longest items start first, so that the last ones to finish are short.
    longest = num_spans - num_splits if tiling.batch_invariant else num_spans // num_splits
    order = (-longest).argsort()
    runs, splits = _expand_runs(num_splits[order])
    tiles = order[runs]
    items = work[offset:].reshape(-1, ITEM_WIDTH)[: len(tiles)]
    items[:, 0] = first_rows[tiles]
    items[:, 1] = num_tokens[tiles]
    items[:, 2] = splits
    items[:, 3] = num_splits[tiles]
    return work
