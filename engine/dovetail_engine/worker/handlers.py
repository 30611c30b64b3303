"""What a worker does for each of the commands in `control.py`."""

import functools
import logging
import time
from typing import Any

from dovetail_engine.cache.layout import CacheLayout
from dovetail_engine.control import (
    CheckWeights,
    Command,
    DescribeWorker,
    LoadAdapter,
    OverwriteWeights,
    Reply,
    ReportFingerprint,
    WorkerInfo,
)
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.fingerprint import Parts
from dovetail_engine.worker.device import device_parts, queues_work
from dovetail_engine.worker.worker import Worker

log = logging.getLogger(__name__)

_RANK_GRACE_S = 60


def run_command(command: Command[Any], worker: Worker) -> Reply:
    """Run a command on a stage. Its result is the first of its ranks' that is not None."""
    ranks = worker.ranks
    if not (ranks and ranks.leads):
        return _run_here(command, worker)
    with ranks.ordering(command):
        started = time.monotonic()
        replies = [_run_here(command, worker)]
        # A command has no fixed limit, but the ranks' shares of it are alike.
        replies += ranks.replies(_RANK_GRACE_S + 2 * (time.monotonic() - started))
    if errors := [f"rank {rank}: {each.error}" for rank, each in enumerate(replies) if each.error]:
        return Reply(error=", ".join(errors))
    return next((reply for reply in replies if reply.result is not None), Reply())


def _run_here(command: Command[Any], worker: Worker) -> Reply:
    """A failure is returned and not raised, so that the other workers still get the command."""
    try:
        return Reply(handle(command, worker))
    except Exception as error:
        log.exception("The command %s failed.", type(command).__name__)
        return Reply(error=repr(error))


@functools.singledispatch
def handle(command: Command[Any], worker: Worker) -> Any:
    raise NotImplementedError("This command has no handler.")


@handle.register
def _load_adapter(command: LoadAdapter, worker: Worker) -> None:
    for lora in worker.adaptable():
        lora.fill(worker.kernels, command.slot, command.weights.pairs)
    for layer in worker.model.replaceable:
        layer.replace(worker.kernels, command.slot, command.weights.whole, worker.dtype)


@handle.register
def _check_weights(command: CheckWeights, worker: Worker) -> str | None:
    folder = command.update.folder
    try:
        worker.weights.check(worker.open_update(folder, finite_only=True))
        if worker.tower_weights:
            worker.tower_weights.check(worker.open_tower(folder, finite_only=True))
    except ModelError as error:
        return str(error)
    return None


@handle.register
def _overwrite_weights(command: OverwriteWeights, worker: Worker) -> None:
    worker.weights.overwrite(worker.open_update(command.update.folder))
    if worker.tower_weights:
        worker.tower_weights.overwrite(worker.open_tower(command.update.folder))


@handle.register
def _describe_worker(command: DescribeWorker, worker: Worker) -> WorkerInfo:
    model = worker.model
    capacity = worker.runner.capacity
    token_bytes = CacheLayout(model.cache_specs).token_bytes(
        model.caches_of(model.layer_range), worker.kernels.attention, worker.dtype
    )
    return WorkerInfo(
        device=str(worker.kernels.device),
        dtype=str(worker.dtype).removeprefix("torch."),
        queues_work=queues_work(worker.kernels.device),
        capacity=capacity,
        kv_bytes=capacity.pages * capacity.page_size * token_bytes,
        cache_specs=model.cache_specs,
        draft_model=worker.drafter.describe(model) if worker.drafter else None,
        feature_rows=worker.tower.feature_rows if worker.tower else 0,
    )


@handle.register
def _report_fingerprint(command: ReportFingerprint, worker: Worker) -> Parts:
    return device_parts(worker.options, worker.model.config.dtype)
