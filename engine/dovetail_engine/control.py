"""The commands that `Executor.control` runs on every worker, and what comes back from them.

Commands and results are plain data, since a worker may be in another process. Each command has a
handler in `worker/handlers.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.specs import LayerSpec
from dovetail_engine.protocol.fingerprint import Parts
from dovetail_engine.protocol.lora import AdapterWeights
from dovetail_engine.protocol.weights import WeightUpdate

Result = TypeVar("Result")


class Command(Generic[Result]):
    """Each worker answers it with a `Result`."""


@dataclass(frozen=True)
class LoadAdapter(Command[None]):
    """Put a LoRA adapter in an adapter slot, in place of the one that is there."""

    slot: int
    weights: AdapterWeights


@dataclass(frozen=True)
class CheckWeights(Command[str | None]):
    """Say why the worker could not take these weights, if it could not. This changes nothing."""

    update: WeightUpdate


@dataclass(frozen=True)
class OverwriteWeights(Command[None]):
    """Write weights that have passed `CheckWeights` over the worker's own."""

    update: WeightUpdate


@dataclass(frozen=True, kw_only=True)
class DraftModelInfo:
    """A worker's model that drafts: a small one, or the multi-token head."""

    capacity: Capacity
    shares_cache: bool
    """Whether it keeps its keys and values in the main model's pages, as the head does."""
    relative_size: float
    """The weights that it reads for a token, over those that the main model reads."""


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    device: str
    dtype: str
    queues_work: bool
    """Whether its device works on while the host does something else."""
    capacity: Capacity
    kv_bytes: int
    cache_specs: Sequence[LayerSpec]
    """Those of the whole model, with the multi-token head's only if that is in use."""
    draft_model: DraftModelInfo | None
    feature_rows: int = 0
    """How many tokens' features it can keep. It is 0 unless it has a vision tower."""


@dataclass(frozen=True)
class DescribeWorker(Command[WorkerInfo]):
    """Report what the worker runs on, and what it has room for."""


@dataclass(frozen=True)
class ReportFingerprint(Command[Parts]):
    """Report the parts of the fingerprint that depend on the worker's device."""


class Reply(NamedTuple):
    """One worker's result, or why it has none."""

    result: Any = None
    error: str | None = None


class CommandError(RuntimeError):
    """A command failed on some of the workers. The others have carried it out."""


def results_of(command: Command[Result], replies: Sequence[Reply]) -> list[Result]:
    """The result of each stage's worker, unless any has failed."""
    errors = [f"stage {stage}: {reply.error}" for stage, reply in enumerate(replies) if reply.error]
    if errors:
        raise CommandError(f"{type(command).__name__} failed on {'; '.join(errors)}")
    return [reply.result for reply in replies]
