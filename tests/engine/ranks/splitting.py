"""Engines whose other ranks are threads of this process, or processes that many tests share."""

import contextlib
import threading
from dataclasses import replace
from unittest import mock

import pytest

from dovetail_engine.builder import load_engine
from dovetail_engine.executor.following import follow
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.ranks.meeting import Meeting, join
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.worker.loading import ModelSource, load_shard
from dovetail_kernels.cpu.linear import tiles
from tests import tiny
from tests.engine import golden, golden_triton
from tests.engine.driving import PLAIN, answers, random_prompt, request
from tests.engine.staging import LocalStages

FAMILIES = golden.DECODERS
SMALL = {"threads": 1, "kv_cache_gb": 0.01, "max_batch_size": 8}


def save_family(folder, family, size, dtype, **changes):
    """A tiny checkpoint whose heads can be dealt out to so many ranks."""
    kind, options = FAMILIES[family]
    if size == 3:
        kv_heads = {1: 1, 2: 3, 4: 6}[(tiny.SHAPE | options)["num_key_value_heads"]]
        heads = {"num_attention_heads": 6, "num_key_value_heads": kv_heads}
        if family in tiny.HYBRIDS:
            heads |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
        options = {"hidden_size": 72} | options | heads
    return tiny.save_random(folder, kind, options | changes, dtype)


def run_rank(invitation, rank, folder, options, stage=0):
    def open_source():
        return ModelSource.open(Checkpoint(str(folder)), options)

    follow(join(invitation, rank), open_source, options, stage)


def run_triton_rank(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        golden_triton.exacting_device(patch)
        run_rank(*arguments)


def in_a_thread(*arguments):
    threading.Thread(target=run_rank, args=arguments, daemon=True).start()


@contextlib.contextmanager
def rank_group(folder, options, start=in_a_thread, machines=None, stage=0):
    meeting = Meeting(machines or ["here"] * options.tensor_parallel_size)
    for rank in range(1, options.tensor_parallel_size):
        start(meeting.invitation, rank, folder, options, stage)
    ranks = meeting.wait(lambda: True)
    try:
        yield ranks
    finally:
        ranks.close()


def choosing_tiles_in_turn():
    """The check of a tile seeds torch's generator, which ranks that are threads would share."""
    lock = threading.Lock()
    fast_tile = tiles.fast_tile

    def in_turn(stored):
        with lock:
            return fast_tile(stored)

    return mock.patch.object(tiles, "fast_tile", in_turn)


class SplitStages(LocalStages):
    def __init__(self, checkpoint, options, groups):
        self._groups = groups
        super().__init__(checkpoint, options)

    def load(self, checkpoint, options, stage):
        source = ModelSource.open(checkpoint, options)
        return load_shard(source, options, stage, None, self._groups[stage])


@contextlib.contextmanager
def split_engine(folder, size, start=in_a_thread, machines=None, **settings):
    options = EngineOptions(**PLAIN | SMALL | settings, tensor_parallel_size=size)
    checkpoint = Checkpoint(str(folder))
    with choosing_tiles_in_turn(), contextlib.ExitStack() as stack:
        groups = [
            stack.enter_context(rank_group(folder, options, start, machines, stage))
            for stage in range(options.stages)
        ]
        remote = SplitStages(checkpoint, options, groups) if options.stages > 1 else None
        metrics = EngineMetrics(stages=options.stages)
        yield load_engine(checkpoint, options, metrics, None, remote, ranks=groups[0])


def whole_engine(folder, **settings):
    return load_engine(Checkpoint(str(folder)), EngineOptions(**PLAIN | SMALL | settings))


def events(engine, asked):
    results = answers(engine, *asked)
    found = [results[each.id].events for each in asked]
    assert all(found)
    return found


def with_logprobs(longest=45, tokens=8):
    """Requests whose events hold logprobs, and one that takes the path that writes none."""
    ruled = {"top_p": 0.9, "frequency_penalty": 0.5}
    asked = [
        request("raw", random_prompt(longest), temperature=0, logprobs=5, max_tokens=tokens),
        request("ruled", random_prompt(2, 1), 1, logprobs=5, max_tokens=tokens, **ruled),
        request("plain", random_prompt(1, 2), 2, temperature=0.8, top_k=40, max_tokens=tokens + 1),
    ]
    return [replace(each, prompt=[*each.prompt, 299]) for each in asked]  # The last rank has it.
