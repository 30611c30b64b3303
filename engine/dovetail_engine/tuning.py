"""Finds out which shapes a model's kernels meet, so that their tiles can be timed."""

import gc
from dataclasses import replace

from dovetail_engine.builder import open_model
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.worker.loading import explaining_out_of_memory, load_shard, start_worker
from dovetail_kernels.interface.tuning import Tuning


def load_tuning(model: str, options: EngineOptions, stage: int) -> Tuning:
    """Start one stage as a server would, run its largest step, and keep only its tuner."""
    source, options = open_model(Checkpoint(model, options.revision), options)
    if stage > 0:
        source = replace(source, draft=None)
    shard, capacity = load_shard(source, options, stage, pool=None)
    tuning = shard.kernels.tuning
    assert tuning is not None, "The CPU's kernels have no tiles to tune."
    with explaining_out_of_memory():
        start_worker(shard, capacity).warm_up(capacity.longest_chunk)
    del source, shard
    gc.collect()  # The samples need the KV cache's memory.
    return tuning
