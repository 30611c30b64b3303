"""Steps are padded to buckets and replayed. Without a GPU, a stand-in records the launches."""

import contextlib
import gc
import itertools
import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from triton.runtime import KernelInterface

from dovetail_engine import ModelError
from dovetail_engine.cache import sizing
from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.worker.loading import ModelSource, load_shard
from dovetail_engine.worker.model_runner import graph_buckets
from dovetail_engine.worker.worker import Worker
from dovetail_kernels.gpu.linear.backend import TritonLinear
from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.gpu.sampling.step import TritonStep
from tests import backends, tiny
from tests.engine.driving import engine_for, random_prompt, request, run


@pytest.fixture
def triton_engine(tiny_model, monkeypatch):
    def build(variant="llama", **options):
        device = backends.select("triton", monkeypatch)
        defaults = {"device": device, "max_batch_size": 3, "kv_cache_gb": 0.01}
        return engine_for(tiny_model(variant), **defaults | options)

    return build


def record(runtime, operations):
    """As a graph does, a replay repeats the same launches on the same addresses, and no more."""
    calls = []

    def noting(function):
        return lambda *arguments, **named: calls.append(partial(function, *arguments, **named))

    if backends.ON_GPU:
        operations()  # The tiles are checked on their first use.
    launcher = KernelInterface.__getitem__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelInterface, "__getitem__", lambda *given: noting(launcher(*given)))
        patch.setattr(TritonLinear, "embed", noting(TritonLinear.embed))
        operations()
    return lambda: [call() for call in calls]


def assert_gives_transformers_logits(engine, folder, prompts):
    asked = [request(name, prompt, max_tokens=2) for name, prompt in prompts.items()]
    for name, result in run(engine, *asked).items():
        expected = tiny.transformers_logits(folder, prompts[name] + result.tokens[:-1])
        actual = torch.stack(result.logits)
        torch.testing.assert_close(actual, expected[-2:, : actual.shape[1]], rtol=0, atol=2e-4)


def test_buckets_hold_a_full_batch_with_its_drafts_and_waste_little():
    gpu = Capacity(
        max_model_len=4096, max_batch_size=256, max_batch_tokens=4096, page_size=16, groups=()
    )
    buckets = graph_buckets(gpu)
    assert (buckets[:9], buckets[-1], len(buckets)) == ([1, 2, 4, 8, 16, 24, 32, 48, 64], 1024, 37)
    assert all(b <= 1.125 * a for a, b in itertools.pairwise(buckets) if a >= 128)
    assert graph_buckets(replace(gpu, max_batch_size=2000))[-1] > 2000
    assert graph_buckets(replace(gpu, max_batch_tokens=50))[-2:] == [48, 50]


def test_every_step_within_the_buckets_is_one_replay(triton_engine, tiny_model, monkeypatch):
    """The model has a sliding and a full layer, and its steps mix prompts with decode rows."""
    capture, replays = TritonRuntime.capture if backends.ON_GPU else record, []

    def counting(runtime, operations):
        replay = capture(runtime, operations)
        return lambda: replays.append(replay())

    monkeypatch.setattr(TritonRuntime, "capture", counting)
    monkeypatch.setattr("dovetail_engine.worker.model_runner.graph_buckets", lambda _: [4, 38])
    engine = triton_engine("qwen2", max_batch_tokens=38)
    worker, steps = engine.executor.worker, []
    forward = worker.runner.forward
    worker.runner.forward = lambda step, **_: steps.append(sorted(step.counts)) or forward(step)
    worker.runner._forward = lambda *_: pytest.fail("A step ran eagerly.")
    replays.clear()
    prompts = {"a": random_prompt(2), "b": random_prompt(71)}
    assert_gives_transformers_logits(engine, tiny_model("qwen2"), prompts)
    assert steps == [[2, 36], [1, 35], [1]]
    assert len(replays) == 3


def test_a_step_past_the_buckets_runs_eagerly(triton_engine, tiny_model, monkeypatch):
    monkeypatch.setattr("dovetail_engine.worker.model_runner.graph_buckets", lambda _: [2])
    prompts = {"a": random_prompt(1), "b": random_prompt(6)}
    assert_gives_transformers_logits(triton_engine(), tiny_model(), prompts)


def test_a_failed_capture_drops_the_earlier_graphs(triton_engine, tiny_model, monkeypatch, caplog):
    graphs = []

    def capture_once(runtime, operations):
        if graphs:
            raise RuntimeError("operation not permitted when stream is capturing")
        graphs.append(weakref.ref(replay := record(runtime, operations)))
        return replay

    monkeypatch.setattr(TritonRuntime, "capture", capture_once)
    engine = triton_engine(max_batch_tokens=4)
    assert ([graph() for graph in graphs], engine.executor.worker.runner.buckets) == ([None], [])
    assert "without CUDA graphs, which is slower: operation not permitted" in caplog.text
    assert_gives_transformers_logits(engine, tiny_model(), {"a": random_prompt(3)})


class SharedWorkspace:
    """As in torch, dropping any graph of a stream frees the workspace that the others point to."""

    def __init__(self, fails_at=None):
        self.graphs, self.captured, self._fails_at = weakref.WeakSet(), 0, fails_at

    def capture(self, operations):
        self.captured += 1
        if self.captured == self._fails_at:
            raise RuntimeError("the capture was invalidated")

        def replay():
            assert not replay.dangling, "This graph has outlived another."
            operations()

        replay.dangling = False
        self.graphs.add(replay)
        weakref.finalize(replay, self._free)
        return replay

    def _free(self):
        for graph in self.graphs:
            graph.dangling = True


@pytest.mark.parametrize(("fails_at", "left"), [(None, 4), (6, 0), (8, 0)])
def test_no_graph_outlives_another_when_a_model_has_a_draft_model(
    tiny_model, monkeypatch, fails_at, left
):
    """The cache is sized as on a GPU, by a trial. The real graphs are the 5th to the 8th."""
    workspace = SharedWorkspace(fails_at)
    monkeypatch.setattr(TritonRuntime, "capture", lambda _, run: workspace.capture(run))
    monkeypatch.setattr("dovetail_engine.worker.model_runner.graph_buckets", lambda _: [1, 2])
    monkeypatch.setattr("dovetail_engine.worker.model_runner.ModelRunner._run", lambda *_: None)
    monkeypatch.setattr(TritonStep, "draw", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**29, 2**20))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    options = EngineOptions(
        device="cpu", max_batch_size=1, max_batch_tokens=2, max_model_len=32, kv_cache_gb=1e-3
    )
    backends.select("triton", monkeypatch)
    model, draft = (ModelSource.open(Checkpoint(str(tiny_model())), options) for _ in range(2))
    shard, capacity = load_shard(replace(model, draft=draft), options, 0, None)
    needs, memory = sizing.MemoryNeeds(0, 1), sizing.MemorySnapshot(2**29)
    sizing.gpu_cache_bytes(capacity, needs, options, memory, partial(Worker, shard))
    assert (workspace.captured, len(workspace.graphs)) == (4, 0)
    worker = Worker(shard, capacity)
    gc.collect()
    assert [graph.dangling for graph in workspace.graphs] == [False] * left
    assert len(worker.runner.buckets) == left // 2


def test_a_capture_that_breaks_the_device_stops_the_engine(triton_engine, monkeypatch, caplog):
    """Launches are asynchronous, so the error shows only to a caller that waits for the device."""

    def wait(*_):
        raise RuntimeError("an illegal memory access was encountered")

    def capture(runtime, operations):
        runtime.seconds = wait
        raise RuntimeError("the capture was invalidated")

    monkeypatch.setattr(TritonRuntime, "capture", capture)
    with pytest.raises(ModelError, match=r"capture was invalidated.*illegal memory access"):
        triton_engine(max_batch_tokens=4)
    assert "without CUDA graphs" not in caplog.text


def test_a_capture_that_cannot_end_leaves_the_callers_stream_current(monkeypatch):
    """`torch.cuda.graph` is the real one, which skips its own clean-up when `capture_end` fails."""
    main, side = (SimpleNamespace(wait_stream=lambda _: None, name=name) for name in "ms")
    current = [main]

    class Stream(contextlib.AbstractContextManager):
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.before, current[0] = current[0], self.stream

        def __exit__(self, *_):
            current[0] = self.before

    class Graph:
        def capture_begin(self, *_, **__):
            assert current == [side]

        def capture_end(self):
            raise RuntimeError("the capture was invalidated")

    stand_ins = {"stream": Stream, "CUDAGraph": Graph, "current_stream": lambda: current[0]}
    for name, value in (stand_ins | {"synchronize": lambda: None}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    runtime = TritonRuntime(torch.device("cpu"))
    runtime._side_stream = side
    with pytest.raises(RuntimeError, match="invalidated"):
        runtime.capture(lambda: None)
    assert current == [main]
