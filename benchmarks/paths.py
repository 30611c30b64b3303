"""The device, host and pool paths end to end, on a one-layer model with Qwen3's vocabulary.

The pool is real Ray actors. Without Ray, only the other two paths are measured.
"""

import contextlib
import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import options
from benchmarks.decoding import start_batch
from benchmarks.options import Run
from benchmarks.shapes import random_model
from benchmarks.timing import ms, print_table
from dovetail_engine.builder import build_engine
from dovetail_engine.core.engine import Engine
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams

PLUGINS = ["benchmarks.paths:busy"]
PLUGIN_BATCH = 32


def busy(logits: torch.Tensor, tokens: Any, seconds: float) -> None:
    """Python work that holds the GIL for this much processor time."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


@contextlib.contextmanager
def actor_pool() -> Iterator[Any]:
    from dovetail_serve.cluster.local import private_environment
    from dovetail_serve.settings import Settings

    with tempfile.TemporaryDirectory() as home:
        os.environ.update(private_environment(Path(home)))
        import ray

        from dovetail_serve.cluster.sampler_pool import ActorPool

        ray.init(address="local", include_dashboard=False, logging_level="ERROR")
        try:
            settings = Settings(model="random", logits_processors=PLUGINS, sampler_workers=2)
            yield ActorPool(settings, lambda: None)
        finally:
            ray.shutdown()


def engine_for(run: Run, path: str, pool: Any = None) -> Engine:
    model = random_model(run.shapes[0], run.device, num_hidden_layers=1)
    chosen = EngineOptions(
        device=run.device.type,
        sampling_path="auto" if path == "device" else path,
        logits_processors=PLUGINS,
        max_batch_size=max(*run.batches, 0 if run.toy else PLUGIN_BATCH),
        max_model_len=64,
        kv_cache_gb=0.25,
        speculation="off",
    )
    return build_engine(model, chosen, pool=pool)


def contest(
    run: Run, engines: dict[str, Engine], batch: int, plugin: dict[str, float] | None
) -> Iterator[list[object]]:
    """The engines take a step each in turn."""
    params = SamplingParams(
        max_tokens=None, temperature=0.8, top_p=0.95, logits_processor_args=plugin
    )
    steps: dict[str, list[tuple[float, ...]]] = {path: [] for path in engines}
    for engine in engines.values():
        start_batch(engine, batch, 1, params)
    for _ in range(1 if run.toy else 9):
        for path, engine in engines.items():
            started = time.perf_counter()
            engine.step()
            seconds = time.perf_counter() - started
            timing = engine.executor.worker.sampler.timings[path]
            steps[path].append(
                (seconds, timing.sample_seconds, timing.copy_seconds, timing.copy_bytes)
            )
    first = None
    for path, engine in engines.items():
        engine.abort("batch")
        step, sample, copy, copied = map(statistics.median, zip(*steps[path], strict=True))
        first = first or (sample if plugin else step)
        ratio = first / (sample if plugin else step)
        yield [path, batch, ms(step), ms(sample), ms(copy), f"{copied:,.0f}", f"{ratio:.2f}×"]


def main() -> None:
    run = options.parse(__doc__, batches=[1, 8, 32, 256], shapes=["Qwen3-0.6B"])
    with_ray = importlib.util.find_spec("ray") and not run.toy
    with actor_pool() if with_ray else contextlib.nullcontext() as pool:
        engines = {path: engine_for(run, path) for path in ("device", "host")}
        engines |= {"pool": engine_for(run, "pool", pool)} if pool else {}
        columns = ["path", "batch", "step ms", "sample ms", "copy ms", "bytes copied"]
        rows = (row for batch in run.batches for row in contest(run, engines, batch, None))
        title = "Top-p by path (the device's sample time has the head, and on a GPU is in the step)"
        print_table(title, [*columns, "step's speed"], rows)
        if pool:
            del engines["device"]
            rows = contest(run, engines, PLUGIN_BATCH, {"busy": 0.005})
            print_table("With a plug-in of 5 ms a row", [*columns, "sampling's speed"], rows)


if __name__ == "__main__":
    main()
