"""Tensor parallelism on one machine: each rank's memory, and the rate against one process.

The ranks have one thread each, and the lone process has as many threads as there are ranks.
"""

import argparse
import multiprocessing
import random
import re
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.servers import NO_SHORTCUTS, dovetail
from benchmarks.timing import print_table, spread
from dovetail_engine.builder import load_engine
from dovetail_engine.core.engine import Engine
from dovetail_engine.executor.following import follow
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import fan_out
from dovetail_engine.ranks.meeting import Meeting, RankInvitation, join
from dovetail_engine.worker.loading import ModelSource
from dovetail_engine.worker.updating import LoadedWeights

_MIB = 1 << 20
_SPAWN = multiprocessing.get_context("spawn")


class Memory(NamedTuple):
    """The growth of a process's resident bytes, mapped files included, as it loads its weights."""

    peak: int
    weights: int
    """The packed weights. The peak also counts the kernels' code and what is being read."""


class Run(NamedTuple):
    tokens: list[int]
    seconds: float
    gather_seconds: float


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def _packed_bytes() -> int:
    """What is resident of the mappings that ask for huge pages, which is where weights go."""
    listing = Path("/proc/self/smaps").read_text()
    mappings = re.findall(r"^Rss: +(\d+) kB.*?^VmFlags:([^\n]*)", listing, re.S | re.M)
    return sum(1024 * int(resident) for resident, flags in mappings if " hg" in flags)


def report_loading(parent: Connection) -> None:
    """Have this process send its `Memory`, once it has loaded its weights."""

    def load(*arguments: Any) -> LoadedWeights:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the kernel's high-water mark.
        before = _resident("VmRSS")
        packed_before = _packed_bytes()
        loaded = LoadedWeights(*arguments)
        parent.send(Memory(_resident("VmHWM") - before, _packed_bytes() - packed_before))
        return loaded

    mock.patch("dovetail_engine.worker.loading.LoadedWeights", load).start()


def decode(engine: Engine, streams: int, steps: int, seed: int) -> Run:
    """The steps in which every stream gets a token, after prompts of 8 tokens."""
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "seed": seed}
    params = SamplingParams(max_tokens=steps + 2, ignore_eos=True, **sampling)
    chance = random.Random(seed)
    prompts = [chance.choices(range(10, 290), k=8) for _ in range(streams)]
    engine.add(engine.prepare(each)[0] for each in fan_out(str(seed), prompts, params))
    engine.step()
    engine.step()  # The first step of a row count is captured.
    gathered = _gather_seconds(engine)
    started = time.perf_counter()
    tokens = []
    while engine.load:
        tokens += [output.event.token for output in engine.step() if output.event]
    return Run(tokens, time.perf_counter() - started, _gather_seconds(engine) - gathered)


def _gather_seconds(engine: Engine) -> float:
    return engine.metrics.gather.collect()[0].samples[0].value


def _follow(model: str, options: EngineOptions, rank: int, parent: Connection) -> None:
    checkpoint = Checkpoint(model)
    invitation: RankInvitation = parent.recv()
    report_loading(parent)
    follow(join(invitation, rank), lambda: ModelSource.open(checkpoint, options), options)


def _lead(model: str, options: EngineOptions, rank: int, parent: Connection) -> None:
    checkpoint = Checkpoint(model)
    ranks = None
    if (size := options.tensor_parallel_size) > 1:
        meeting = Meeting(["here"] * size)
        parent.send(meeting.invitation)
        ranks = meeting.wait(lambda: True)
    report_loading(parent)
    engine = load_engine(checkpoint, options, ranks=ranks)
    decode(engine, streams=1, steps=1, seed=0)
    parent.send(None)
    while load := parent.recv():
        parent.send(decode(engine, *load))


def start(model: str, size: int, threads: int) -> tuple[Connection, list[Memory]]:
    """An engine in processes of its own: the way to its first rank, and the memory of each."""
    options = EngineOptions(
        device="cpu",
        tensor_parallel_size=size,
        threads=threads,
        speculation="off",
        replay_cache_mb=0,
        prefix_cache=False,
        max_model_len=512,
        kv_cache_gb=0.5 / size,
    )
    links = []
    for rank in range(size):
        ours, theirs = _SPAWN.Pipe()
        arguments = model, options, rank, theirs
        _SPAWN.Process(target=_follow if rank else _lead, args=arguments, daemon=True).start()
        links.append(ours)
    if size > 1:
        invitation = links[0].recv()
        for link in links[1:]:
            link.send(invitation)
    memories = [link.recv() for link in links]
    links[0].recv()  # It is warm.
    return links[0], memories


def compare(
    whole: Connection, split: Connection, streams: int, steps: int, runs: int
) -> list[object]:
    pairs = []
    for seed in range(runs):
        found = {}
        for engine in (whole, split) if seed % 2 else (split, whole):
            engine.send((streams, steps, seed))
            found[engine] = engine.recv()
        assert found[whole].tokens == found[split].tokens, "The ranks gave other tokens."
        pairs.append((found[whole], found[split]))
    rates = ([len(run.tokens) / run.seconds for run in side] for side in zip(*pairs, strict=True))
    ratios = [one.seconds / many.seconds for one, many in pairs]
    gathering = statistics.median(many.gather_seconds / many.seconds for _, many in pairs)
    ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
    return [streams, *map(spread, rates), ratio, f"{gathering:.0%}"]


def served_rates(given: argparse.Namespace, size: int, threads: int) -> list[list[float]]:
    """Through HTTP, with the prompts' time. Ray, the ingress and the client share the cores."""
    flags = "--tensor-parallel-size", str(size), "--threads", str(threads), "--max-model-len", "512"
    with dovetail(given.model, *NO_SHORTCUTS, "--device", "cpu", *flags) as server:
        return [
            [server.run(count, count, 8, given.steps).tokens_per_second for _ in range(given.runs)]
            for count in given.streams
        ]


def compare_servers(given: argparse.Namespace) -> None:
    """One runs after the other, since an idle Ray takes a part of a core."""
    whole = served_rates(given, 1, threads=given.ranks)
    split = served_rates(given, given.ranks, threads=1)
    rows = [
        [
            count,
            spread(one),
            spread(many),
            f"{statistics.median(many) / statistics.median(one):.2f}×",
        ]
        for count, one, many in zip(given.streams, whole, split, strict=True)
    ]
    columns = ["streams", "one process, tok/s", "ranks, tok/s", "ratio"]
    print_table(f"{given.model}: serving", columns, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--server", action="store_true", help="Time `dovetail serve` instead.")
    given = parser.parse_args()
    if given.server:
        compare_servers(given)
        return
    whole, (alone,) = start(given.model, 1, threads=given.ranks)
    split, of_ranks = start(given.model, given.ranks, threads=1)
    names = ["one process", *(f"rank {rank}" for rank in range(given.ranks))]
    rows = [
        [name, each.weights // _MIB, each.peak // _MIB, f"{each.peak / alone.weights:.2f}×"]
        for name, each in zip(names, [alone, *of_ranks], strict=True)
    ]
    columns = ["process", "MiB of weights", "MiB at the peak", "peak over one process's weights"]
    print_table(f"{given.model}: memory", columns, rows)
    columns = ["streams", "one process, tok/s", "ranks, tok/s", "ratio", "time gathering"]
    rates = (compare(whole, split, count, given.steps, given.runs) for count in given.streams)
    print_table(f"{given.model}: decoding", columns, rates)
    for engine in (whole, split):
        engine.send(None)


if __name__ == "__main__":
    main()
