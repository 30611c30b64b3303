"""A Prometheus histogram that takes many equal observations in one call."""

import bisect
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class WeightedHistogram(Collector):
    """The client library's own takes two locks and a search for each observation."""

    def __init__(
        self, name: str, text: str, labels: Mapping[str, str], buckets: Sequence[float]
    ) -> None:
        self._name = name
        self._text = text
        self._labels = labels
        self._bounds = [*buckets, float("inf")]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0
        self._lock = threading.Lock()

    def observe(self, value: float, count: int = 1) -> None:
        with self._lock:
            self._counts[bisect.bisect_left(self._bounds, value)] += count
            self._sum += value * count

    def collect(self) -> Iterator[HistogramMetricFamily]:
        with self._lock:
            counts = list(itertools.accumulate(self._counts))
            total = self._sum
        family = HistogramMetricFamily(self._name, self._text, labels=list(self._labels))
        buckets = list(zip(map(floatToGoString, self._bounds), counts, strict=True))
        family.add_metric(list(self._labels.values()), buckets, total)
        yield family
