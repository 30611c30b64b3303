"""Settings that both programs have under one name, and vLLM's ways to write their values."""

from collections.abc import Callable, Mapping
from typing import Any

from dovetail_engine.from_vllm.by_value import FP8_CACHES, Values, dtype_name
from dovetail_engine.from_vllm.values import (
    as_list,
    as_object,
    is_unset,
    json_or_text,
    with_suffix_applied,
)


def _max_model_len(value: Any) -> Any:
    """vLLM's -1 and auto ask for the longest window that fits, which is the default here."""
    if is_unset(value) or str(value).strip().lower() in ("-1", "auto"):
        return None
    return with_suffix_applied(value)


def _lora_modules(value: Any) -> Any:
    """An adapter may be written as {"name": ..., "path": ...}, alone or in a list."""
    if isinstance(value, Mapping) and not {"name", "path"} <= value.keys():
        return value
    modules = []
    for module in (module for item in as_list(value) for module in as_list(item)):
        fields = json_or_text(module)
        if isinstance(fields, Mapping) and {"name", "path"} <= fields.keys():
            modules.append(f"{fields['name']}={fields['path']}")
        elif isinstance(fields, Mapping) or str(module).startswith("{"):
            raise ValueError('an adapter in JSON must be {"name": "...", "path": "..."}')
        else:
            modules.append(module)
    return modules


def _logits_processors(value: Any) -> Any:
    if any(isinstance(name, type) or str(name).startswith("vllm.") for name in as_list(value)):
        raise ValueError("vLLM's classes are not run, and a plug-in here is module:function")
    return value


def _object_or_none(value: Any) -> Any:
    return None if is_unset(value) else as_object(value)


def _numbers_or_none(value: Any) -> Any:
    """YAML gives text for a number in quotes, and for one such as 1e-2."""
    fields = _object_or_none(value)
    return fields and {name: json_or_text(number) for name, number in fields.items()}


def _kv_cache_dtype(value: Any, all_values: Values) -> str:
    """vLLM also takes the name of the weights' own type."""
    if value in FP8_CACHES:
        return "fp8"
    if is_unset(value) or dtype_name(value) in ("auto", dtype_name(all_values.get("dtype"))):
        return "auto"
    raise ValueError(f"it takes auto, which is the weights' type, or fp8 (e4m3), and not {value}")


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "dtype": dtype_name,
    "max_model_len": _max_model_len,
    "lora_modules": _lora_modules,
    "logits_processors": _logits_processors,
    "override_generation_config": _numbers_or_none,
    "default_chat_template_kwargs": _object_or_none,
}


def converted(name: str, value: Any, all_values: Values) -> Any:
    """The value of a setting in Dovetail's form. What cannot be read raises ValueError."""
    if name == "kv_cache_dtype":
        return _kv_cache_dtype(value, all_values)
    return _CONVERSIONS[name](value) if name in _CONVERSIONS else value


SHARED_NAMES = {
    *_CONVERSIONS,
    "kv_cache_dtype",
    *("model", "served_model_name", "revision", "chat_template", "host", "port", "api_key"),
    *("gpu_memory_utilization", "max_loras", "max_lora_rank", "async_scheduling", "logprobs_mode"),
    "allowed_media_domains",
    "language_model_only",
    "return_sampling_mask",
    "tensor_parallel_size",
}
