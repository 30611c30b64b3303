"""The one definition of the engine's metrics."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from dovetail_engine.protocol.step import MAX_DRAFT
from dovetail_engine.protocol.timings import StageTiming
from dovetail_engine.telemetry.histogram import WeightedHistogram

PATHS = ("device", "host", "pool")

_STEP_BUCKETS = [m * 10.0**e for e in range(-5, 1) for m in (1, 2.5, 5)]
_REQUEST_BUCKETS = [m * 10.0**e for e in range(-3, 3) for m in (1, 2, 3, 5, 7.5)]


_STAGE_SECONDS = {
    "compute_seconds": "A step's pass through a stage's layers.",
    "queue_wait_seconds": "A step's wait for a stage, once it has arrived there.",
    "encode_seconds": "Bringing a stage's activations to host memory.",
    "send_seconds": "Handing them to the next stage.",
    "downstream_wait_seconds": "From then until the later stages have drawn the tokens.",
}


class MetricSet:
    """Metrics in a registry of their own, each labelled with its model and replica."""

    def __init__(self, model_name: str, replica: str) -> None:
        self.registry = CollectorRegistry()
        self._labels = {"model_name": model_name, "replica": replica}

    def _add(self, kind: type, name: str, text: str, **options: Any) -> Any:
        metric = kind(f"dovetail_{name}", text, self._labels, registry=self.registry, **options)
        return metric.labels(**self._labels)

    def _add_by(
        self, label: str, values: tuple[str, ...], kind: type, name: str, text: str, **options: Any
    ) -> dict[str, Any]:
        labels = [*self._labels, label]
        metric = kind(f"dovetail_{name}", text, labels, registry=self.registry, **options)
        return {value: metric.labels(*self._labels.values(), value) for value in values}


class EngineMetrics(MetricSet):
    def __init__(self, model_name: str = "", replica: str = "", stages: int = 1) -> None:
        super().__init__(model_name, replica)
        add = self._add
        add_by = self._add_by

        def latency(name: str, text: str) -> Any:
            return add(Histogram, name, text, buckets=_REQUEST_BUCKETS)

        def by_path(kind: type, name: str, text: str) -> dict[str, Any]:
            options = {"buckets": _STEP_BUCKETS} if kind is Histogram else {}
            return add_by("path", PATHS, kind, name, text, **options)

        def by_position(name: str, text: str) -> list[Any]:
            positions = tuple(map(str, range(MAX_DRAFT)))
            name = f"spec_decode_num_{name}_per_pos"
            text = f"{text}, by their place in the draft."
            return [*add_by("position", positions, Counter, name, text).values()]

        self.forward = add(
            Histogram, "forward_seconds", "A step's pass through the layers.", buckets=_STEP_BUCKETS
        )
        self.gather = add(Counter, "gather_seconds", "Time spent gathering from other ranks.")
        self.sample = by_path(Histogram, "sample_seconds", "A step's head, rules and draw.")
        self.copy = by_path(Histogram, "copy_seconds", "A step's copy from device to host.")
        self.copy_bytes = by_path(Counter, "copy_bytes", "Bytes copied from device to host.")
        self.sampled_rows = by_path(Counter, "sampled_rows", "Rows drawn from.")

        self.sampler_restarts = add(Counter, "sampler_restarts", "Pool actors replaced.")

        self.waiting = add(Gauge, "num_requests_waiting", "Sequences waiting for the batch.")
        self.running = add(Gauge, "num_requests_running", "Sequences in the batch.")
        self.kv_usage = add(Gauge, "kv_cache_usage_perc", "Share of KV pages in use, 0 to 1.")
        self.preemptions = add(Counter, "num_preemptions", "Sequences that lost their pages.")
        self.lora_loads = add(Counter, "lora_loads", "LoRA adapters loaded into a slot.")
        self.weight_version = add(Gauge, "weight_version", "The number of its weights' update.")
        self.weight_update = add(Gauge, "weight_update_seconds", "The time of its last update.")

        self.first_token = latency("time_to_first_token_seconds", "Arrival to first token.")
        self.inter_token = WeightedHistogram(
            "dovetail_inter_token_latency_seconds",
            "One token to the next.",
            self._labels,
            _REQUEST_BUCKETS,
        )
        self.registry.register(self.inter_token)
        self.queue_time = latency("request_queue_time_seconds", "Arrival to first step.")
        self.end_to_end = latency("e2e_request_latency_seconds", "Arrival to last token.")
        self.prompt_tokens = add(Counter, "prompt_tokens", "Tokens in prompts.")
        self.image_tokens = add(Counter, "image_tokens", "Tokens that the vision tower has made.")
        self.generation_tokens = add(Counter, "generation_tokens", "Tokens generated.")
        self.prefix_queries = add(Counter, "prefix_cache_queries", "Prompt tokens looked up.")
        self.prefix_hits = add(Counter, "prefix_cache_hits", "Prompt tokens found in the cache.")
        self.replayed_tokens = add(Counter, "replayed_tokens", "Tokens from the replay cache.")
        self.draft_tokens = add(
            Counter, "spec_decode_num_draft_tokens", "Draft tokens that were run."
        )
        self.accepted_tokens = add(
            Counter, "spec_decode_num_accepted_tokens", "Draft tokens accepted."
        )
        self.drafted_at = by_position("draft_tokens", "Draft tokens that were run")
        self.accepted_at = by_position("accepted_tokens", "Draft tokens accepted")
        self.reasoning_tokens = add(Counter, "reasoning_tokens", "Tokens in thoughts.")
        reasons = ("model", "budget", "confidence", "loop")
        self.thinking_closed = add_by(
            "reason", reasons, Counter, "thinking_closed", "Thoughts closed."
        )
        self.success = add_by(
            "finished_reason", ("stop", "length"), Counter, "request_success", "Sequences finished."
        )

        numbers = tuple(map(str, range(stages)))
        self._stage_seconds = {
            name: add_by("stage", numbers, Histogram, f"stage_{name}", text, buckets=_STEP_BUCKETS)
            for name, text in _STAGE_SECONDS.items()
        }
        self._stage_bytes = add_by(
            "stage", numbers, Counter, "stage_activation_bytes", "Activations that a stage sent."
        )

    def record_stage(self, stage: int, timing: StageTiming) -> None:
        for name, histograms in self._stage_seconds.items():
            histograms[str(stage)].observe(getattr(timing, name))
        self._stage_bytes[str(stage)].inc(timing.activation_bytes)
