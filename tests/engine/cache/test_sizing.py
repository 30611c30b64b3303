"""The size of a GPU's KV cache, on a pretend GPU of 80 GiB."""

import functools
import gc
from dataclasses import replace

import pytest
import torch

from dovetail_engine import ModelError
from dovetail_engine.cache import sizing
from dovetail_engine.cache.capacity import GIB, Capacity
from dovetail_engine.cache.specs import FullAttentionSpec
from dovetail_engine.protocol.options import EngineOptions
from dovetail_kernels.interface.attention import Heads

NEEDS = sizing.MemoryNeeds(weight_bytes=16 * GIB, token_bytes=1 << 20)
WANTED = Capacity(
    max_model_len=512,
    max_batch_size=4,
    max_batch_tokens=64,
    page_size=16,
    groups=(FullAttentionSpec(Heads(4, 2, 12)),),
)


class PretendGpu:
    """Like torch's allocator, it keeps freed blocks for this process until `empty_cache`."""

    def __init__(self):
        self.others = self.live = self.cached = 0

    def allocate(self, size):
        self.live, self.cached = self.live + size, max(self.cached - size, 0)
        return Block(self, size)

    def mem_get_info(self):
        return 80 * GIB - self.others - self.memory_reserved(), 80 * GIB

    def memory_reserved(self):
        return self.live + self.cached

    def empty_cache(self):
        self.cached = 0


class Block:
    def __init__(self, gpu, size):
        self.gpu, self.size = gpu, size
        self.cycle = self  # An engine has cycles too, so only the collector frees it.

    def __del__(self):
        self.gpu.live -= self.size
        self.gpu.cached += self.size


@pytest.fixture
def gpu(monkeypatch):
    pretend = PretendGpu()
    for name in ("mem_get_info", "memory_reserved", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, getattr(pretend, name))
    gc.disable()
    gc.freeze()  # A collection then looks only at what the test has made.
    yield pretend
    gc.unfreeze()
    gc.enable()


def cache_gib(gpu, utilization, loaded_meanwhile=0):
    """Size an engine whose weights take 16 GiB, and whose graphs and full step take 4."""
    options = EngineOptions(gpu_memory_utilization=utilization)
    memory = sizing.measure_memory(torch.device("cuda"))
    sizing.check_fit(NEEDS, options, memory.free)
    weights = gpu.allocate(NEEDS.weight_bytes)
    gpu.others += loaded_meanwhile * GIB

    def dry_run(small, rows):
        return gpu.allocate(4 * GIB + small.pages * small.page_size * NEEDS.token_bytes)

    size = sizing.gpu_cache_bytes(WANTED, NEEDS, options, memory, dry_run)
    assert (gpu.live >= weights.size, gpu.cached) == (True, 0), "the dry run is handed back"
    return size / GIB


@pytest.mark.parametrize(("utilization", "others", "cache"), [(0.75, 0, 40), (0.9, 30, 29.75)])
def test_the_cache_takes_what_the_dry_run_leaves(gpu, utilization, others, cache):
    gpu.others = others * GIB
    assert cache_gib(gpu, utilization) == cache


def test_a_neighbour_that_loads_meanwhile_is_not_charged_to_the_share(gpu):
    assert cache_gib(gpu, 0.45, loaded_meanwhile=36) == 16


def test_an_engine_that_was_dropped_leaves_its_memory_to_the_next(gpu):
    gpu.allocate(72 * GIB)
    assert cache_gib(gpu, 0.9) == 52


def test_an_engine_that_lives_in_the_same_process_is_not_charged_to_the_share(gpu):
    first = gpu.allocate(36 * GIB)
    assert cache_gib(gpu, 0.45) == 16
    del first


@pytest.mark.parametrize(
    ("utilization", "meanwhile", "message"),
    [
        (0.2, 0, "take 20.0 GiB, of 16.0 GiB. Raise gpu_memory_utilization"),
        (0.9, 59.8, "take 20.0 GiB, of 20.2 GiB. Stop what else is using the GPU"),
    ],
)
def test_no_room_for_a_cache_is_an_error_that_names_the_cause(gpu, utilization, meanwhile, message):
    with pytest.raises(ModelError, match=message):
        cache_gib(gpu, utilization, meanwhile)


@pytest.mark.parametrize(("pages", "rounded"), [(127, 1536), (128, 2048), (191, 2048), (1, 16)])
def test_a_window_that_follows_free_memory_is_rounded_so_that_replicas_agree(pages, rounded):
    wanted = replace(WANTED, max_model_len=4096)
    fitted = functools.partial(wanted.within, pages * 16, 1, length_is_explicit=False)
    assert fitted().max_model_len == pages * 16
    assert fitted(memory_varies=True).max_model_len == rounded
