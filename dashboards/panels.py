"""What the dashboards show. `python -m dashboards.panels` rewrites the JSON files beside this."""

import json
from pathlib import Path

from dashboards.grafana import Panel, dashboard

# The replica variable lists engines, so it must not filter what the ingress counts.
MODEL = 'model_name="$model"'
ENGINES = f'{MODEL}, replica=~"$replica"'


def _sum(series: str, by: str) -> str:
    return f"sum by ({by}) ({series})" if by else f"sum({series})"


def gauge(name: str, by: str = "", where: str = ENGINES) -> str:
    return _sum(f"dovetail_{name}{{{where}}}", by)


def rate(name: str, by: str = "", where: str = ENGINES) -> str:
    return _sum(f"rate(dovetail_{name}{{{where}}}[$__rate_interval])", by)


def quantiles(name: str, by: str = "") -> dict[str, str]:
    buckets = rate(f"{name}_bucket", f"{by}, le" if by else "le")
    prefix = "{{" + by + "}} " if by else ""
    return {f"{prefix}p{p}": f"histogram_quantile({p / 100}, {buckets})" for p in (50, 95, 99)}


SERVING = [
    Panel(
        "Responses",
        "reqps",
        "On the generation routes, for all replicas. A stream that fails midway is a 5xx.",
        {"{{status}}": rate("http_responses_total", "status", MODEL)},
    ),
    Panel(
        "Tokens a second",
        "short",
        "Read from prompts, and generated.",
        {"prompt": rate("prompt_tokens_total"), "generated": rate("generation_tokens_total")},
    ),
    Panel(
        "Sequences finished",
        "ops",
        "By the reason that they ended.",
        {"{{finished_reason}}": rate("request_success_total", "finished_reason")},
    ),
    Panel(
        "Time to first token",
        "s",
        "From arrival at the engine.",
        quantiles("time_to_first_token_seconds"),
    ),
    Panel(
        "Time between tokens",
        "s",
        "From one token of a sequence to its next.",
        quantiles("inter_token_latency_seconds"),
    ),
    Panel(
        "Time to last token",
        "s",
        "From arrival at the engine.",
        quantiles("e2e_request_latency_seconds"),
    ),
    Panel(
        "Queue depth and replicas",
        "short",
        "Autoscaling aims for target_queue_depth running and waiting sequences a replica.",
        {
            "running": gauge("num_requests_running"),
            "waiting": gauge("num_requests_waiting"),
            "replicas": gauge("replicas", where=MODEL),
        },
        right_axis="replicas",
    ),
    Panel(
        "Time in the queue",
        "s",
        "From arrival at the engine to the first step.",
        quantiles("request_queue_time_seconds"),
    ),
    Panel(
        "KV cache in use",
        "percentunit",
        "The share of each replica's pages.",
        {"{{replica}}": gauge("kv_cache_usage_perc", "replica")},
    ),
    Panel(
        "Errors and rejections",
        "reqps",
        "For all replicas. queue_full is a 429. no_replica is a 503, so it counts in 5xx too.",
        {
            "5xx": rate("http_responses_total", where=f'{MODEL}, status="5xx"'),
            "{{reason}}": rate("requests_rejected_total", "reason", MODEL),
        },
    ),
    Panel(
        "Streams resumed",
        "ops",
        "Requests moved off a replica that died or ran out of drain time. For all replicas.",
        {"resumed": rate("streams_resumed_total", where=MODEL)},
    ),
    Panel(
        "Preemptions",
        "ops",
        "Sequences that lost their KV pages, to be computed again.",
        {"{{replica}}": rate("num_preemptions_total", "replica")},
    ),
    Panel(
        "LoRA loads",
        "ops",
        "Adapters loaded into a slot. A steady rate means that max_loras is too low.",
        {"{{replica}}": rate("lora_loads_total", "replica")},
    ),
    Panel(
        "Weight version",
        "short",
        "The number of the update that each replica has. Lines part while one is behind.",
        {"{{replica}}": gauge("weight_version", "replica")},
    ),
    Panel(
        "Time of the last update",
        "s",
        "At a replica: the wait for running answers, and the writing of new weights.",
        {"{{replica}}": gauge("weight_update_seconds", "replica")},
    ),
    Panel(
        "Prefix cache",
        "short",
        "Prompt tokens a second that were looked up, and that were found.",
        {"looked up": rate("prefix_cache_queries_total"), "found": rate("prefix_cache_hits_total")},
    ),
    Panel(
        "Replay cache",
        "short",
        "Tokens a second that were sent with no forward pass, beside all that were sent.",
        {"replayed": rate("replayed_tokens_total"), "all": rate("generation_tokens_total")},
    ),
    Panel(
        "Drafts",
        "short",
        "Guessed tokens a second that were run, and that were right.",
        {
            "drafted": rate("spec_decode_num_draft_tokens_total"),
            "accepted": rate("spec_decode_num_accepted_tokens_total"),
        },
    ),
    Panel(
        "Reasoning tokens a second",
        "short",
        "Counted when their sequence finishes.",
        {"reasoning": rate("reasoning_tokens_total")},
    ),
    Panel(
        "Thoughts closed",
        "ops",
        "By the model itself, or by a budget, the confidence stop or the loop check.",
        {"{{reason}}": rate("thinking_closed_total", "reason")},
    ),
]

_STEP = " + ".join(rate(f"{part}_seconds_sum") for part in ("forward", "sample", "copy"))

TAIL = [
    Panel(
        "Sample latency",
        "s",
        "A step's head, rules and draw, by path.",
        quantiles("sample_seconds", "path"),
    ),
    Panel(
        "Copy latency",
        "s",
        "A step's copy from the device to the host, by path.",
        quantiles("copy_seconds", "path"),
    ),
    Panel(
        "Forward latency",
        "s",
        "A step's pass through the layers.",
        quantiles("forward_seconds"),
    ),
    Panel(
        "Share of the step",
        "percentunit",
        "Each part of the time spent in the forward pass, sampling and copying.",
        {
            "forward": f"{rate('forward_seconds_sum')} / ({_STEP})",
            "{{path}} sample": f"{rate('sample_seconds_sum', 'path')} / scalar({_STEP})",
            "{{path}} copy": f"{rate('copy_seconds_sum', 'path')} / scalar({_STEP})",
        },
    ),
    Panel(
        "Bytes copied",
        "Bps",
        "From the device to the host, by path.",
        {"{{path}}": rate("copy_bytes_total", "path")},
    ),
    Panel(
        "Bytes copied for each row",
        "bytes",
        "By path.",
        {"{{path}}": f"{rate('copy_bytes_total', 'path')} / {rate('sampled_rows_total', 'path')}"},
    ),
    Panel(
        "Rows sampled",
        "rowsps",
        "By path.",
        {"{{path}}": rate("sampled_rows_total", "path")},
    ),
    Panel(
        "Steps a second",
        "ops",
        "Forward passes.",
        {"{{replica}}": rate("forward_seconds_count", "replica")},
    ),
    Panel(
        "Sampler restarts",
        "ops",
        "Pool workers that were replaced.",
        {"{{replica}}": rate("sampler_restarts_total", "replica")},
    ),
]


def _busy(*parts: str) -> dict[str, str]:
    return {
        "{{stage}} " + part.replace("_", " "): rate(f"stage_{part}_seconds_sum", "stage")
        for part in parts
    }


STAGES = [
    Panel(
        "Stages at work",
        "percentunit",
        "The share of its time that each stage spends, summed over replicas. Needs stages > 1.",
        _busy("compute", "encode", "send"),
    ),
    Panel(
        "Steps waiting",
        "short",
        "Steps, on average, that wait for each stage, and that it has handed on to later ones.",
        _busy("queue_wait", "downstream_wait"),
    ),
    Panel(
        "Activations sent",
        "Bps",
        "From each stage to the next.",
        {"{{stage}}": rate("stage_activation_bytes_total", "stage")},
    ),
]

RANKS = [
    Panel(
        "Time spent gathering",
        "percentunit",
        "The share of its time that a replica's first rank spends on gathers, waits included. "
        "Needs tensor_parallel_size > 1.",
        {"{{replica}}": rate("gather_seconds_total", "replica")},
    ),
]

DASHBOARDS = {"serving": SERVING, "tail": [*TAIL, *STAGES, *RANKS]}


def files() -> dict[Path, str]:
    folder = Path(__file__).parent
    return {
        folder / f"{name}.json": json.dumps(dashboard(name, panels), indent=2) + "\n"
        for name, panels in DASHBOARDS.items()
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
