"""The start-up check, which a GPU runs by itself and these tests turn on in the interpreter."""

import gc
import math

import pytest
import torch

from dovetail_kernels.gpu.tuning.tuner import Tuner
from tests.backends import ON_GPU, needs_gpu
from tests.kernels.tuning.row_sums import (
    LARGE,
    MEDIUM,
    PLAIN,
    REORDERED,
    SMALL,
    UNCOMPILABLE,
    RowSums,
)

ROWS = (1, 4, 5, 24, 25, 10_000)


def tiles_of(problem):
    tuner = Tuner(check=True)
    return [tuner.tile(problem, rows) for rows in ROWS]


def test_sound_tiles_are_kept_and_checked_only_at_the_first_call(triton_device, caplog):
    problem = RowSums(triton_device)
    assert tiles_of(problem) == [SMALL, SMALL, MEDIUM, MEDIUM, LARGE, LARGE]
    assert not caplog.messages
    checked = [(tile, rows) for tile, rows in problem.launches if tile != PLAIN]
    assert checked == [(SMALL, 1), (MEDIUM, 1), (LARGE, 1), (SMALL, 9), (MEDIUM, 21), (LARGE, 37)]


@pytest.mark.skipif(ON_GPU, reason="is about the interpreter")
def test_the_interpreter_runs_no_sample_unless_it_is_asked_to(triton_device):
    problem = RowSums(triton_device)
    assert Tuner().tile(problem, 5) == MEDIUM
    assert not problem.inputs


@pytest.mark.parametrize(
    ("tile", "reason"),
    [
        (REORDERED, "its bits differ from the plain tile's"),
        (UNCOMPILABLE, "it does not compile or launch"),
    ],
    ids=str,
)
def test_a_bad_tile_gets_one_warning_and_a_neighbour_gets_its_rows(
    triton_device, caplog, tile, reason
):
    problem = RowSums(triton_device, {1: tile, 4: SMALL, 24: MEDIUM, math.inf: tile})
    assert tiles_of(problem) == [SMALL, SMALL, MEDIUM, MEDIUM, MEDIUM, MEDIUM]
    (warning,) = caplog.messages
    assert warning.startswith(f"Dropped the tile {tile} of row sums, because {reason}")
    assert warning.endswith("Its rows go to 2x1x1 1/4 and 8x1x1 1/4.")


@pytest.mark.parametrize(
    "rows_written",
    [lambda rows: 0, lambda rows: min(rows, 16), lambda rows: rows // 8 * 8 or rows],
    ids=["nothing", "only two blocks", "no ragged edge"],
)
def test_a_tile_that_leaves_rows_unwritten_is_dropped(triton_device, rows_written):
    problem = RowSums(
        triton_device,
        rows_written=lambda tile, rows: rows_written(rows) if tile == MEDIUM else rows,
    )
    assert tiles_of(problem) == [SMALL, SMALL, LARGE, LARGE, LARGE, LARGE]


def test_a_tile_that_does_not_fit_loses_stages_until_it_does(triton_device, caplog):
    problem = RowSums(triton_device, {math.inf: LARGE}, most_stages=2)
    assert set(tiles_of(problem)) == {LARGE._replace(num_stages=2)}
    assert caplog.messages == [
        "Dropped the tile 16x1x1 1/4 of row sums, because it does not fit the GPU's shared memory "
        "(4, where the limit is 2). Its rows go to 16x1x1 1/2."
    ]


def test_if_a_short_cut_is_wrong_each_tile_keeps_its_shape_without_it(triton_device):
    problem = RowSums(triton_device, rows_written=lambda tile, rows: rows * tile.plain)
    shapes = [SMALL, SMALL, MEDIUM, MEDIUM, LARGE, LARGE]
    assert tiles_of(problem) == [tile._replace(plain=True) for tile in shapes]


def test_the_plain_tile_is_the_last_resort_and_a_split_one_gets_no_more_rows(triton_device):
    split = SMALL._replace(split_k=True)
    problem = RowSums(triton_device, {4: split, math.inf: REORDERED})
    assert tiles_of(problem) == [split, split, PLAIN, PLAIN, PLAIN, PLAIN]


def test_running_out_of_memory_is_no_fault_of_a_tile(triton_device):
    def rows_written(tile, rows):
        if tile == MEDIUM:
            raise torch.OutOfMemoryError
        return rows

    with pytest.raises(torch.OutOfMemoryError):
        tiles_of(RowSums(triton_device, rows_written=rows_written))


def test_no_sample_outlives_the_check_although_a_tile_raised(triton_device):
    problem = RowSums(triton_device, {math.inf: LARGE}, most_stages=1)
    gc.disable()
    try:
        tiles_of(problem)
        assert problem.inputs and all(sample() is None for sample in problem.inputs)
    finally:
        gc.enable()


def test_the_kv_cache_is_sized_with_a_steps_scratch_memory_and_without_the_samples(
    triton_device, monkeypatch
):
    def empty(*size, **keywords):
        if keywords.get("dtype") != torch.uint8:
            return allocate(*size, **keywords)
        reserved["cached"] += size[0]
        return None

    def rows_written(tile, rows):
        reserved["cached"] += 1000
        return rows

    reserved = {"weights": 500, "cached": 30}
    allocate = torch.empty
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: sum(reserved.values()))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: reserved.update(cached=0))
    tiles_of(RowSums(triton_device, rows_written=rows_written))
    assert reserved == {"weights": 500, "cached": 30}


@needs_gpu
def test_so_it_is_with_a_real_allocator(triton_device):
    problem = RowSums(triton_device)
    sample = problem.sample

    def large_sample(rows):
        torch.empty(1 << 30, dtype=torch.uint8, device=triton_device)
        return sample(rows)

    problem.sample = large_sample
    torch.cuda.empty_cache()
    torch.empty(1 << 28, dtype=torch.uint8, device=triton_device)  # As a step's scratch memory.
    reserved = torch.cuda.memory_reserved()
    tiles_of(problem)
    assert abs(torch.cuda.memory_reserved() - reserved) <= 1 << 25
