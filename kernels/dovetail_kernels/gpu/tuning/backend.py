"""The tuner of one GPU, with what `dovetail tune` and `dovetail doctor` ask of it."""

import torch
import triton

from dovetail_kernels.gpu.tuning.search import best_tile
from dovetail_kernels.gpu.tuning.store import TileStore, TimedTile
from dovetail_kernels.gpu.tuning.tiles import tile_for
from dovetail_kernels.gpu.tuning.timing import Timer
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_kernels.interface.runtime import Runtime
from dovetail_kernels.interface.tuning import TuningCase, TuningError, TuningResult


class TritonTuning:
    def __init__(self, runtime: Runtime, folder: str | None) -> None:
        self._runtime = runtime
        device = runtime.device
        interpreted = triton.knobs.runtime.interpret
        on_gpu = device.type == "cuda" and not interpreted
        stand_in = "interpreter" if interpreted else device.type
        self._store = TileStore(folder, torch.cuda.get_device_name(device) if on_gpu else stand_in)
        self.tuner = Tuner(self._store, check=on_gpu)

    def describe_table(self) -> str:
        path = self._store.path
        try:
            stored = self._store.read()
        except TuningError as error:
            return f"the defaults, because {error}"
        if stored:
            return f"tuned for {len(stored)} of the kernels' shapes, in {path}"
        if self._store.has_outdated_tables():
            return f"the defaults, because the tables in {path.parent} are for other versions"
        return f"the defaults, because dovetail tune has not written {path}"

    def dropped_tiles(self) -> list[str]:
        problems = self.tuner.problems.values()
        return [warning for in_use in problems for warning in in_use.dropped.values()]

    def check_writable(self) -> None:
        self._store.check_writable()

    def cases(self) -> list[TuningCase]:
        return [
            TuningCase(name, 1 << exponent)
            for name, in_use in self.tuner.problems.items()
            for exponent in range((in_use.most_rows_seen - 1).bit_length() + 1)
            if in_use.problem.candidates(1 << exponent)
        ]

    def stored_result(self, case: TuningCase) -> TuningResult | None:
        timed = self._store.read().get(case.problem, {}).get(case.rows)
        if timed is None or timed.tile in self.tuner.problems[case.problem].dropped:
            return None
        return self._result(case, timed, rejected=())

    def tune(self, case: TuningCase) -> TuningResult:
        problem = self.tuner.problems[case.problem].problem
        timed, faults = best_tile(problem, case.rows, Timer(self._runtime))
        self._store.add(case, timed)
        # Candidates are made for every GPU, so it is no news that some do not fit this one.
        rejected = (
            f"Left out the tile {tile} of {case.problem}, because {fault.reason}."
            for tile, fault in faults.items()
            if not fault.too_large
        )
        return self._result(case, timed, tuple(rejected))

    def _result(
        self, case: TuningCase, timed: TimedTile, rejected: tuple[str, ...]
    ) -> TuningResult:
        default = tile_for(self.tuner.problems[case.problem].problem.default_tiles, case.rows)
        return TuningResult(
            tile=None if timed.tile == default else str(timed.tile),
            microseconds=timed.microseconds,
            default_microseconds=timed.default_microseconds,
            rejected=rejected,
        )
