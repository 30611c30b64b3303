"""Starts the workers, and the executor that stands before them."""

from dovetail_engine.executor.interface import Executor
from dovetail_engine.executor.local import LocalExecutor
from dovetail_engine.executor.pipeline import PipelineExecutor, RemoteStages
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.ranks.group import RankGroup
from dovetail_engine.sampling.host.paths import SamplerPool
from dovetail_engine.worker.loading import ModelSource, load_shard, start_worker


def start_executor(
    source: ModelSource,
    options: EngineOptions,
    pool: SamplerPool | None,
    remote_stages: RemoteStages | None,
    ranks: RankGroup | None = None,
) -> Executor:
    """With `ranks`, this process is the first of them, and its worker leads theirs."""
    if options.stages > 1 and remote_stages is None:
        raise ModelError("More than one stage needs Ray's actors. Use the server.")
    assert options.tensor_parallel_size == (ranks.size if ranks else 1)
    shard, capacity = load_shard(source, options, 0, pool, ranks)
    if remote_stages is None:
        return LocalExecutor(start_worker(shard, capacity))
    others = remote_stages.capacities()
    if any(other.page_size != capacity.page_size for other in others):
        raise ModelError("The stages' machines have processors of different vector widths.")
    capacity = capacity.shared_with(others)
    remote_stages.start(capacity)
    return PipelineExecutor(start_worker(shard, capacity), remote_stages, options.stages)
