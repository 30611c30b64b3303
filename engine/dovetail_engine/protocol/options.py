"""The engine's settings, which are also `LLM`'s keyword arguments."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
Precision = Literal["fast", "precise"]
Quantize = Literal["q8_0"]
Speculation = Literal["auto", "off", "ngram", "mtp", "draft"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
SamplingPath = Literal["auto", "host", "pool"]

MAX_LORA_RANK = 256
"""A GPU keeps this many sums for each row of a tile."""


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
    threads: int | None = None
    max_batch_size: int | None = None
    max_batch_tokens: int | None = None
    kv_cache_gb: float | None = None
    gpu_memory_utilization: float = 0.9
    batch_invariant: bool = False
    screened_head: bool | None = None
    prefix_cache: bool = True
    replay_cache_mb: float = 64
    speculation: Speculation = "auto"
    draft_model: str | None = None
    lora_modules: Sequence[str] | Mapping[str, str] = ()
    lora_dir: str | None = None
    max_loras: int = 8
    max_lora_rank: int = 64
    async_scheduling: bool | None = None
    stages: int = 1
    thinking_budget: int = 2048
    confidence_stop: bool = False
    thinking_watchdogs: bool = True
    adaptive_sampling: bool = False
    logprobs_mode: LogprobsMode = "raw_logprobs"
    sampling_path: SamplingPath = "auto"
    logits_processors: Sequence[str] = ()
    trace_file: str | None = None
    dump_logits: bool = False
    max_replicas: int = 1
    """How many engines may share this machine's memory."""

    @property
    def has_lora(self) -> bool:
        return bool(self.lora_modules or self.lora_dir)

    @property
    def all_on_host(self) -> bool:
        """Whether no row is drawn on the device."""
        return self.dump_logits or self.sampling_path != "auto"

    def __post_init__(self) -> None:
        choices = {"device": Device, "dtype": Dtype, "sampling_path": SamplingPath}
        choices |= {
            "speculation": Speculation,
            "precision": Precision,
            "logprobs_mode": LogprobsMode,
        }
        choices |= {"quantize": Quantize} if self.quantize else {}
        for name, kind in choices.items():
            if getattr(self, name) not in get_args(kind):
                raise ValueError(f"{name} must be one of {', '.join(get_args(kind))}.")
        sizes = ["max_model_len", "threads", "max_batch_size", "max_batch_tokens", "kv_cache_gb"]
        for name in [*sizes, "thinking_budget", "stages", "max_replicas", "max_loras"]:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be positive, not {value}.")
        if not 0 < self.max_lora_rank <= MAX_LORA_RANK:
            raise ValueError(f"max_lora_rank must be from 1 to {MAX_LORA_RANK}.")
        named_adapters(self.lora_modules)
        if not 0 <= self.replay_cache_mb < float("inf"):
            raise ValueError(f"replay_cache_mb must be 0 or more, not {self.replay_cache_mb}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ValueError("gpu_memory_utilization must be above 0 and at most 1.")
        if self.chat_template_date is not None:
            object.__setattr__(self, "chat_template_date", iso_date(self.chat_template_date))
        if self.speculation == "draft" and not self.draft_model:
            raise ValueError("speculation=draft needs draft_model, which names a small model.")
        if self.draft_model and self.speculation in ("ngram", "mtp"):
            raise ValueError(f"speculation={self.speculation} has no use for draft_model.")
        if self.speculation == "mtp" and self.stages > 1:
            raise ValueError("speculation=mtp needs a single stage. Use ngram or draft.")
        if self.dump_logits and not self.trace_file:
            raise ValueError("dump_logits needs trace_file, which it writes to.")
