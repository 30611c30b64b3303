"""Choosing between the fused and the dense head by timing both on real steps."""

from collections import defaultdict

_TRIALS = 4


class HeadSelector:
    """For each shape, the two take turns for a few steps, and then the faster one stays."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[object, bool], list[float]] = defaultdict(list)

    def prefers_fused(self, shape: object) -> bool:
        fused, dense = self._seconds[shape, True], self._seconds[shape, False]
        if len(dense) < _TRIALS:
            return len(fused) <= len(dense)
        return min(fused) < min(dense)

    def record(self, shape: object, fused: bool, seconds: float) -> None:
        if len(self._seconds[shape, fused]) < _TRIALS:
            self._seconds[shape, fused].append(seconds)
