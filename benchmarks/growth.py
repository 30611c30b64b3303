"""How near the engine is to the machine's limits, and how its costs grow with the work."""

import argparse
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.servers import NO_SHORTCUTS, dovetail
from benchmarks.shapes import kv_bytes, read_bytes, weight_bytes
from benchmarks.timing import ms, print_table, spread
from dovetail_engine.builder import load_engine
from dovetail_engine.core.engine import Engine
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.machine import available_cores
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import fan_out

MB = 1e6
PARAMS = SamplingParams(max_tokens=None, temperature=0.8, top_k=40, top_p=0.95, ignore_eos=True)


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def read_prompt(engine: Engine, length: int, name: str = "run") -> list[float]:
    """Start a sequence, and give the time of each step up to its first token."""
    (request,) = fan_out(name, [random.choices(range(1000, 30000), k=length)], PARAMS)
    sequence: Sequence = engine.prepare(request)[0]
    engine.add([sequence])
    steps = []
    while not sequence.generated:
        steps.append(timed(engine.step))
    return steps


def decode_step(engine: Engine, steps: int = 12) -> float:
    return statistics.median(timed(engine.step) for _ in range(steps))


def bandwidth(engine: Engine) -> Iterator[list[object]]:
    """The yardstick is every core finding the largest integer of its trial gigabyte."""
    arrays = [np.ones(1 << 28, np.int32) for _ in range(available_cores())]

    def read() -> None:
        threads = [threading.Thread(target=array.max) for array in arrays]
        for act in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                act(thread)

    model = engine.executor.worker.model
    read_prompt(engine, 16)
    ours = []
    limits = []
    for _ in range(7):
        ours.append(read_bytes(model) / decode_step(engine, 5) / 1e9)
        limits.append(len(arrays) * 2**30 / min(timed(read) for _ in range(5)) / 1e9)
    engine.abort("run")
    yield [
        spread(ours),
        spread(limits),
        f"{statistics.median(ours) / statistics.median(limits):.0%}",
    ]


def contexts(engine: Engine) -> Iterator[list[object]]:
    """Work is counted as the products' multiply-adds, and as the bytes of weights and pages."""
    model = engine.executor.worker.model
    process = psutil.Process()
    head = model.head_weights
    layers = model.layer_weights
    heads = model.config.heads
    attention = len(model.layers) * heads.query * heads.dim
    trials: dict[int, list[tuple[float, float, float]]] = {400: [], 4000: []}
    for length in [*trials] * 3:
        prompt = sum(read_prompt(engine, length))
        step = decode_step(engine)
        trials[length].append((prompt, step, process.memory_info().rss))
        engine.abort("run")
    costs = [
        [statistics.median(prompts), statistics.median(steps), resident[0]]
        for prompts, steps, resident in (zip(*trial, strict=True) for trial in trials.values())
    ]

    def growth(count: Callable[[int], int]) -> str:
        return f"{count(4000) / count(400):.1f}×"

    prompt_work = growth(lambda n: n * (layers + n * attention))
    step_work = growth(lambda n: layers + head + 2 * n * attention)
    size = growth(lambda n: weight_bytes(model) + n * kv_bytes(model))
    figures = [
        ("prompt ms", ms, f"{prompt_work} in multiply-adds"),
        ("step ms", ms, f"{step_work} in multiply-adds, {size} in bytes"),
        ("resident MB", lambda resident: f"{resident / MB:.0f}", f"{size} in bytes"),
    ]
    for (name, show, expected), small, large in zip(figures, *costs, strict=True):
        yield [name, show(small), show(large), f"{large / small:.1f}×", expected]


def stall(engine: Engine) -> Iterator[list[object]]:
    """Each step gives the stream a token, so the steps are its gaps."""
    read_prompt(engine, 16)
    stream = engine.scheduler.running[0]
    usual = decode_step(engine)
    before = stream.generated
    gaps = read_prompt(engine, 2000, "long")
    engine.abort("long")
    engine.abort("run")
    yield [ms(usual), ms(sum(gaps)), len(gaps), stream.generated - before, ms(max(gaps))]


def weights(model: str, loaded: int) -> Iterator[list[object]]:
    size = Path(model).stat().st_size
    yield [f"{size / MB:.0f}", f"{loaded / MB:.0f}", f"{loaded / size:.2f}×"]


def requests(model: str) -> Iterator[list[object]]:
    with dovetail(model, *NO_SHORTCUTS, "--no-prefix-cache") as server:
        family = [server.process, *server.process.children(recursive=True)]
        for count in (16, 160):
            seconds = count * 64 / server.run(count, count).tokens_per_second
            memory = sum(process.memory_full_info().pss for process in family)
            yield [count, f"{seconds:.1f}", ms(seconds / count), f"{memory / MB:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A GGUF file for `weights`, and floats for the rest.")
    parts = ["weights", "bandwidth", "context", "stall", "requests"]
    parser.add_argument("parts", nargs="+", choices=parts)
    flags = parser.parse_args()
    options = EngineOptions(prefix_cache=False, speculation="off", max_model_len=4096)
    checkpoint = Checkpoint(flags.model)
    before = psutil.Process().memory_info().rss
    engine = load_engine(checkpoint, options, paced=True)
    loaded = psutil.Process().memory_info().rss - before
    tables = {
        "weights": (weights(flags.model, loaded), "file MB, resident MB that loading added, ratio"),
        "bandwidth": (bandwidth(engine), "a step's GB/s, a plain read's GB/s, share"),
        "context": (contexts(engine), "cost, 400 tokens, 4000 tokens, growth, the work's growth"),
        "stall": (
            stall(engine),
            "usual gap ms, prompt ms, chunks, tokens streamed, longest gap ms",
        ),
        "requests": (requests(flags.model), "at once, seconds, ms each, the server's MB"),
    }
    for part in flags.parts:
        rows, columns = tables[part]
        print_table(part, columns.split(", "), rows)


if __name__ == "__main__":
    main()
