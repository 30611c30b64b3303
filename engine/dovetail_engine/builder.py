"""Puts an engine together from a checkpoint, a worker and an executor."""

from dataclasses import replace

from dovetail_engine import machine
from dovetail_engine.core.engine import Engine
from dovetail_engine.executor.interface import Executor
from dovetail_engine.executor.local import LocalExecutor
from dovetail_engine.executor.pipeline import LaterStages, PipelineExecutor
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.sampling.host.paths import SamplerPool
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.worker.loading import ModelSource, explaining_out_of_memory, load_worker


def load_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
    later: LaterStages | None = None,
) -> Engine:
    return build_engine(ModelSource.open(checkpoint, options), options, metrics, pool, later)


def build_engine(
    source: ModelSource,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
    later: LaterStages | None = None,
) -> Engine:
    if options.stages > 1 and later is None:
        raise ModelError("More than one stage needs Ray's actors. Use the server.")
    options = replace(options, threads=options.threads or machine.available_cores())
    worker, capacity = load_worker(source, options, 0, pool)
    executor: Executor = LocalExecutor(worker)
    if later:
        # A page has the same number in every stage, so all get as many as the smallest can hold.
        capacities = [capacity, *later.capacities()]
        if len({each.page_size for each in capacities}) > 1:
            raise ModelError("The stages' machines have processors of different vector widths.")
        capacity = min(capacities, key=lambda each: each.pages)
        later.start(capacity)
        executor = PipelineExecutor(worker, later, options.stages)
    with explaining_out_of_memory():
        worker.start(capacity)
    metrics, defaults = metrics or EngineMetrics(), source.sampling_defaults
    return Engine(executor, capacity, source.vocabulary, defaults, options, metrics)
