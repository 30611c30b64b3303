"""Times the fused and the dense head at each batch size, and keeps the faster."""

from collections import defaultdict

_TRIALS = 4


class HeadSelector:
    """The two heads alternate on the first real steps of each shape."""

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
