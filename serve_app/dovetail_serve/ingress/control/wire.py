"""The bodies, queries and replies of the trainers' routes."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from dovetail_serve.cluster.training.state import PauseMode
from dovetail_serve.ingress.schema import ReplyObject, RequestObject

NO_NCCL = "Weights do not travel over NCCL. Save them in weight_update_dir, and send their folder."


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it must be one line of printable text")
    return text


Label = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_printable)]
FolderPath = Annotated[str, Field(min_length=1, max_length=4096)]


class ControlFields(RequestObject):
    model: str | None = None
    """It may be left out if only one model has a weight_update_dir."""


class VersionedFields(ControlFields):
    model_config = {"coerce_numbers_to_str": True}

    weight_version: Label | None = None
    """The name that answers report for these weights. Default: the number of the update."""


class UpdateWeightsBody(VersionedFields):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"update_info": ()}
    advice: ClassVar[dict[str, str]] = {"update_info": NO_NCCL}

    weight_dir: FolderPath
    """A checkpoint's folder inside weight_update_dir."""


class UpdateFromDiskBody(VersionedFields):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "abort_all_requests": (False,),
        "keep_pause": (False,),
        "load_format": ("auto", "safetensors"),
    }
    advice: ClassVar[dict[str, str]] = dict.fromkeys(
        ("abort_all_requests", "keep_pause"), "Call /pause before the update, and /resume after it."
    )

    model_path: FolderPath
    """A checkpoint's folder inside weight_update_dir."""


class UnloadAdapterBody(ControlFields):
    lora_name: Label


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: FolderPath
    """A PEFT adapter's folder inside weight_update_dir."""
    load_inplace: bool = False
    """Replace an adapter that has this name."""


class PauseQuery(ControlFields):
    mode: PauseMode = "abort"
    """Running answers end now (abort), finish (wait), or are frozen (keep)."""
    wait_for_inflight_requests: bool = False
    """The same as the mode wait."""
    clear_cache: bool = True
    """Empty the caches. Frozen answers then compute their keys and values again."""


class ResetQuery(ControlFields):
    reset_running_requests: bool = False
    """Running answers compute their keys and values again."""


class WeightInfo(ReplyObject):
    weight_version: str
    system_fingerprint: str | None
    """This is null while no replica has these weights."""


class WeightsUpdated(WeightInfo):
    success: Literal[True]
    message: str
    num_paused_requests: int
    """Always 0. SGLang's clients read it."""


class ControlDone(ReplyObject):
    success: Literal[True]


class PauseStatus(ReplyObject):
    status: Literal["paused", "resumed"]


class IsPaused(ReplyObject):
    is_paused: bool


class WorldSize(ReplyObject):
    world_size: int


class ModelInfo(ReplyObject):
    model: str
    dtype: str | None
    max_model_len: int
    quantization: str | None
    logprobs_mode: str
    return_sampling_mask: bool


class LoraInfo(ReplyObject):
    max_lora_rank: int
    max_loras: int


class ParallelInfo(ReplyObject):
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    """Always 1, since one call reaches every replica."""


class VllmConfig(ReplyObject):
    model_config: ModelInfo
    lora_config: LoraInfo
    parallel_config: ParallelInfo
    weight_transfer_config: None
    """Always null, since weights do not travel over NCCL."""


class ServerInfo(ReplyObject):
    vllm_config: VllmConfig
