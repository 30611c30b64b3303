"""The ingress's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import Counter
from prometheus_client.core import GaugeMetricFamily

from dovetail_engine.telemetry.metrics import MetricSet
from dovetail_serve.settings import Settings


class IngressMetrics(MetricSet):
    def __init__(self, model_name: str, replica: str) -> None:
        super().__init__(model_name, replica)
        reasons = ("queue_full", "no_replica")
        classes = ("2xx", "3xx", "4xx", "5xx")
        self.rejected = self._add_by(
            "reason", reasons, Counter, "requests_rejected", "Requests turned away: 429 or 503."
        )
        self.responses = self._add_by(
            "status", classes, Counter, "http_responses", "POST requests, by how they ended."
        )
        self.resumed = self._add(Counter, "streams_resumed", "Moves of answers to other replicas.")


def replica_counts(settings: Settings, running: int) -> Iterator[GaugeMetricFamily]:
    """Yield the gauges of the whole deployment, which have no `replica` label."""
    for name, description, value in [
        ("replicas", "Engine replicas.", running),
        ("min_replicas", "The fewest engine replicas that should run.", settings.min_replicas),
    ]:
        gauge = GaugeMetricFamily(f"dovetail_{name}", description, labels=["model_name"])
        gauge.add_metric([settings.model_names[0]], value)
        yield gauge
