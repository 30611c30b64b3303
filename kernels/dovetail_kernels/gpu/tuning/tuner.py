"""Chooses the tile of each launch."""

import bisect
import functools
import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import triton

from dovetail_kernels.gpu.tuning.check import checked_table
from dovetail_kernels.gpu.tuning.store import StoredTiles, TileStore
from dovetail_kernels.gpu.tuning.tiles import Problem, Tile, TileTable, tile_for
from dovetail_kernels.interface.tuning import TuningError

log = logging.getLogger(__name__)


@dataclass(slots=True)
class ProblemInUse:
    problem: Problem
    max_rows: list[float]
    tiles: list[Tile]
    """The tile for each of `max_rows`."""
    dropped: dict[Tile, str]
    """The warning that each dropped tile got."""
    most_rows_seen: int = 0


class Tuner:
    def __init__(self, store: TileStore | None = None, check: bool = False) -> None:
        """With `check`, no tile is used before it has given the plain tile's bits."""
        self._store = store
        self._check = check
        self.problems: dict[str, ProblemInUse] = {}

    def tile(self, problem: Problem, rows: int) -> Tile:
        """A problem's first call runs all of its tiles, so that none is compiled later.

        That call may wait for the device, so it must come before any capture of the problem.
        """
        in_use = self.problems.get(problem.name)
        if in_use is None:
            in_use = self.problems[problem.name] = self._prepare(problem)
        if rows > in_use.most_rows_seen:
            in_use.most_rows_seen = rows
        return in_use.tiles[bisect.bisect_left(in_use.max_rows, rows)]

    def _prepare(self, problem: Problem) -> ProblemInUse:
        tuned, dropped = self._tuned_tiles(problem)
        table = _overlaid(problem.default_tiles, tuned)
        if self._check:
            wanted = table
            table, faults = checked_table(problem, wanted)
            for tile, fault in faults.items():
                substitutes = [table[max_rows] for max_rows in table if wanted[max_rows] == tile]
                dropped[tile] = _drop_warning(problem, tile, fault.reason, substitutes)
        elif not triton.knobs.runtime.interpret:
            run = problem.sample(1)
            for tile in table.values():
                run(tile)
        for warning in dropped.values():
            log.warning("%s", warning)
        return ProblemInUse(problem, [*table], [*table.values()], dropped)

    def _tuned_tiles(self, problem: Problem) -> tuple[dict[int, Tile], dict[Tile, str]]:
        """The stored tiles that replace a default, and warnings for those that may not."""
        tuned = {}
        dropped = {}
        for rows, timed in self._stored.get(problem.name, {}).items():
            default = tile_for(problem.default_tiles, rows)
            if timed.tile == default:
                continue
            # A tile that the kernel was not written for could read outside its tensors.
            if timed.tile in (problem.plain_tile, *problem.candidates(rows)):
                tuned[rows] = timed.tile
            else:
                reason = f"it is stored for {rows} rows, but is not a candidate for them"
                dropped[timed.tile] = _drop_warning(problem, timed.tile, reason, [default])
        return tuned, dropped

    @functools.cached_property
    def _stored(self) -> StoredTiles:
        if self._store is None:
            return {}
        try:
            stored = self._store.read()
        except TuningError as error:
            log.warning("Using the default tiles, because %s", error)
            return {}
        if stored:
            log.info("Using the tuned tiles in %s.", self._store.path)
        elif self._store.has_outdated_tables():
            log.warning(
                "Using the default tiles, because the tables in %s are for another version of "
                "Triton or of the kernels. Run dovetail tune again.",
                self._store.path.parent,
            )
        return stored


def _overlaid(defaults: TileTable, tuned: Mapping[int, Tile]) -> TileTable:
    """A tile that was tuned for some rows takes every count above half as many, up to those."""

    def tile_up_to(max_rows: float) -> Tile:
        covering = (tile for rows, tile in tuned.items() if rows // 2 < max_rows <= rows)
        return next(covering, tile_for(defaults, max_rows))

    limits = sorted({*defaults, *tuned, *(rows // 2 for rows in tuned if rows > 1)})
    return {max(run): tile for tile, run in itertools.groupby(limits, tile_up_to)}


def _drop_warning(problem: Problem, tile: Tile, reason: str, substitutes: list[Tile]) -> str:
    names = " and ".join(map(str, dict.fromkeys(substitutes)))
    return f"Dropped the tile {tile} of {problem.name}, because {reason}. Its rows go to {names}."
