"""What the server costs: the same load through HTTP, on the bare engine, and split over stages."""

import argparse
import random
import statistics
import time

from benchmarks.servers import NO_SHORTCUTS, Server, dovetail
from benchmarks.timing import print_table, spread
from dovetail_engine.builder import load_engine
from dovetail_engine.core.engine import Engine
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import fan_out

PARAMS = SamplingParams(max_tokens=64, temperature=0.8, top_k=40, top_p=0.95, ignore_eos=True)


def add_request(engine: Engine, name: str) -> None:
    prompt = random.choices(range(1000, 30000), k=128)
    engine.add(engine.prepare(r)[0] for r in fan_out(name, [prompt], PARAMS))


def bare_rate(engine: Engine, concurrency: int, requests: int) -> float:
    started = time.perf_counter()
    tokens = 0
    left = requests
    while left or engine.load:
        while left and engine.load < concurrency:
            left = left - 1
            add_request(engine, str(left))
        tokens += len(engine.step())
    return tokens / (time.perf_counter() - started)


def bare_step_ms(engine: Engine) -> float:
    """The mean time from one token of a lone answer to the next."""
    add_request(engine, "lone")
    while not engine.step():
        pass
    started = time.perf_counter()
    steps = 0
    while engine.load:
        steps += len(engine.step())
    return 1000 * (time.perf_counter() - started) / steps


def streamed_step(server: Server, engine: Engine, pairs: int) -> list[str]:
    """A lone stream's step as a client sees it, the bare engine's, and the median difference."""
    times = [
        (1000 * server.run(1, 1).timings[0].per_token, bare_step_ms(engine)) for _ in range(pairs)
    ]
    low, middle, high = statistics.quantiles(served - bare for served, bare in times)
    return [*map(spread, zip(*times, strict=True)), f"{middle:.2f} ({low:.2f} to {high:.2f})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--concurrency", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--stages", nargs="+", default=["1"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=21, help="Of lone answers, for a step's time.")
    given = parser.parse_args()
    options = EngineOptions(replay_cache_mb=0, speculation="off")
    engine = load_engine(Checkpoint(given.model), options)
    bare_rate(engine, 1, 1)
    rows = []
    steps = []
    for stages in given.stages:
        with dovetail(given.model, *NO_SHORTCUTS, "--stages", stages) as server:
            steps.append([stages, *streamed_step(server, engine, given.pairs)])
            for level in given.concurrency:
                load = level, max(level, 2)
                pairs = [
                    (server.run(*load).tokens_per_second, bare_rate(engine, *load))
                    for _ in range(given.runs)
                ]
                kept = statistics.median(served / bare for served, bare in pairs)
                rows.append([stages, level, *map(spread, zip(*pairs, strict=True)), f"{kept:.0%}"])
    print_table(given.model, ["stages", "concurrency", "tok/s", "bare tok/s", "kept"], rows)
    columns = ["stages", "streamed step ms", "bare step ms", "difference, with quartiles"]
    print_table("A lone stream", columns, steps)


if __name__ == "__main__":
    main()
