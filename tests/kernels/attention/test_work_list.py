"""How the host shares a step's attention among the programs of an H100."""

import random

import numpy as np
import pytest

from dovetail_kernels.gpu.attention.work_list import (
    END_PART,
    FIRST_SLOT,
    ITEM_WIDTH,
    NUM_PARTS,
    NUM_SPLITS,
    NUM_TOKENS,
    ROW,
    START_PART,
    Tiling,
    block_size,
    plan,
)
from dovetail_kernels.gpu.tuning.tiles import Tile
from dovetail_kernels.interface.attention import Heads, StepShape

QWEN3_8B = Heads(32, 8, 128)
H100_PROGRAMS = 2 * 132


def tiling_for(queries, heads=QWEN3_8B, programs=H100_PROGRAMS):
    block_m = max(queries, block_size(heads.group))
    return Tiling(heads, Tile(block_m, 64, block_size(heads.dim), 4, 3, split_k=True), programs)


def work_list(tiling, chunks, rows=None, max_sequences=256, window=None, causal=True, horizon=None):
    starts, counts = np.array(chunks, np.int32).T
    step = StepShape(starts, counts, rows or int(counts.sum()), max_sequences, causal, horizon)
    return plan(tiling, step, window).reshape(-1, ITEM_WIDTH)


def busy_items(tiling, chunks):
    items = work_list(tiling, chunks)
    return items[items[:, START_PART] < items[:, END_PART]]


@pytest.mark.parametrize(
    ("position", "items", "parts"),
    [(300, 1, 1), (639, 5, 5), (2047, 16, 16), (32_767, 32, 1 + 8 + 60)],
)
def test_a_lone_row_is_spread_over_one_wave_of_programs(position, items, parts):
    """Spans have 128 keys up to 2,048, and then 512. The first part takes a fair share of them."""
    planned = busy_items(tiling_for(16), [(position, 1)])
    assert len(planned) == items
    assert set(planned[:, NUM_PARTS]) == {parts}


@pytest.mark.parametrize(
    ("queries", "chunks"), [(64, [(100 + 4 * row, 1) for row in range(256)]), (128, [(0, 8192)])]
)
def test_a_step_that_fills_the_gpu_is_not_split_and_starts_with_its_longest_tiles(queries, chunks):
    items = busy_items(tiling_for(queries), chunks)
    assert len(items) == 256
    assert set(items[:, NUM_PARTS]) == {1}
    assert items[:32, ROW].min() > items[-32:, ROW].max()


def test_a_short_chunk_with_a_long_context_fills_the_gpu():
    items = busy_items(tiling_for(64), [(30_000, 33)])
    assert set(zip(items[:, ROW], items[:, NUM_TOKENS], strict=True)) == {
        (0, 16),
        (16, 16),
        (32, 1),
    }
    assert 0.9 * H100_PROGRAMS <= len(items) * QWEN3_8B.kv <= H100_PROGRAMS


def test_a_few_rows_of_a_tower_are_split_for_their_far_horizon():
    tiling = tiling_for(64, Heads(12, 12, 64))
    items = work_list(tiling, [(0, 64)], horizon=65_535)
    programs = np.count_nonzero(items[:, NUM_TOKENS]) * tiling.heads.kv
    assert 0.9 * H100_PROGRAMS <= programs <= H100_PROGRAMS
    assert len(busy_items(tiling, [(0, 64)])) == 1


def test_one_long_context_in_a_full_batch_is_split():
    items = busy_items(tiling_for(64), [(500, 1)] * 255 + [(100_000, 1)])
    assert np.count_nonzero(items[:, ROW] == 255) > 10
    assert set(items[items[:, ROW] < 255, NUM_PARTS]) == {1}


def test_decode_rows_behind_a_draft_and_a_prompt_are_split_like_those_before():
    items = busy_items(tiling_for(64), [(4000, 1), (4000, 5), (0, 200), (4000, 1)])
    first, last = (items[items[:, ROW] == row] for row in (0, 206))
    assert len(first) == len(last) > 8


def test_a_lists_length_grows_with_the_rows_whatever_their_tile():
    lengths = [
        len(work_list(tiling_for(queries), [(0, 1)], rows))
        for rows, queries in [(512, 16), (513, 128), (516, 64)]
    ]
    assert lengths == sorted(lengths)


def test_any_step_fits_the_grid_and_the_scratch_memory_of_its_bucket():
    """A graph's grid and scratch memory are fixed, so a step past them would corrupt memory."""
    draw = random.Random(0)
    for _ in range(500):
        heads = draw.choice([QWEN3_8B, Heads(7, 1, 64), Heads(2, 2, 256), Heads(80, 1, 8)])
        tiling = tiling_for(draw.choice([16, 64, 128]), heads, draw.choice([2, 24, H100_PROGRAMS]))
        most = draw.choice([1, 3, 40])
        chunks = [
            (draw.randrange(draw.choice([1, 600, 130_000])), draw.choice([1, 1, 2, 16, 17, 65]))
            for _ in range(draw.randint(1, most))
        ]
        tokens = sum(count for _, count in chunks)
        rows = tokens + draw.choice([0, 1, 30])
        window = draw.choice([None, 1, 1000, 4096])
        horizon = draw.choice([None, None, None, 0, 65_535])
        items = work_list(tiling, chunks, rows, most, window, draw.random() < 0.8, horizon)
        assert len(items) == len(work_list(tiling, [(0, 1)], rows, most))
        assert not items[tiling.grid_items(rows, len(items)) :].any()

        covered_rows = []
        slots = []
        items = items[items[:, NUM_TOKENS] > 0]
        for row in np.unique(items[:, ROW]):
            splits = items[items[:, ROW] == row]
            tile = splits[0]
            parts = [part for split in splits for part in range(split[START_PART], split[END_PART])]
            assert sorted(parts) == [*range(tile[NUM_PARTS])]
            assert set(splits[:, NUM_SPLITS]) == {len(splits)}
            assert (tile[NUM_PARTS] == 0) == (row >= tokens)
            assert row >= tokens or tile[NUM_TOKENS] <= tiling.tile_tokens
            covered_rows += range(row, row + tile[NUM_TOKENS])
            if len(parts) > 1:
                slots += range(tile[FIRST_SLOT], tile[FIRST_SLOT] + len(parts) * tile[NUM_TOKENS])
        assert covered_rows == [*range(rows)]
        assert len(set(slots)) == len(slots)
        assert max(slots, default=0) < tiling.max_slots(rows)
