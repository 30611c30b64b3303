"""Puts an engine together from a checkpoint, a worker and an executor."""

import logging
from dataclasses import replace

from dovetail_engine import machine
from dovetail_engine.cache.capacity import GIB
from dovetail_engine.cache.layout import CacheLayout
from dovetail_engine.core.engine import Engine
from dovetail_engine.core.pacing import PrefillPacer
from dovetail_engine.executor.interface import Executor
from dovetail_engine.executor.local import LocalExecutor
from dovetail_engine.executor.pipeline import LaterStages, PipelineExecutor
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.sampling.host.paths import SamplerPool
from dovetail_engine.spec_decode.speculator import StepCost
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.worker.loading import ModelSource, explaining_out_of_memory, load_worker

log = logging.getLogger(__name__)


def load_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
    later: LaterStages | None = None,
    paced: bool = False,
) -> Engine:
    return build_engine(ModelSource.open(checkpoint, options), options, metrics, pool, later, paced)


def build_engine(
    source: ModelSource,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
    later: LaterStages | None = None,
    paced: bool = False,
) -> Engine:
    """`paced` bounds each step's prefill by time, for callers who read tokens as they come."""
    if options.stages > 1 and later is None:
        raise ModelError("More than one stage needs Ray's actors. Use the server.")
    options = replace(options, threads=options.threads or machine.available_cores())
    worker, capacity = load_worker(source, options, 0, pool)
    if options.async_scheduling is None:
        options = replace(options, async_scheduling=worker.kernels.device.type != "cpu")
    executor: Executor = LocalExecutor(worker)
    if later:
        others = later.capacities()
        if any(each.page_size != capacity.page_size for each in others):
            raise ModelError("The stages' machines have processors of different vector widths.")
        capacity = capacity.shared_with(others)
        later.start(capacity)
        executor = PipelineExecutor(worker, later, options.stages)
    with explaining_out_of_memory():
        worker.start(capacity)
    model = source.model
    token_bytes = CacheLayout(model.cache_specs).token_bytes(model.held.layers, worker.dtype)
    log.info(
        "Running on %s in %s, with a window of %d tokens and %.2f GiB of KV cache (%d tokens).",
        *(worker.kernels.device, str(worker.dtype).removeprefix("torch."), capacity.max_model_len),
        capacity.pages * capacity.page_size * token_bytes / GIB,
        capacity.pages * capacity.page_size // len(capacity.groups),
    )
    if capacity.states:
        log.info("There is room for %d recurrent states, snapshots included.", capacity.states)
    row_weights, head_weights = int(model.weights_read(1)), model.head_weights
    pacer = PrefillPacer(row_weights, head_weights, model.cache_specs) if paced else None
    cost = StepCost(lambda rows: model.weights_read(rows) + head_weights)
    metrics, defaults = metrics or EngineMetrics(), source.sampling_defaults
    return Engine(executor, capacity, source.vocabulary, defaults, options, metrics, pacer, cost)
