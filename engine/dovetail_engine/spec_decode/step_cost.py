"""What a step costs for its number of rows, as learnt from the steps so far."""

import functools
import math
from collections.abc import Callable


class StepCost:
    """A step takes about `sqrt((knee · read)² + rows²)`: reading weights, and arithmetic.

    `read` is the weights that the rows read, over those that one row reads. For a dense model it is
    1, so below the knee more rows are nearly free, and above it each has its full price. With
    experts, each of the first rows brings more weights. The knee is fitted to the fastest steps
    seen, since other work on the machine only ever adds time.
    """

    def __init__(self, weights_read: Callable[[int], float] = lambda _: 1.0) -> None:
        self.knee = 4.0
        self._read = functools.cache(lambda rows: weights_read(rows) / weights_read(1))
        self._fastest: dict[int, float] = {}

    def record(self, rows: int, seconds: float) -> None:
        fastest = self._fastest
        if seconds >= fastest.get(rows, float("inf")):
            return
        fastest[rows] = seconds
        few = min(fastest)
        many = min(fastest, key=lambda count: fastest[count] / count)
        if many >= 4 * few and fastest[many] > fastest[few]:
            slower = (fastest[many] / fastest[few]) ** 2
            if (by_arithmetic := slower * self._read(few) ** 2 - self._read(many) ** 2) > 0:
                self.knee = max((many**2 - slower * few**2) / by_arithmetic, 0) ** 0.5

    def of_next_row(self, rows: int) -> float:
        """The cost of one more row, as a share of the whole step."""
        reading, with_next = (self.knee * self._read(count) for count in (rows, rows + 1))
        return (reading * (with_next - reading) + rows) / (reading**2 + rows**2)

    def seconds(self, rows: int) -> float | None:
        """What a step is expected to take, going by the nearest row count that has been timed."""
        if not self._fastest:
            return None
        near = min(self._fastest, key=lambda count: abs(count - rows))
        ours, known = (math.hypot(self.knee * self._read(count), count) for count in (rows, near))
        return self._fastest[near] * ours / known
