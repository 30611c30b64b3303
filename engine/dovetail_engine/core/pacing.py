"""Bounds the time that prefill adds to a step, so that a long prompt does not pause a stream.

Timings choose only where a prompt is cut into chunks, which changes no bit on a CPU.
"""

import statistics
from collections import Counter, deque
from collections.abc import Iterable

from dovetail_engine.cache.specs import CacheSpec, LayerSpec

PREFILL_SECONDS = 0.12
"""What prefill may add to a step in which another request is decoding."""

MIN_PREFILL_ROWS = 16
"""A step can always have this many prefill rows, or a large model's prompts would never end."""


class PrefillPacer:
    """A row's work is counted in multiply-adds, whose price is learnt from recent steps."""

    def __init__(self, layer_weights: int, head_weights: int, specs: Iterable[LayerSpec]) -> None:
        self._layer_weights = layer_weights
        self._head_weights = head_weights
        self._specs = Counter(spec for spec in specs if isinstance(spec, CacheSpec))
        self._prices: deque[float] = deque(maxlen=5)

    def row_work(self, position: int, needs_logits: bool) -> int:
        attention = sum(
            layers
            * 2
            * spec.heads.query
            * spec.heads.dim
            * (position + 1 - spec.first_needed(position))
            for spec, layers in self._specs.items()
        )
        return self._layer_weights + attention + needs_logits * self._head_weights

    def rows(self, row_work: int) -> int:
        """How many rows of this much work fit in `PREFILL_SECONDS`."""
        if not self._prices:
            return MIN_PREFILL_ROWS
        fitting = PREFILL_SECONDS / (statistics.median(self._prices) * row_work)
        return max(int(fitting), MIN_PREFILL_ROWS)

    def record(self, work: int, seconds: float) -> None:
        if seconds > 0:
            self._prices.append(seconds / work)
