"""The one definition of the server's settings."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    SecretStr,
    model_validator,
)

from dovetail_engine import machine
from dovetail_engine.from_vllm.values import as_list
from dovetail_engine.protocol.options import (
    MAX_LORA_RANK,
    Device,
    Dtype,
    EngineOptions,
    KVCacheDtype,
    LogprobsMode,
    Precision,
    Quantize,
    SamplingPath,
    Speculation,
    generation_overrides,
    iso_date,
    named_adapters,
    template_variables,
)

_OF_THE_SERVER = (
    "models",
    "host",
    "port",
    "api_key",
    "cors_origins",
    "allowed_hosts",
    "ingress_replicas",
    "tuning_dir",
)
_OF_ONE_MODEL = ("served_model_name", "lora_modules", "lora_dir")
_MERGED_BY_KEY = ("override_generation_config", "default_chat_template_kwargs")


def _split(value: object) -> object:
    if isinstance(value, Mapping):
        return [f"{name}={place}" for name, place in value.items()]
    if isinstance(value, str | int | float):
        value = [value]
    if isinstance(value, list | tuple):
        items = [item for each in value for item in as_list(each)]
        return [part.strip() for item in items for part in str(item).split(",") if part.strip()]
    return value


def _clean_key(value: object) -> object:
    """A key that was read from a file often has a line ending or a BOM, which no header holds."""
    if isinstance(value, list | tuple):
        if len(value) > 1:
            raise ValueError("The server takes one key, not several")
        value = value[0] if value else ""
    if not isinstance(value, str):
        return value
    key = value.removeprefix("\ufeff").strip()
    if not key:
        raise ValueError("It must be one line of text, but is empty. For no key, do not set it")
    if len(key.splitlines()) != 1:
        raise ValueError("It must be one line of text")
    return key


GenerationOverrides = Annotated[dict[str, Any], AfterValidator(generation_overrides)]
TemplateVariables = Annotated[dict[str, Any], AfterValidator(template_variables)]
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
        "", "A hub id, a folder, a .gguf file, or owner/repo:Q4_K_M.", min_length=1
    )
    models: tuple[dict[str, Any], ...] = _setting(
        (), "Several models, each with a `model` and any settings of its own, as a YAML list."
    )
    served_model_name: Names = _setting((), "Names that the API answers to. Default: `model`.")
    revision: str | None = _setting(None, "A branch, tag or commit on the hub.")
    device: Device = _setting("auto", "auto, cpu or cuda.")
    dtype: Dtype = _setting("auto", "Of the weights: auto, bfloat16, float16 or float32.")
    quantize: Annotated[Quantize | None, _ANY_CASE] = _setting(
        None, "q8_0 quantises float weights as they load."
    )
    precision: Precision = _setting(
        "fast", "On a CPU, activations are bf16 or int8 if fast, and fp32 or int16 if precise."
    )
    max_model_len: int | None = _setting(
        None, "Prompt and answer together, in tokens. Default: the model's, if it fits.", gt=1
    )
    chat_template: str | None = _setting(None, "A Jinja template, or a file that holds one.")
    chat_template_date: Annotated[str, BeforeValidator(iso_date)] | None = _setting(
        None, "The date that a chat template prints, as YYYY-MM-DD. Default: today."
    )
    default_chat_template_kwargs: TemplateVariables | None = _setting(
        None, "Variables of the chat template, as JSON, for requests that do not set them."
    )
    override_generation_config: GenerationOverrides | None = _setting(
        None, "Sampling defaults, as JSON, that outrank the model's generation_config.json."
    )
    truncate_embeddings: bool = _setting(
        False, "Cut a text to embed that is past the window, in place of refusing it."
    )
    embed_token_ids: bool = _setting(
        False, "Trust that the token ids which clients send to embed are this model's own."
    )
    language_model_only: bool = _setting(
        False, "Leave the vision tower unloaded, and take no images."
    )
    allowed_media_domains: Names = _setting(
        (), "Hosts from which images' URLs may be fetched. Default: none, so inline data only."
    )
    max_images: int = _setting(500, "Images in one request.", gt=0)
    max_image_tokens: int | None = _setting(
        None, "Read an image at a lower detail if it would take more tokens than this.", gt=0
    )

    host: str = _setting("127.0.0.1", "The address to listen on.", min_length=1)
    port: int = _setting(8000, "The port to listen on.", gt=0, lt=65536)
    api_key: ApiKey = _setting(None, "The key that clients must send.")
    cors_origins: Names = _setting((), "Origins whose pages may call the API, or *.")
    allowed_hosts: Names = _setting(
        (), "Host names, beside loopback's, that a server with no key answers to, or *."
    )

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
    kv_cache_dtype: KVCacheDtype = _setting(
        "auto", "auto is the type of the weights. fp8 holds nearly twice as many tokens."
    )
    gpu_memory_utilization: float = _setting(
        0.9, "The share of a GPU that a replica fills.", gt=0, le=1
    )
    batch_invariant: bool = _setting(
        True, "The same logits in any batch. Off, a GPU multiplies float weights with cuBLAS."
    )
    tuning_dir: str | None = _setting(
        None, "Where `dovetail tune` keeps its tables. Default: ~/.cache/dovetail/tuning."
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
    lora_modules: Names = _setting((), "LoRA adapters, each as name=path or name=hub id.")
    lora_dir: str | None = _setting(None, "A folder whose subfolders are adapters, loaded at need.")
    weight_update_dir: str | None = _setting(
        None, "The folder that trainers' weights and adapters come from. It turns their routes on."
    )
    max_loras: int = _setting(8, "Adapters in each replica's memory at once.", gt=0, le=1024)
    max_lora_rank: int = _setting(64, "The highest rank of an adapter.", gt=0, le=MAX_LORA_RANK)
    async_scheduling: bool | None = _setting(
        None, "Start each step before the last one's tokens are read. On by default on a GPU."
    )
    stages: int = _setting(1, "Actors that share each replica's layers.", gt=0, le=64)
    tensor_parallel_size: int = _setting(
        1, "Ranks that share each matrix. Any number gives the same answers.", gt=0, le=64
    )

    thinking_budget: int = _setting(2048, "Reasoning tokens at medium reasoning_effort.", gt=0)
    confidence_stop: bool = _setting(False, "The confidence stop, for requests that do not say.")
    thinking_watchdogs: bool = _setting(True, "Whether the confidence and loop stops may act.")
    adaptive_sampling: bool = _setting(False, "Adaptive sampling, for requests that do not say.")
    logprobs_mode: LogprobsMode = _setting(
        "raw_logprobs", "Or processed_logprobs, of what was sampled, for requests that do not say."
    )
    return_sampling_mask: bool = _setting(
        False, "Sampling masks on /inference/v1/generate, for requests that do not say."
    )
    sampling_path: SamplingPath = _setting("auto", "auto (by row), host or pool.")
    sampler_workers: int = _setting(2, "Pool actors for each replica.", gt=0, le=256)
    logits_processors: Names = _setting((), "Plug-ins, each as module:function.")
    plugin_timeout_s: float = _setting(
        2, "How long a pool actor may take over a row.", gt=0, le=3600
    )
    trace_file: str | None = _setting(None, "A file that gets a JSON line for each token.")
    dump_logits: bool = _setting(False, "Add the best logits to each line of the trace.")

    num_cpus: float = _setting(0, "Ray CPUs that each replica, stage or rank asks for.", ge=0)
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

    _neighbours: int = PrivateAttr(0)
    """The most replicas that the server's other models can have."""
    _run: str = PrivateAttr("")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.models:
            return self._check_shared()
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas is over max_replicas, which is {self.max_replicas}.")
        if self.device == "cuda" and self.num_gpus == 0:
            raise ValueError("device=cuda needs num_gpus above 0.")
        if self.tensor_parallel_size > 1 and 0 < (self.num_gpus or 0) < 1:
            raise ValueError("Each tensor-parallel rank needs a whole GPU, so num_gpus must be 1.")
        self.engine_options()
        return self

    def _check_shared(self) -> Self:
        if self.model:
            raise ValueError("Give either model or models, but not both.")
        for name in filter(vars(self).get, _OF_ONE_MODEL if len(self.models) > 1 else ()):
            raise ValueError(f"{name} belongs to one model. Move it into that entry of models.")
        for index, entry in enumerate(self.models):
            for name in filter(entry.__contains__, _OF_THE_SERVER):
                raise ValueError(f"{name} belongs to the server. Move it out of models[{index}].")
        return self

    def of_entry(self, entry: Mapping[str, Any]) -> "Settings":
        """The settings of one entry of `models`, which are its own over the shared ones."""
        shared = {name: getattr(self, name) for name in self.model_fields_set - {"models"}}
        values = shared | dict(entry)
        for name in _MERGED_BY_KEY:
            if shared.get(name) and entry.get(name):
                values[name] = shared[name] | entry[name]
        return Settings.model_validate(values)

    def each_model(self) -> list["Settings"]:
        each = [*map(self.of_entry, self.models)]
        for settings in each:
            settings._neighbours = sum(s.max_replicas for s in each if s is not settings)
        return each or [self]

    def in_run(self, run: str) -> Self:
        settings = self.model_copy()
        settings._run = run
        return settings

    @property
    def run(self) -> str:
        """Names what trainers have told this model since it was deployed, if they can reach it."""
        return self._run

    @property
    def has_neighbours(self) -> bool:
        return self._neighbours > 0

    @property
    def request_names(self) -> list[str]:
        """The names that choose this model, and those of its listed adapters."""
        return [*dict.fromkeys(self.model_names), *named_adapters(self.lora_modules)]

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def model_at_revision(self) -> str:
        return f"{self.model}@{self.revision}"

    @property
    def actors_per_replica(self) -> int:
        return self.stages * self.tensor_parallel_size

    def local_threads(self) -> int:
        """Give the number of kernel threads for a replica or stage on this machine."""
        cores = int(self.num_cpus) or machine.available_cores() // (
            self.max_replicas + self._neighbours
        )
        return self.threads or max(1, cores)

    def engine_threads(self) -> int | None:
        """Ranks that are given no number share out the cores of the machines that they meet on."""
        if self.tensor_parallel_size > 1:
            return self.threads or int(self.num_cpus) or None
        return self.local_threads()

    def engine_options(self) -> EngineOptions:
        fields = dataclasses.fields(EngineOptions)
        values = {field.name: getattr(self, field.name) for field in fields}
        values["max_replicas"] += self._neighbours
        return EngineOptions(**values)
