"""How near the CPU kernels come to this processor's ceilings, measured in turn with them."""

import argparse
import statistics
import timeit
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from benchmarks.ceilings import Work, instruction_loop, plain_reads
from benchmarks.growth import read_prompt
from benchmarks.timing import device_name, print_table, spread
from dovetail_engine.builder import load_engine
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import Module
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.machine import available_cores
from dovetail_engine.protocol.options import EngineOptions
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.cpu.runtime.thread_pool import ThreadPool
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised

SHAPES = [(16_384, 2048), (2048, 8192)]
"""The outputs and inputs of SmolLM2-1.7B's two largest products."""


def rate(work: Work, calls: int = 3) -> float:
    return work.amount / statistics.median(timeit.repeat(work.run, number=1, repeat=calls)) / 1e9


def compare(ours: Work, ceilings: Sequence[Work], turns: int) -> list[object]:
    pairs = [(rate(ours), max(rate(each, 1) for each in ceilings)) for _ in range(turns)]
    share = statistics.median(own / best for own, best in pairs)
    return [*map(spread, zip(*pairs, strict=True)), f"{share:.0%}"]


def products(pool: ThreadPool, given: argparse.Namespace) -> Iterator[list[object]]:
    """The time includes the rounding of the inputs."""
    kernels = cpu_kernels(pool.threads)
    rows = given.rows
    for name in given.formats:
        for columns, depth in SHAPES:
            if name in SCHEMES:
                weight = kernels.linear.pack(random_quantised(SCHEMES[name], columns, depth))
            else:
                weight = kernels.linear.pack(torch.randn(columns, depth, dtype=torch.bfloat16))
            x = torch.randn(rows, depth)
            out = torch.zeros(rows, columns)
            product = kernels.runtime.capture(partial(kernels.linear.matmul, x, weight, out))
            ours = Work(product, 2 * rows * columns * depth)
            peak = instruction_loop(pool, weight.tile)
            yield [name, weight.tile, f"{columns} × {depth}", *compare(ours, [peak], given.turns)]


def packed_bytes(module: Module) -> int:
    own = module.weights if isinstance(module, Linear) else []
    return sum(weight.data.nbytes for weight in own) + sum(map(packed_bytes, module.children()))


def streams(pool: ThreadPool, given: argparse.Namespace) -> Iterator[list[object]]:
    """Whole decode steps of a dense model. Of a screened head, only the copy's bytes count."""
    for name in given.models:
        options = EngineOptions(prefix_cache=False, speculation="off", max_model_len=1024)
        engine = load_engine(Checkpoint(name), options)
        model = engine.executor.worker.model
        head = model.screen.copy if model.screen else model.head
        size = sum(map(packed_bytes, model.layers)) + head.data.nbytes
        read_prompt(engine, 16)
        row = compare(Work(engine.step, size), plain_reads(pool), given.turns)
        yield [name.rsplit("/")[-1], f"{size / 1e6:.0f}", *row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="Dense models, whose decode steps are timed.")
    parser.add_argument("--formats", nargs="*", default=["bf16", "Q8_0", "Q5_0", "Q4_K", "Q6_K"])
    parser.add_argument("--rows", type=int, default=288)
    parser.add_argument("--turns", type=int, default=9)
    given = parser.parse_args()
    pool = ThreadPool(available_cores())
    print(device_name(torch.device("cpu")))
    columns = ["weights", "tile", "shape", "GOP/s", "a bare loop's", "share"]
    print_table(f"Products of {given.rows} rows", columns, products(pool, given))
    columns = ["model", "MB read", "GB/s", "a plain read's", "share"]
    print_table("A lone stream", columns, streams(pool, given))


if __name__ == "__main__":
    main()
