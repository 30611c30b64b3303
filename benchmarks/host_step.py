"""The host's time for a step of the GPU engine, with every launch as a no-op. It needs no GPU.

It covers the scheduler, the uploads' packing, Triton's launch path in Python, and each token's
text. It leaves out the driver: what it takes to queue a kernel, a graph, a copy or an event.
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator

import torch

from benchmarks.no_ops import REPLAY, Launches, no_op_engine, no_op_launches
from benchmarks.shapes import SHAPES
from benchmarks.timing import device_name, ms, print_table
from dovetail_engine.core.engine import Engine
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import fan_out

PROMPT_TOKENS = 128
SAMPLER = {"temperature": 0.8, "top_p": 0.95, "max_tokens": None}
LOADS = {
    "decode": (SamplingParams(**SAMPLER), False),
    "decode, repetition penalty": (SamplingParams(**SAMPLER, repetition_penalty=1.1), False),
    "mixed": (SamplingParams(**SAMPLER), True),
}
"""Each load's parameters, and whether the last row of each step is a new prompt."""


def add_prompts(engine: Engine, name: str, count: int, params: SamplingParams) -> None:
    prompts = [random.choices(range(engine.vocabulary.size), k=PROMPT_TOKENS) for _ in range(count)]
    engine.add(engine.prepare(request)[0] for request in fan_out(name, prompts, params))


def measure(
    engine: Engine, launches: Launches, load: str, batch: int, steps: int
) -> tuple[list[float], list[str]]:
    """The CPU seconds of each step, and the launches of one more."""
    params, mixed = LOADS[load]
    decoding = batch - mixed
    brief = SamplingParams(**SAMPLER | {"max_tokens": 1})
    if decoding:
        add_prompts(engine, "batch", decoding, params)
    while len(engine.step()) < decoding:
        pass

    def step() -> float:
        if mixed and not engine.scheduler.waiting:
            add_prompts(engine, f"prompt {random.random()}", 1, brief)
        started = time.process_time()
        engine.step()
        return time.process_time() - started

    seconds = [step() for _ in range(steps)]
    with launches.recorded() as launched:
        step()
    engine.abort("batch")
    while engine.step() or engine.load:
        pass
    return seconds, [launch.name for launch in launched]


def rows(shape: str, batches: list[int], steps: int, runs: int) -> Iterator[list[object]]:
    with no_op_launches() as launches:
        # Every token is the same one, so drafts would all be accepted. A slot is kept spare for
        # the prompt that has ended in a step that is still in flight.
        settings = {"speculation": "off", "max_batch_size": max(batches) + 1}
        engine = no_op_engine(launches, SHAPES[shape], **settings)
        for load in LOADS:
            for batch in batches:
                taken = [measure(engine, launches, load, batch, steps) for _ in range(runs)]
                means = [statistics.mean(seconds) for seconds, _ in taken]
                names = taken[-1][1]
                mean = statistics.median(means)
                replays = names.count(REPLAY.name)
                span = f"{ms(min(means))}–{ms(max(means))}"
                yield [load, batch, ms(mean), span, replays, len(names) - replays]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="Qwen3-8B", choices=["Qwen3-0.6B", "Qwen3-8B"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--runs", type=int, default=5)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    random.seed(0)
    print(f"On {device_name(torch.device('cpu'))}, with torch {torch.__version__}.")
    columns = ["step", "batch", "CPU ms", "range of the runs", "graph replays", "other launches"]
    measured = rows(flags.shape, flags.batches, flags.steps, flags.runs)
    print_table(f"The host's time for a step of {flags.shape}", columns, measured)


if __name__ == "__main__":
    main()
