"""Finds out which shapes a model's kernels meet, so that their tiles can be timed."""

import gc
from dataclasses import replace

from dovetail_engine.builder import open_model
from dovetail_engine.executor.rank_processes import start_rank_processes
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.worker.loading import explaining_out_of_memory, load_shard, start_worker
from dovetail_kernels.interface.tuning import Tuning


def load_tuning(model: str, options: EngineOptions, stage: int) -> Tuning:
    """Start one stage as a server would, run its largest step, and keep only its tuner."""
    checkpoint = Checkpoint(model, options.revision)
    source, options = open_model(checkpoint, options)
    if stage > 0:
        source = replace(source, draft=None)
    ranks = None
    if options.tensor_parallel_size > 1:
        ranks = start_rank_processes(checkpoint, options, stage)
    shard, capacity = load_shard(source, options, stage, None, ranks)
    tuning = shard.kernels.tuning
    assert tuning is not None, "The CPU's kernels have no tiles to tune."
    with explaining_out_of_memory():
        start_worker(shard, capacity).warm_up(capacity.longest_chunk)
    del source, shard, ranks
    gc.collect()  # The samples need the KV cache's memory.
    return tuning
