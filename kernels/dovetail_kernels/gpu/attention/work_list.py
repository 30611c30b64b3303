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


def _power_of_2(least: int) -> int:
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
    def dim_block(self) -> int:
        return _power_of_2(self.heads.dim)

    @property
    def _side(self) -> int:
        """The rows that fit in 16 KiB, so that the smallest GPUs' shared memory holds a few."""
        return max(16, min(64, 16384 // (self.dim_block * self.itemsize)))

    @property
    def keys(self) -> int:
        """The keys in a block. With `batch_invariant`, a second softmax needs their registers."""
        crowded = self.batch_invariant and self.dim_block > 64
        return max(16, self._side // 2) if crowded else self._side

    @property
    def queries(self) -> int:
        """The queries in a tile: each token has one for every head that shares the KV head."""
        return max(self._side, _power_of_2(self.heads.group))

    @property
    def tokens(self) -> int:
        return self.queries // self.heads.group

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
        tiles = min(rows, sequences + rows // self.tokens)
        return tiles + min(self.spare_items, tiles * (self.max_splits - 1))

    def max_parts(self, rows: int) -> int:
        """Each row of a split tile leaves one part for each split."""
        added = min(self.spare_items * min(self.tokens, rows), rows * (self.max_splits - 1))
        return min(rows, added) + added


def items_offset(rows: int) -> int:
    """Where a work list's items start. Before them are the bounds of each row's parts."""
    return (rows // ITEM_WIDTH + 1) * ITEM_WIDTH


def _places(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths end to end: each element's run, and its place in that run."""
    runs = np.arange(len(counts)).repeat(counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]


def plan(tiling: Tiling, step: StepShape, window: int | None) -> np.ndarray:
    """The work list. Row `r` has parts `list[r]` up to `list[r + 1]`. Unused items have no rows."""
    most = tiling.tokens
    span = tiling.span
    positions = step.starts
    tokens = step.counts
    sequence = np.arange(len(tokens))
    if tokens.max() > most:
        sequence, tile = _places(-(-tokens // most))
        positions = positions[sequence] + tile * most
        tokens = np.minimum(tokens[sequence] - tile * most, most)
    ends = tokens.cumsum()
    seen = positions + tokens if step.causal else (step.starts + step.counts)[sequence]
    spans = (seen - 1) // span + 1
    if window:
        spans -= np.maximum(positions + 1 - window, 0) // span
    share = spans * tiling.spare_items // spans.sum() + 1
    worthwhile = spans * span // np.maximum(tokens * (tiling.heads.group * _KEYS_PER_QUERY), span)
    splits = np.maximum(np.minimum(np.minimum(share, worthwhile), tiling.max_splits), 1)

    offset = items_offset(step.rows)
    size = offset + ITEM_WIDTH * tiling.max_items(step.rows, step.max_sequences)
    work = np.zeros(size, np.int32)
    parts = (splits * (splits > 1)).repeat(tokens).cumsum()
    work[1 : len(parts) + 1] = parts
    work[len(parts) + 1 : offset] = parts[-1]
    # The longest items start first, so that the last ones to finish are short.
    longest = spans - splits if tiling.batch_invariant else spans // splits
    order = (-longest).argsort()
    runs, split = _places(splits[order])
    tile = order[runs]
    columns = (ends - tokens)[tile], tokens[tile], split, splits[tile]
    work[offset:].reshape(-1, ITEM_WIDTH).T[:, : len(tile)] = columns
    return work
