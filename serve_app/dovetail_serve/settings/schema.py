"""The one definition of the server's settings."""

import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)

from dovetail_engine import machine
from dovetail_engine.protocol.options import (
    Device,
    Dtype,
    EngineOptions,
    Precision,
    Quantize,
    SamplingPath,
    Speculation,
    iso_date,
)
from dovetail_serve import vllm_flags

PREFIX = "DOVETAIL_"
_OTHER_VARIABLES = re.compile(r"KERNELS|CPU_LANES|TEST_\w+|(\w+_)?(SERVICE_\w+|PORT_\d+_\w+)")

# These are read as they were typed. YAML would turn 0123 into 83, and 1.10 into 1.1.
_TEXT_SETTINGS = {"model", "served_model_name", "revision", "api_key", "trace_file"}


class SettingsError(ValueError):
    """A setting is unknown or has a bad value. The message is one line."""


def _split(value: object) -> object:
    if isinstance(value, str | int | float):
        value = [str(value)]
    if isinstance(value, list | tuple):
        return [part.strip() for item in value for part in str(item).split(",") if part.strip()]
    return value


def _clean_key(value: object) -> object:
    """A key that was read from a file often has a line ending or a BOM, which no header holds."""
    if not isinstance(value, str):
        return value
    key = value.removeprefix("\ufeff").strip()
    if len(key.splitlines()) != 1:
        raise ValueError("It must be one line of text")
    return key


ApiKey = Annotated[SecretStr | None, BeforeValidator(_clean_key)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split)]

# YAML reads a bare `off` as false, and llama.cpp writes its types in capitals.
_OR_OFF = BeforeValidator(lambda value: "off" if value is False else value)
_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    """A name is the same as a flag, a YAML key, a `serve run` argument and a variable."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    model: str = _setting(
        ..., "A hub id, a folder, a .gguf file, or owner/repo:Q4_K_M.", min_length=1
    )
    served_model_name: Names = _setting((), "Names that the API answers to. Default: `model`.")
    revision: str | None = _setting(None, "A branch, tag or commit on the hub.")
    device: Device = _setting("auto", "auto, cpu or cuda.")
    dtype: Dtype = _setting("auto", "Of weights and KV cache: auto, bfloat16, float16 or float32.")
    quantize: Annotated[Quantize | None, _ANY_CASE] = _setting(
        None, "q8_0 quantises float weights as they load."
    )
    precision: Precision = _setting(
        "fast", "On a CPU, fast rounds activations to bf16 or int8, and precise does not."
    )
    max_model_len: int | None = _setting(
        None, "Prompt and answer together, in tokens. Default: the model's, if it fits.", gt=1
    )
    chat_template: str | None = _setting(None, "A Jinja template, or a file that holds one.")
    chat_template_date: Annotated[str, BeforeValidator(iso_date)] | None = _setting(
        None, "The date that a chat template prints, as YYYY-MM-DD. Default: today."
    )

    host: str = _setting("127.0.0.1", "The address to listen on.", min_length=1)
    port: int = _setting(8000, "The port to listen on.", gt=0, lt=65536)
    api_key: ApiKey = _setting(None, "The key that clients must send.")
    cors_origins: Names = _setting((), "Origins whose pages may call the API, or *.")

    threads: int | None = _setting(
        None, "Kernel threads for each replica. Default: the cores, shared out.", gt=0, le=1024
    )
    max_batch_size: int | None = _setting(
        None, "Sequences in a step. Default: 32, or 256 on a GPU.", gt=0
    )
    max_batch_tokens: int | None = _setting(
        None, "Tokens in a step. Default: 288, or 4096 on a GPU.", gt=0
    )
    kv_cache_gb: float | None = _setting(
        None, "GiB of KV cache for each replica. Default: a full batch's, if it fits.", gt=0
    )
    gpu_memory_utilization: float = _setting(
        0.9, "The share of a GPU that a replica fills.", gt=0, le=1
    )
    batch_invariant: bool = _setting(
        False, "On a GPU, give a request the same logits in any batch. A CPU always does."
    )
    screened_head: bool | None = _setting(
        None, "Compute only the logits that can win. It changes no token. On by default on a CPU."
    )
    prefix_cache: bool = _setting(True, "Share the KV pages of prompts that begin alike.")
    replay_cache_mb: float = _setting(
        64, "MiB of greedy and seeded answers to keep for repeats; 0 is off.", ge=0
    )
    speculation: Annotated[Speculation, _OR_OFF] = _setting(
        "auto", "Draft from suffix matches (ngram), also with a model (mtp, draft), or not (off)."
    )
    draft_model: str | None = _setting(None, "A small model with the same tokens, to draft with.")
    async_scheduling: bool | None = _setting(
        None, "Start each step before the last one's tokens are read. On by default on a GPU."
    )
    stages: int = _setting(1, "Actors that share each replica's layers.", gt=0, le=64)

    thinking_budget: int = _setting(2048, "Reasoning tokens at medium reasoning_effort.", gt=0)
    confidence_stop: bool = _setting(False, "The confidence stop, for requests that do not say.")
    thinking_watchdogs: bool = _setting(True, "Whether the confidence and loop stops may act.")
    adaptive_sampling: bool = _setting(False, "Adaptive sampling, for requests that do not say.")
    sampling_path: SamplingPath = _setting("auto", "auto (by row), host or pool.")
    sampler_workers: int = _setting(2, "Pool actors for each replica.", gt=0, le=256)
    logits_processors: Names = _setting((), "Plug-ins, each as module:function.")
    plugin_timeout_s: float = _setting(
        2, "How long a pool actor may take over a row.", gt=0, le=3600
    )
    trace_file: str | None = _setting(None, "A file that gets a JSON line for each token.")
    dump_logits: bool = _setting(False, "Add the best logits to each line of the trace.")

    num_cpus: float = _setting(0, "Ray CPUs that each replica, or each stage, asks for.", ge=0)
    num_gpus: float | None = _setting(None, "Ray GPUs for each. Default: 1 on cuda.", ge=0, le=1)
    ingress_replicas: int = _setting(1, "Ingress replicas.", gt=0)
    min_replicas: int = _setting(1, "The fewest engine replicas; may be 0.", ge=0)
    max_replicas: int = _setting(1, "The most engine replicas.", gt=0)
    target_queue_depth: float = _setting(
        16, "Sequences, running and waiting, to aim for at each replica.", gt=0
    )
    upscale_delay_s: float = _setting(5, "How long load must last to add a replica.", ge=0)
    downscale_delay_s: float = _setting(300, "How long a lull must last to remove one.", ge=0)
    max_queued_requests: int = _setting(
        256, "Sequences that may wait at a replica before it answers 429.", ge=0
    )
    drain_timeout_s: float = _setting(
        120, "How long a stopping replica may take to finish its requests.", ge=0
    )
    step_timeout_s: float = _setting(
        120, "How long one step may take before its replica counts as frozen.", gt=0
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas is over max_replicas, which is {self.max_replicas}.")
        if self.device == "cuda" and self.num_gpus == 0:
            raise ValueError("device=cuda needs num_gpus above 0.")
        self.engine_options()
        return self

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def model_at_revision(self) -> str:
        return f"{self.model}@{self.revision}"

    def local_threads(self) -> int:
        """Give the number of kernel threads for a replica or stage on this machine."""
        cores = int(self.num_cpus) or machine.available_cores() // self.max_replicas
        return self.threads or max(1, cores)

    def engine_options(self) -> EngineOptions:
        fields = dataclasses.fields(EngineOptions)
        return EngineOptions(**{field.name: getattr(self, field.name) for field in fields})


def unknown_name(
    name: str, spell: Callable[[str], str] = str, also_known: Iterable[str] = ()
) -> SettingsError:
    """`spell` writes a setting's name as the user would here: as a flag, say, or a variable."""
    plain = name.removeprefix(PREFIX).lstrip("-").lower().replace("-", "_")
    if advice := vllm_flags.ADVICE.get(plain.removeprefix("no_").partition(".")[0]):
        advice = re.sub(r"`(\w+)`", lambda setting: spell(setting[1]), advice)
        return SettingsError(f"{name} is a setting of vLLM's. {advice}")
    known = map(spell, [*Settings.model_fields, *also_known])
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
    return SettingsError(f"Unknown setting {name}. Did you mean {nearest}?")


def _by_field(given: Mapping[Any, Any]) -> dict[str, Any]:
    values = {str(name).replace("-", "_"): value for name, value in given.items()}
    for name in values.keys() - Settings.model_fields.keys():
        raise unknown_name(name)
    return {name: value for name, value in values.items() if value is not None}


def _variable(name: str) -> str:
    return PREFIX + name.upper()


def _from_environment() -> dict[str, str]:
    known = {_variable(name): name for name in Settings.model_fields}
    values = {}
    for variable, value in os.environ.items():
        # Kubernetes sets variables under this prefix for any Service that is named after us.
        foreign = value.startswith("tcp://") or _OTHER_VARIABLES.fullmatch(variable[len(PREFIX) :])
        if variable.startswith(PREFIX) and value and not foreign:
            if variable not in known:
                raise unknown_name(variable, _variable)
            values[known[variable]] = value
    return values


def _explain_syntax(error: Exception) -> str:
    """Name the line, but do not quote it, because it may hold the API key."""
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return " ".join(str(error).split())
    for number, line in enumerate((error.problem_mark.buffer or "").splitlines(), start=1):
        if line.startswith("```"):
            return f"line {number} is a Markdown code fence. Delete it."
        if re.match(r"[ \w-]*:?\N{NO-BREAK SPACE}", line):
            return f"line {number} has a no-break space. Type a plain space there."
    return f"line {error.problem_mark.line + 1}: {error.problem}."


def _from_file(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        content, as_typed = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read {path}: {_explain_syntax(error)}") from None
    if not isinstance(content, dict | None):
        raise SettingsError(f"{path} must hold `name: value` lines.")
    values = _by_field(content or {})
    for key, text in (as_typed or {}).items():
        if (name := key.replace("-", "_")) in _TEXT_SETTINGS and name in values:
            values[name] = text
    return values


def load_settings(given: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Read the settings. What is given outranks `DOVETAIL_*` variables, which outrank the file."""
    values = (_from_file(file) if file else {}) | _from_environment() | _by_field(given)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "missing":
            where = f", and {file} has none" if file else ""
            raise SettingsError(f"No model is given{where}. Name a hub id or a folder.") from None
        problem = str(first["ctx"]["error"]) if first["type"] == "value_error" else first["msg"]
        if first["loc"]:
            shown = "" if first["loc"][0] == "api_key" else f"{first['input']!r:.60} "
            problem = f"Bad value {shown}for {first['loc'][0]}: {problem}."
        raise SettingsError(problem) from None
