"""An FP8 KV cache beside one of the weights' type: its tokens, and its rates at a long context."""

import statistics
import time
from collections.abc import Iterator

from benchmarks import options
from benchmarks.decoding import ENDLESS, end_batch, random_engine, start_batch
from benchmarks.options import Run
from benchmarks.timing import print_table
from dovetail_engine.core.engine import Engine

CONTEXT = 8000
ROUNDS = 5
STEPS = 16


def prompt_rate(engine: Engine, batch: int, context: int) -> float:
    """It leaves the batch decoding."""
    started = time.perf_counter()
    start_batch(engine, batch, context, ENDLESS)
    return batch * context / (time.perf_counter() - started)


def decode_rate(engine: Engine, steps: int) -> float:
    engine.step()  # A device may have run ahead, so this is not timed.
    started = time.perf_counter()
    tokens = sum(len(engine.step()) for _ in range(steps))
    return tokens / (time.perf_counter() - started)


def row(name: str, usual: float, in_fp8: float) -> list[object]:
    digits = 1 if usual < 100 else 0
    return [name, f"{usual:,.{digits}f}", f"{in_fp8:,.{digits}f}", f"{in_fp8 / usual:.2f}×"]


def measure(run: Run, shape: str) -> Iterator[list[object]]:
    """The two engines decode in turns, and each rate is the median of the rounds."""
    context, steps = (4, 1) if run.toy else (CONTEXT, STEPS)
    settings = {"max_model_len": context + 192, "kv_cache_gb": 0.01 if run.toy else 4}
    engines = [
        random_engine(run, shape, kv_cache_dtype=kind, **settings) for kind in ("auto", "fp8")
    ]
    held = (engine.capacity.pages * engine.capacity.page_size for engine in engines)
    yield row(f"tokens in {settings['kv_cache_gb']} GiB", *held)
    for batch in run.batches:
        yield row(
            f"prompt tok/s, batch {batch}", *(prompt_rate(e, batch, context) for e in engines)
        )
        rounds = [[decode_rate(engine, steps) for engine in engines] for _ in range(ROUNDS)]
        yield row(
            f"decode tok/s, batch {batch}", *map(statistics.median, zip(*rounds, strict=True))
        )
        for engine in engines:
            end_batch(engine)


def main() -> None:
    run = options.parse(__doc__, batches=[1], shapes=["Qwen3-0.6B"])
    for shape in run.shapes:
        title = f"The KV cache of {shape}, at a context of {CONTEXT:,} tokens"
        print_table(title, ["", "auto", "fp8", "ratio"], measure(run, shape))


if __name__ == "__main__":
    main()
