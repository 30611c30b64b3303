"""Times tiles as a step runs them: inside a CUDA graph, with their weights not in the L2 cache."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

from dovetail_kernels.gpu.tuning.tiles import Tile, TileRunner
from dovetail_kernels.interface.runtime import Runtime

_CALLS_IN_A_GRAPH = 10
_ROUNDS = 7
_FILLER_SIZE = 4  # In sizes of the L2 cache, which does not evict in strict order.
_RESOLUTION = 0.01  # In microseconds.


class Timer:
    """A tile's graph empties the cache before each call. Another graph only empties it.

    The difference between the two is the tile's time, with no launch from the host in it.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        device = runtime.device
        # The interpreter is slow, and its times mean nothing.
        on_gpu = device.type == "cuda"
        self._calls = _CALLS_IN_A_GRAPH if on_gpu else 1
        self._rounds = _ROUNDS if on_gpu else 1
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else 0
        self._filler = torch.zeros(_FILLER_SIZE * l2_bytes // torch.float32.itemsize, device=device)

    def microseconds(self, run: TileRunner, tiles: Sequence[Tile]) -> dict[Tile, float]:
        """Each tile's median over several rounds. The tiles take turns, so all meet any drift."""
        baseline = self._capture(lambda: None)
        graphs = [self._capture(functools.partial(run, tile)) for tile in tiles]
        # All is queued before any mark is read, so the device never waits for the host.
        rounds = [self._queue([baseline, *graphs]) for _ in range(self._rounds)]
        extra_seconds = []
        for marks in rounds:
            emptying, *seconds = map(self._runtime.seconds, marks, marks[1:])
            extra_seconds.append([each - emptying for each in seconds])
        medians = map(statistics.median, zip(*extra_seconds, strict=True))
        return {
            tile: max(round(1e6 * median / self._calls, 2), _RESOLUTION)
            for tile, median in zip(tiles, medians, strict=True)
        }

    def _capture(self, call: Callable[[], object]) -> Callable[[], object]:
        def cold_calls() -> None:
            for _ in range(self._calls):
                # Reading leaves clean lines. After a write, the tile would pay to evict them.
                self._filler.sum()
                call()

        return self._runtime.capture(cold_calls)

    def _queue(self, graphs: list[Callable[[], object]]) -> list[object]:
        """Replay the graphs, with a mark before and after each."""
        marks = [self._runtime.mark()]
        for replay in graphs:
            replay()
            marks.append(self._runtime.mark())
        return marks
