"""The ingress's Prometheus metrics."""

from prometheus_client import Counter

from dovetail_engine.telemetry.metrics import MetricSet


class IngressMetrics(MetricSet):
    def __init__(self, model_name: str, replica: str) -> None:
        super().__init__(model_name, replica)
        reasons, classes = ("queue_full", "no_replica"), ("2xx", "3xx", "4xx", "5xx")
        self.rejected = self._add_by(
            "reason", reasons, Counter, "requests_rejected", "Requests turned away: 429 or 503."
        )
        self.responses = self._add_by(
            "status", classes, Counter, "http_responses", "POST requests, by how they ended."
        )
        self.resumed = self._add(Counter, "streams_resumed", "Moves of answers to other replicas.")
