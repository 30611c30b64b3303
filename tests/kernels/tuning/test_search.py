"""Choosing among candidates. Every time here is made up, so that no test depends on a clock."""

import math
import threading
from unittest import mock

import pytest
import torch
import triton

from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.gpu.tuning.backend import TritonTuning
from dovetail_kernels.gpu.tuning.compiling import compile_tiles
from dovetail_kernels.gpu.tuning.search import best_tile
from dovetail_kernels.gpu.tuning.store import TimedTile
from dovetail_kernels.gpu.tuning.timing import Timer
from dovetail_kernels.interface.tuning import TuningCase, TuningResult
from tests.backends import needs_gpu
from tests.kernels.tuning.row_sums import (
    LARGE,
    MEDIUM,
    OTHER,
    PLAIN,
    REORDERED,
    SMALL,
    UNCOMPILABLE,
    RowSums,
)


class ScriptedTimer:
    """It gives the first times once, and the last ones from then on. Other tiles take 10 µs."""

    def __init__(self, *times):
        self._times = [*times]

    def microseconds(self, run, tiles):
        times = self._times.pop(0) if len(self._times) > 1 else self._times[0]
        return {tile: times.get(tile, 10) for tile in tiles}


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([{LARGE: 9, OTHER: 8}], TimedTile(OTHER, 8, 10)),
        ([{SMALL: 7}], TimedTile(SMALL, 7, 7)),
        ([{OTHER: 9.8}], TimedTile(SMALL, 10, 10)),
        ([{OTHER: 5}, {OTHER: 10}], TimedTile(SMALL, 10, 10)),
    ],
    ids=["a clear gain", "no gain", "a small gain", "a lucky time"],
)
def test_the_default_stays_unless_a_candidate_is_clearly_faster(triton_device, times, expected):
    assert best_tile(RowSums(triton_device), 2, ScriptedTimer(*times)) == (expected, {})


def test_no_speed_makes_up_for_other_bits_at_these_rows_or_at_a_later_start(triton_device):
    problem = RowSums(
        triton_device,
        candidates=[REORDERED, UNCOMPILABLE, MEDIUM, LARGE, OTHER],
        rows_written=lambda tile, rows: 0 if (tile, rows) in [(MEDIUM, 2), (LARGE, 37)] else rows,
    )
    timer = ScriptedTimer({REORDERED: 1, UNCOMPILABLE: 1, MEDIUM: 1, LARGE: 1, OTHER: 5})
    timed, faults = best_tile(problem, 2, timer)
    assert timed == TimedTile(OTHER, 5, 10)
    assert faults.keys() == {REORDERED, UNCOMPILABLE, MEDIUM, LARGE}


@pytest.mark.parametrize(("candidates", "expected"), [([OTHER], OTHER), ([UNCOMPILABLE], PLAIN)])
def test_a_default_that_fails_gives_way_even_to_a_slower_tile(triton_device, candidates, expected):
    problem = RowSums(triton_device, {math.inf: REORDERED}, candidates=candidates)
    timed, _ = best_tile(problem, 2, ScriptedTimer({REORDERED: 1}))
    assert timed == TimedTile(expected, 10, None)


def test_what_is_tuned_is_stored_and_the_next_start_uses_it(triton_device, tmp_path, monkeypatch):
    def start():
        tuning = TritonTuning(TritonRuntime(triton_device), str(tmp_path))
        problem = RowSums(
            triton_device, candidates=[OTHER, REORDERED, LARGE._replace(num_stages=9)]
        )
        return tuning, [tuning.tuner.tile(problem, rows) for rows in (1, 2, 3)]

    monkeypatch.setattr(Timer, "microseconds", ScriptedTimer({OTHER: 5}).microseconds)
    first, tiles = start()
    assert tiles == [SMALL, SMALL, SMALL]
    assert first.describe_table().startswith("the defaults, because dovetail tune has not written")
    one, two, four = first.cases()
    assert four == TuningCase("row sums", 4)
    rejected = "Left out the tile 8x1x2 1/4 of row sums, because its bits differ from the plain"
    assert first.tune(two) == TuningResult("32x1x1 1/4", 5, 10, (f"{rejected} tile's.",))

    second, tiles = start()
    assert tiles == [SMALL, OTHER, SMALL]
    assert second.describe_table().startswith("tuned for 1 ")
    assert second.stored_result(one) is None
    assert second.stored_result(two) == TuningResult("32x1x1 1/4", 5, 10)


class ModelledGpu:
    """Its clock moves only in a graph's replay: by 3 µs for the launch, and by its kernels' times.

    A kernel whose weights are still in the cache takes half as long.
    """

    device = torch.device("cuda")

    def __init__(self):
        self._clock = 0.0
        self._is_cached = False
        self._replays = 0

    def empty_the_cache(self):
        self._clock += 70
        self._is_cached = False

    def run(self, tile):
        self._clock += tile.block_m / (2 if self._is_cached else 1)
        self._is_cached = True

    def capture(self, operations):
        def replay():
            self._replays += 1
            self._clock += 3 + 5000 * (self._replays in (2, 4))  # Two replays are interrupted.
            operations()

        return replay

    def mark(self):
        return self._clock

    def seconds(self, start, end):
        return (end - start) / 1e6


def test_a_time_is_of_a_cold_call_without_its_launch_or_an_interruption():
    gpu = ModelledGpu()
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(L2_cache_size=4)),
        mock.patch("torch.zeros", return_value=mock.Mock(sum=gpu.empty_the_cache)),
    ):
        timer = Timer(gpu)
    assert timer.microseconds(gpu.run, [SMALL, MEDIUM]) == {SMALL: 2, MEDIUM: 8}


@needs_gpu
def test_tiles_are_compiled_captured_and_timed_on_a_gpu(triton_device):
    problem = RowSums(triton_device, candidates=[OTHER, UNCOMPILABLE])
    timed, faults = best_tile(problem, 2, Timer(TritonRuntime(triton_device)))
    assert timed.tile in (SMALL, OTHER) and faults.keys() == {UNCOMPILABLE}


def compilations():
    """For each compilation: whether the main thread did it. With no GPU, a launch would raise."""
    from benchmarks.no_ops import AbsentChip

    on_main_thread = []
    triton.runtime.driver.set_active(AbsentChip(90))
    triton.knobs.compilation.listener = lambda **_: on_main_thread.append(
        threading.current_thread() is threading.main_thread()
    )
    launch = triton.JITFunction.run
    run = RowSums(torch.device("cpu")).sample(1)
    with mock.patch.object(triton.compiler.CompiledKernel, "_init_handles") as load:
        compile_tiles(run, [SMALL, UNCOMPILABLE, MEDIUM])
    assert not load.called and triton.JITFunction.run is launch
    with pytest.raises(triton.CompilationError):
        run(UNCOMPILABLE)
    return on_main_thread


@pytest.mark.slow
def test_candidates_compile_on_other_threads_and_a_failure_waits_for_its_launch(uninterpreted):
    assert uninterpreted(compilations) == [False, False]
