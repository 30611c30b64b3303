"""vLLM's flags that have an equal here, or whose value must be read to decide."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from dovetail_engine.from_vllm import speculation
from dovetail_engine.from_vllm.values import (
    as_integer,
    as_list,
    as_object,
    json_or_text,
    with_suffix_applied,
)
from dovetail_engine.from_vllm.verdicts import (
    ALREADY_SO,
    Mapped,
    NotNeeded,
    Refused,
    Rule,
    Verdict,
    flags,
)
from dovetail_engine.protocol.params import MAX_TOP_LOGPROBS, SAMPLING_DEFAULTS

Values = Mapping[str, Any]

FP8_CACHES = ("fp8", "fp8_e4m3")
"""vLLM's names for the FP8 KV cache that Dovetail has."""

_DTYPES = {"half": "float16", "float": "float32"}
_ONLY_STORED_FORMATS = re.compile(r"(auto_)?(awq|gptq).*|compressed.tensors|gguf|marlin|moe_wna16")
"""vLLM never makes these from floats, so the flag only repeats what the checkpoint says."""

_TASKS = ("auto", "generate", "pooling", "embed", "embedding", "score")
_SCHEMA_CHANGES = ("disable_any_whitespace", "disable_additional_properties", "enable_in_reasoning")


def renamed(setting: str, convert: Callable[[Any], Any] = lambda value: value) -> Rule:
    return lambda value, all_values: Mapped({setting: convert(value)})


def dtype_name(value: object) -> str:
    """`value` may be a torch.dtype."""
    name = str(value).removeprefix("torch.")
    return _DTYPES.get(name, name)


def _same_as(setting: str, reason: str) -> Rule:
    def rule(value: Any, all_values: Values) -> Verdict:
        default = "main" if setting == "revision" else None
        return (
            ALREADY_SO if str(value) == str(all_values.get(setting, default)) else Refused(reason)
        )

    return rule


def _data_parallel_size(value: Any, all_values: Values) -> Verdict:
    replicas = as_integer(value)
    if replicas == 1:
        return ALREADY_SO
    return Mapped({"min_replicas": replicas, "max_replicas": replicas})


def _data_parallel_size_local(value: Any, all_values: Values) -> Verdict:
    if str(value) == str(all_values.get("data_parallel_size", 1)):
        return ALREADY_SO
    return Refused("one command starts every replica. Join a Ray cluster with --address.")


def _expert_parallel(value: Any, all_values: Values) -> Verdict:
    if value and str(all_values.get("data_parallel_size", 1)) != "1":
        return Refused(
            "each replica holds all the experts. To split a model, use `tensor_parallel_size`."
        )
    if str(all_values.get("tensor_parallel_size", 1)) != "1":
        return NotNeeded("each rank holds an equal share of every expert.")
    return NotNeeded("one device has no other to share its experts with.")


def _generation_config(value: Any, all_values: Values) -> Verdict:
    if value == "auto":
        return ALREADY_SO
    if value != "vllm":
        return Refused("put that file's sampling defaults in `override_generation_config`.")
    return Mapped({"override_generation_config": dict(SAMPLING_DEFAULTS)})


def _kv_cache_dtype_skip_layers(value: Any, all_values: Values) -> Verdict:
    if as_list(value) and all_values.get("kv_cache_dtype") in FP8_CACHES:
        return Refused("`kv_cache_dtype` applies to every layer.")
    return ALREADY_SO


def _quantization(value: Any, all_values: Values) -> Verdict:
    if _ONLY_STORED_FORMATS.fullmatch(str(value).lower()):
        return NotNeeded("a checkpoint says how it is quantised.")
    return Refused(
        "floats can be quantised only to q8_0, with `quantize`. "
        "A checkpoint that is already quantised needs no flag."
    )


def _task(value: Any, all_values: Values) -> Verdict:
    if value in _TASKS:
        return NotNeeded("the model's own files say whether it chats, embeds or reranks.")
    return Refused("a model can only chat, embed or rerank.")


def _max_logprobs(value: Any, all_values: Values) -> Verdict:
    reason = f"a request can always ask for up to {MAX_TOP_LOGPROBS} logprobs."
    return NotNeeded(reason) if 0 <= as_integer(value) <= MAX_TOP_LOGPROBS else Refused(reason)


def _limit_mm_per_prompt(value: Any, all_values: Values) -> Verdict:
    limits = json_or_text(value)
    if isinstance(limits, str):  # As in image=4,video=0.
        limits = dict(part.partition("=")[::2] for part in limits.split(","))
    counts = {
        kind: as_integer(limit.get("count", 1) if isinstance(limit, Mapping) else limit)
        for kind, limit in as_object(limits).items()
        if not (kind == "image" and isinstance(limit, Mapping) and "count" not in limit)
    }
    images = counts.pop("image", None)
    if any(counts.values()):
        return Refused("only text and images are served. Set the other limits to 0.")
    if images is None:
        return ALREADY_SO
    return Mapped({"max_images": images} if images else {"language_model_only": True})


def _structured_outputs_config(value: Any, all_values: Values) -> Verdict:
    config = as_object(value)
    if changes := [key for key in _SCHEMA_CHANGES if config.get(key)]:
        return Refused(f"structured output has no {' or '.join(changes)}.")
    return NotNeeded("structured output is always on, and has one back end.")


BY_VALUE = {
    **flags(renamed("max_batch_size", with_suffix_applied), options="max_num_seqs"),
    **flags(renamed("max_batch_tokens", with_suffix_applied), options="max_num_batched_tokens"),
    **flags(renamed("max_queued_requests"), options="max_num_queued_reqs"),
    **flags(renamed("prefix_cache"), switches="enable_prefix_caching"),
    **flags(renamed("gpu_memory_utilization"), options="device_memory_utilization"),
    **flags(
        renamed("kv_cache_gb", lambda value: as_integer(value) / 2**30),
        options="kv_cache_memory_bytes",
    ),
    **flags(renamed("stages"), options="pipeline_parallel_size"),
    **flags(renamed("ingress_replicas"), options="api_server_count"),
    **flags(renamed("drain_timeout_s"), options="shutdown_timeout"),
    **flags(renamed("cors_origins", as_list), options="allowed_origins"),
    **flags(_data_parallel_size, options="data_parallel_size"),
    **flags(_data_parallel_size_local, options="data_parallel_size_local"),
    **flags(_expert_parallel, switches="enable_expert_parallel"),
    **flags(_generation_config, options="generation_config"),
    **flags(speculation.speculative_config, options="speculative_config"),
    **flags(speculation.spec_method, options="spec_method"),
    **flags(speculation.spec_model, options="spec_model speculative_model"),
    **flags(_kv_cache_dtype_skip_layers, lists="kv_cache_dtype_skip_layers"),
    **flags(_quantization, options="quantization"),
    **flags(_task, options="task runner"),
    **flags(_max_logprobs, options="max_logprobs"),
    **flags(_limit_mm_per_prompt, options="limit_mm_per_prompt"),
    **flags(_structured_outputs_config, options="structured_outputs_config"),
    **flags(
        _same_as("model", "the tokenizer and the config always come from the model's own files."),
        options="tokenizer hf_config_path",
    ),
    **flags(
        _same_as("revision", "the tokenizer always has the model's `revision`."),
        options="tokenizer_revision",
    ),
}
