"""The engine's settings, which are also `LLM`'s keyword arguments."""

import datetime
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
KVCacheDtype = Literal["auto", "fp8"]
Precision = Literal["fast", "precise"]
Quantize = Literal["q8_0"]
Speculation = Literal["auto", "off", "ngram", "mtp", "draft"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
SamplingPath = Literal["auto", "host", "pool"]

MAX_LORA_RANK = 256
"""A GPU keeps this many sums for each row of a tile."""

_CHOICES = {
    "device": Device,
    "dtype": Dtype,
    "kv_cache_dtype": KVCacheDtype,
    "sampling_path": SamplingPath,
    "speculation": Speculation,
    "precision": Precision,
    "logprobs_mode": LogprobsMode,
}
_SIZES = (
    *("max_model_len", "threads", "max_batch_size", "max_batch_tokens", "kv_cache_gb"),
    *("thinking_budget", "stages", "tensor_parallel_size", "max_replicas", "max_loras"),
    *("max_images", "max_image_tokens"),
)
_HOST_AND_PORT = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?")


class OptionsError(ValueError):
    """Settings have bad values, or contradict each other. Each argument is one sentence."""

    @property
    def problems(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        return " ".join(self.problems)


def iso_date(value: object) -> str:
    """Returns a date as YYYY-MM-DD. YAML reads that text as a date, so either will do."""
    try:
        return datetime.date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("chat_template_date must be a date such as 2026-01-31.") from None


def named_adapters(modules: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """The place of each adapter in `lora_modules`, by its name."""
    if isinstance(modules, Mapping):
        return {str(name): str(place) for name, place in modules.items()}
    named: dict[str, str] = {}
    for module in [modules] if isinstance(modules, str) else modules:
        name, _, place = (part.strip() for part in module.partition("="))
        if not (name and place) or name in named:
            problem = "has two adapters of that name" if name in named else "takes name=path"
            raise ValueError(f"lora_modules {problem}: {module!r}.")
        named[name] = place
    return named


def generation_overrides(setting_value: object) -> dict[str, Any] | None:
    """Check `override_generation_config`. A key whose value is null is not overridden."""
    # That module imports this one's types.
    from dovetail_engine.protocol.params import SAMPLING_DEFAULTS, SamplingParams

    setting = "override_generation_config"
    known = [*SAMPLING_DEFAULTS, "max_new_tokens"]
    if not isinstance(setting_value, Mapping):
        raise ValueError(f"{setting} must be an object, such as {{'temperature': 0.6}}.")
    if unknown := [str(name) for name in setting_value if name not in known]:
        raise ValueError(f"{setting} takes only {', '.join(known)}, and not {', '.join(unknown)}.")
    overrides = {name: value for name, value in setting_value.items() if value is not None}
    for name, value in overrides.items():
        if isinstance(value, bool):
            raise ValueError(f"In {setting}, {name} must be a number, not {value}.")
    cap = overrides.get("max_new_tokens", 1)
    if not (isinstance(cap, int) and cap > 0):
        raise ValueError(f"In {setting}, max_new_tokens must be a positive integer, not {cap!r}.")
    try:
        SamplingParams(**{name: overrides[name] for name in SAMPLING_DEFAULTS if name in overrides})
    except ValueError as error:
        raise ValueError(f"In {setting}, {error}") from None
    return overrides or None


def template_variables(setting_value: object) -> dict[str, Any] | None:
    """Check `default_chat_template_kwargs`."""
    if not (
        isinstance(setting_value, Mapping) and all(isinstance(name, str) for name in setting_value)
    ):
        raise ValueError(
            "default_chat_template_kwargs must be an object whose keys are variables' names, "
            "such as {'enable_thinking': False}."
        )
    return dict(setting_value) or None


def media_domains(setting_value: object) -> tuple[str, ...]:
    """Check `allowed_media_domains`."""
    domains = tuple(setting_value) if isinstance(setting_value, list | tuple) else (setting_value,)
    for domain in domains:
        found = _HOST_AND_PORT.fullmatch(domain) if isinstance(domain, str) else None
        if not found or int(found[1] or 0) > 65535:
            raise ValueError(
                "allowed_media_domains takes exact hosts, such as example.com or "
                f"example.com:8080, with no scheme, path or wildcard, and not {domain!r:.100}."
            )
    return domains


_CHECKED: dict[str, Callable[[object], Any]] = {
    "allowed_media_domains": media_domains,
    "chat_template_date": iso_date,
    "override_generation_config": generation_overrides,
    "default_chat_template_kwargs": template_variables,
}
"""Each of these checks a value, and returns it in its plain form."""


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Each field is the server setting of the same name. None picks a value for the machine."""

    revision: str | None = None
    device: Device = "auto"
    dtype: Dtype = "auto"
    quantize: Quantize | None = None
    precision: Precision = "fast"
    max_model_len: int | None = None
    chat_template: str | None = None
    chat_template_date: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] | None = None
    override_generation_config: Mapping[str, Any] | None = None
    truncate_embeddings: bool = False
    language_model_only: bool = False
    allowed_media_domains: Sequence[str] = ()
    max_images: int = 500
    max_image_tokens: int | None = None
    threads: int | None = None
    max_batch_size: int | None = None
    max_batch_tokens: int | None = None
    kv_cache_gb: float | None = None
    kv_cache_dtype: KVCacheDtype = "auto"
    gpu_memory_utilization: float = 0.9
    batch_invariant: bool = True
    tuning_dir: str | None = None
    screened_head: bool | None = None
    prefix_cache: bool = True
    replay_cache_mb: float = 64
    speculation: Speculation = "auto"
    draft_model: str | None = None
    lora_modules: Sequence[str] | Mapping[str, str] = ()
    lora_dir: str | None = None
    weight_update_dir: str | None = None
    max_loras: int = 8
    max_lora_rank: int = 64
    async_scheduling: bool | None = None
    stages: int = 1
    tensor_parallel_size: int = 1
    thinking_budget: int = 2048
    confidence_stop: bool = False
    thinking_watchdogs: bool = True
    adaptive_sampling: bool = False
    logprobs_mode: LogprobsMode = "raw_logprobs"
    return_sampling_mask: bool = False
    sampling_path: SamplingPath = "auto"
    logits_processors: Sequence[str] = ()
    trace_file: str | None = None
    dump_logits: bool = False
    max_replicas: int = 1
    """How many engines may share this machine's memory."""

    @property
    def has_lora(self) -> bool:
        return bool(self.lora_modules or self.lora_dir or self.weight_update_dir)

    @property
    def all_on_host(self) -> bool:
        """Whether no row is drawn on the device."""
        return self.dump_logits or self.sampling_path != "auto"

    def __post_init__(self) -> None:
        problems = [*self._bad_values(), *self._contradictions()]
        for name, check in _CHECKED.items():
            try:
                if (value := getattr(self, name)) is not None:
                    object.__setattr__(self, name, check(value))
            except ValueError as error:
                problems.append(str(error))
        if problems:
            raise OptionsError(*problems)

    def _bad_values(self) -> Iterator[str]:
        for name, kind in _CHOICES.items():
            if getattr(self, name) not in get_args(kind):
                yield f"{name} must be one of {', '.join(get_args(kind))}."
        if self.quantize and self.quantize not in get_args(Quantize):
            yield f"quantize must be one of {', '.join(get_args(Quantize))}."
        for name in _SIZES:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and float(value) > 0):
                yield f"{name} must be positive, not {value!r}."
        if not 0 < self.max_lora_rank <= MAX_LORA_RANK:
            yield f"max_lora_rank must be from 1 to {MAX_LORA_RANK}."
        if not 0 <= self.replay_cache_mb < float("inf"):
            yield f"replay_cache_mb must be 0 or more, not {self.replay_cache_mb}."
        if not 0 < self.gpu_memory_utilization <= 1:
            yield "gpu_memory_utilization must be above 0 and at most 1."
        try:
            named_adapters(self.lora_modules)
        except ValueError as error:
            yield str(error)

    def _contradictions(self) -> Iterator[str]:
        if self.speculation == "draft" and not self.draft_model:
            yield "speculation=draft needs draft_model, which names a small model."
        if self.draft_model and self.speculation in ("ngram", "mtp"):
            yield f"speculation={self.speculation} has no use for draft_model."
        if self.speculation == "mtp" and self.stages != 1:
            yield "speculation=mtp needs a single stage. Use ngram or draft."
        if self.dump_logits and not self.trace_file:
            yield "dump_logits needs trace_file, which it writes to."
