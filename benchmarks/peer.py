"""Dovetail beside llama.cpp's server, on one GGUF file, through HTTP.

The servers take turns, and each is started anew for its turn, so that neither ever runs beside the
other. Figures are added to a JSON file, from which `benchmarks.plot` draws.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.servers import NO_SHORTCUTS, Server, dovetail, serving
from benchmarks.timing import print_table, spread
from dovetail_engine.machine import available_cores


def turn(server: Server, given: argparse.Namespace) -> Iterator[tuple[str, float]]:
    for level in given.concurrency:
        run = server.run(level, max(level, given.requests))
        yield f"tok/s at {level}", run.tokens_per_second
        if level == 1:
            waits = [timing.first_token for timing in run.timings]
            yield "first token ms, 128 in", 1000 * statistics.median(waits)
    if given.long_prompt:
        (timing,) = server.run(1, 1, prompt=2000, answer=8).timings
        yield "first token ms, 2,000 in", 1000 * timing.first_token


def advantage(name: str, ours: list[float], theirs: list[float]) -> float:
    ratio = statistics.median(ours) / statistics.median(theirs)
    return ratio if name.startswith("tok/s") else 1 / ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("file", type=Path)
    parser.add_argument("--concurrency", type=int, nargs="*", default=[1, 4, 16])
    parser.add_argument("--requests", type=int, default=4, help="In a run, at the least.")
    parser.add_argument("--long-prompt", action="store_true")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path)
    given = parser.parse_args()
    file, threads = str(given.file), str(available_cores())
    peer = [given.llama_server, "-m", file, "-t", threads, "-np", "16", "-c", "32768", "--offline"]

    figures: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for _ in range(given.runs):
        for side, starting in enumerate([dovetail(file, *NO_SHORTCUTS), serving(*peer)]):
            with starting as server:
                for name, value in turn(server, given):
                    figures[name][side].append(round(value, 2))
    rows = [
        [name, *map(spread, both), f"{advantage(name, *both):.2f}×"]
        for name, both in figures.items()
    ]
    print_table(given.file.stem, ["figure", "Dovetail", "llama.cpp", "advantage"], rows)
    if given.json:
        kept = json.loads(given.json.read_text()) if given.json.exists() else {}
        kept.setdefault(given.file.stem, {}).update(figures)
        given.json.write_text(json.dumps(kept) + "\n")


if __name__ == "__main__":
    main()
