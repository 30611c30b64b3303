"""Finds the fastest tile that gives the plain tile's bits, for one problem and row count."""

from dovetail_kernels.gpu.tuning.check import Fault, faults_on_sample, start_up_faults
from dovetail_kernels.gpu.tuning.compiling import compile_tiles
from dovetail_kernels.gpu.tuning.store import TimedTile
from dovetail_kernels.gpu.tuning.tiles import Problem, Tile, tile_for
from dovetail_kernels.gpu.tuning.timing import Timer

_CLEAR_GAIN = 1.03
"""A candidate replaces the default only if it is at least this many times as fast."""


def best_tile(problem: Problem, rows: int, timer: Timer) -> tuple[TimedTile, dict[Tile, Fault]]:
    """The tile to store, and what is wrong with those that could not be chosen."""
    plain = problem.plain_tile
    default = tile_for(problem.default_tiles, rows)
    tiles = [*dict.fromkeys([default, *problem.candidates(rows)])]
    run = problem.sample(rows)
    compile_tiles(run, [plain, *tiles])
    faults = faults_on_sample(run, plain, tiles)

    def passes(tile: Tile) -> bool:
        """Whether a later start would keep it. That check has row counts of its own."""
        if tile not in faults:
            faults.update(start_up_faults(problem, [tile]))
        return tile not in faults

    times = timer.microseconds(run, [tile for tile in tiles if tile not in faults])
    fastest = next(filter(passes, sorted(times, key=times.__getitem__)), plain)
    if fastest == default and default in times:
        return TimedTile(default, times[default], times[default]), faults

    # The least of many times is likely to be a lucky one, so the verdict rests on new ones.
    if not passes(default):
        return TimedTile(fastest, timer.microseconds(run, [fastest])[fastest], None), faults
    times = timer.microseconds(run, [default, fastest])
    chosen = fastest if times[default] >= _CLEAR_GAIN * times[fastest] else default
    return TimedTile(chosen, times[chosen], times[default]), faults
