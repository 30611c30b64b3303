"""Plans a step's attention on the host, as a work list that the kernel reads from the device.

A sequence's rows are cut into tiles, and a tile with more than its share of the keys is split over
several items. The grid and the scratch memory follow from bounds alone, so one CUDA graph serves
every step of a size. The list holds no position: the step's `starts` only balance the load.
"""

from dataclasses import dataclass

import numpy as np
import triton.language as tl

from dovetail_kernels.gpu.attention.spans import SHORT_SPAN, host_span_of, long_spans_from
from dovetail_kernels.gpu.tuning.tiles import Tile
from dovetail_kernels.interface.attention import Heads, StepShape

ROW, NUM_TOKENS, START_PART, END_PART, NUM_PARTS, NUM_SPLITS, FIRST_SLOT = map(
    tl.constexpr, range(7)
)
"""An item's columns. It makes a range of a tile's parts, and is one of the tile's splits."""
ITEM_WIDTH = 8

_UNSPLIT_KEYS = 384  # Reading so many takes no longer than a merge.
_KEYS_PER_QUERY = 8  # A split reads at least so many, or merging its parts would cost too much.
_SCRATCH_PER_PROGRAM = 256 << 10
_MAX_PARTS = 512  # A context of 250,000 keys has about so many spans.


def block_size(least: int) -> int:
    """A side of a tile. Tensor cores take none under 16."""
    return max(16, 1 << (least - 1).bit_length())


@dataclass(frozen=True)
class Tiling:
    """How the steps of some row count are cut up."""

    heads: Heads
    tile: Tile
    """`block_m` is the queries in a prefill tile, and `block_n` the keys in a block."""
    programs: int
    """How many programs keep the GPU busy."""
    max_registers: int | None = None
    """What a thread may use, if the compiler is not to choose."""

    @property
    def decode_block_m(self) -> int:
        return block_size(self.heads.group)

    @property
    def tile_tokens(self) -> int:
        """Each token has a query for every head that shares the KV head."""
        return self.tile.block_m // self.heads.group

    @property
    def spare_items(self) -> int:
        """How many items splitting may add to a step."""
        return max(self.programs // self.heads.kv, 1)

    def list_items(self, rows: int, sequences: int) -> int:
        """A list has room for the smallest tiles and the padding, so it grows with the rows."""
        return min(rows, sequences) + self._most_full_tiles(rows) + 1 + self.spare_items

    def grid_items(self, rows: int, list_items: int) -> int:
        """How many of a list's items can be in use with this tile."""
        never_used = self._most_full_tiles(rows) - rows // self.tile_tokens
        return min(list_items - never_used, rows + self.spare_items)

    def max_slots(self, rows: int) -> int:
        """Each part of a split tile takes a slot of scratch memory for each of its tokens."""
        slot_bytes = 4 * self.heads.query * (self.heads.dim + 2)
        return min(rows * _MAX_PARTS, max(self.programs * _SCRATCH_PER_PROGRAM // slot_bytes, 1))

    def _most_full_tiles(self, rows: int) -> int:
        return rows // (self.decode_block_m // self.heads.group)


def plan(tiling: Tiling, step: StepShape, window: int | None) -> np.ndarray:
    """The work list. The longest items are first, so that the last ones to finish are short."""
    num_tokens, positions, horizons = _tiles(tiling.tile_tokens, step)
    span = SHORT_SPAN.value
    kv_ends = horizons // span * span + span
    num_keys = kv_ends
    if window:
        num_keys = kv_ends - np.maximum(positions + 1 - window, 0) // span * span

    tiles = np.zeros((len(num_tokens), ITEM_WIDTH), np.int32)
    tiles[:, ROW] = num_tokens.cumsum() - num_tokens
    tiles[:, NUM_TOKENS] = num_tokens
    tiles[:, END_PART] = tiles[:, NUM_PARTS] = tiles[:, NUM_SPLITS] = 1
    num_splits = _count_splits(tiling, num_tokens, num_keys)
    if num_splits.max() > 1:
        items, item_keys = _split(
            tiles,
            num_splits,
            kv_ends,
            num_keys,
            long_spans_from(window),
            tiling.max_slots(step.rows),
        )
    else:
        items = tiles
        item_keys = num_keys

    work = np.zeros((tiling.list_items(step.rows, step.max_sequences), ITEM_WIDTH), np.int32)
    used_rows = num_tokens.sum()
    padded = int(used_rows < step.rows)
    if padded:  # The padding is a tile with no parts.
        work[0, ROW] = used_rows
        work[0, NUM_TOKENS] = step.rows - used_rows
        work[0, NUM_SPLITS] = 1
    work[padded : padded + len(items)] = items[(-item_keys).argsort()]
    return work.ravel()


def _expand_runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths end to end: each element's run, and its index in that run."""
    runs = np.arange(len(lengths)).repeat(lengths)
    run_starts = lengths.cumsum() - lengths
    return runs, np.arange(len(runs)) - run_starts[runs]


def _tiles(tile_tokens: int, step: StepShape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each tile: its token count, its first token's position and its last token's horizon."""
    num_tokens = step.counts
    positions = step.starts.astype(np.int64)
    horizons = positions + num_tokens - 1
    if num_tokens.max() > tile_tokens:
        sequences, tile_indices = _expand_runs(-(-num_tokens // tile_tokens))
        tokens_before = tile_indices * tile_tokens
        num_tokens = np.minimum(num_tokens[sequences] - tokens_before, tile_tokens)
        positions = positions[sequences] + tokens_before
        horizons = positions + num_tokens - 1 if step.causal else horizons[sequences]
    if step.horizon is not None:
        horizons = np.maximum(horizons, step.horizon)
    return num_tokens, positions, horizons


def _count_splits(tiling: Tiling, num_tokens: np.ndarray, num_keys: np.ndarray) -> np.ndarray:
    """How many items each tile should have. A split has at least a fair share of the keys."""
    if not tiling.tile.split_k:
        return np.ones_like(num_keys)
    fair_share = max(-(-int(num_keys.sum()) // tiling.spare_items), SHORT_SPAN.value)
    split_keys = np.maximum(num_tokens * (tiling.heads.group * _KEYS_PER_QUERY), fair_share)
    return np.where(num_keys > _UNSPLIT_KEYS, np.maximum(num_keys // split_keys, 1), 1)


def _split(
    tiles: np.ndarray,
    num_splits: np.ndarray,
    kv_ends: np.ndarray,
    num_keys: np.ndarray,
    long_from: int,
    max_slots: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The items of these tiles, and about how many keys each reads.

    A context is cut evenly, and each cut is moved back to the start of its span. Every span after
    the first cut is a part. If those do not fit in the slots, the first cut comes later.
    """
    num_tokens = tiles[:, NUM_TOKENS]
    end_spans = host_span_of(kv_ends - 1, long_from) + 1
    first_cuts = kv_ends - num_keys + num_keys // num_splits
    num_parts = (end_spans - host_span_of(first_cuts, long_from) + 1) * (num_splits > 1)
    wanted_slots = int(num_parts @ num_tokens)
    if wanted_slots > max_slots:
        num_parts = num_parts * max_slots // wanted_slots
        num_splits = np.where(num_parts > 1, num_splits, 1)
    num_slots = num_parts * num_tokens
    tiles[:, NUM_PARTS] = np.maximum(num_parts, 1)
    tiles[:, NUM_SPLITS] = num_splits
    tiles[:, FIRST_SLOT] = num_slots.cumsum() - num_slots

    tile_of, splits = _expand_runs(num_splits)
    items = tiles[tile_of]
    keys = num_keys[tile_of]
    splits_after = items[:, NUM_SPLITS] - 1 - splits
    cuts = kv_ends[tile_of] - keys + keys * (splits + 1) // items[:, NUM_SPLITS]
    parts_after = (end_spans[tile_of] - host_span_of(cuts, long_from)) * (splits_after > 0)
    items[:, END_PART] = np.maximum(items[:, NUM_PARTS] - parts_after, 1)
    items[1:, START_PART] = items[:-1, END_PART] * (splits[1:] > 0)
    return items, keys // items[:, NUM_SPLITS]
