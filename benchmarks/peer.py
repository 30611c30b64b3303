"""Dovetail beside llama.cpp's server and ik_llama.cpp's, on one GGUF file, through HTTP.

The servers take turns, and each is started anew for its turn, so that none runs beside another.
A peer gets as many slots as the load has streams, since what idle slots hold slows it down.
A peer that was far behind another peer under some load in the first round skips that load in later
ones. Figures are added to a JSON file, from which `benchmarks.plot` draws.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from benchmarks.servers import NO_SHORTCUTS, Server, dovetail, serving
from benchmarks.timing import print_table, spread
from dovetail_engine.machine import available_cores

OURS = "Dovetail"
FAR_BEHIND = 1.2
WARM_UP_S = 1

Figures = dict[str, float]
Runs = dict[str, list[float]]
"""One figure's values, by server."""


class Load(NamedTuple):
    streams: int
    run: Callable[[Server], Figures]


def warm_up(server: Server) -> None:
    """A server's first seconds are slower than the rest, so none is timed in them."""
    until = time.monotonic() + WARM_UP_S
    while time.monotonic() < until:
        server.run(1, 1, answer=8)


def streams(level: int, requests: int, server: Server) -> Figures:
    run = server.run(level, max(level, requests))
    figures = {f"tok/s at {level}": run.tokens_per_second}
    if level == 1:
        waits = [timing.first_token for timing in run.timings]
        figures["first token ms, 128 in"] = 1000 * statistics.median(waits)
    return figures


def prompts(requests: int, server: Server) -> Figures:
    waits = [each.first_token for each in server.run(1, requests, prompt=512, answer=2).timings]
    return {"first token ms, 512 in": 1000 * statistics.median(waits)}


def long_prompt(server: Server) -> Figures:
    (timing,) = server.run(1, 1, prompt=2000, answer=2).timings
    return {"first token ms, 2,000 in": 1000 * timing.first_token}


def long_context(server: Server) -> Figures:
    (timing,) = server.run(1, 1, prompt=8000, answer=128).timings
    return {"tok/s after 8,000": 1 / timing.per_token}


def speed(name: str, values: list[float]) -> float:
    return statistics.median(values) ** (1 if name.startswith("tok/s") else -1)


def fastest_peer(name: str, runs: Runs) -> str:
    return max(runs.keys() - {OURS}, key=lambda peer: speed(name, runs[peer]))


def advantage(name: str, ours: list[float], theirs: list[float]) -> float:
    return speed(name, ours) / speed(name, theirs)


def peers(given: argparse.Namespace) -> dict[str, list[str]]:
    commands = {"llama.cpp": [given.llama_server, "--offline"]}
    if given.ik:
        commands |= {"ik": [given.ik], "ik -rtr": [given.ik, "-rtr"]}
    return {name: command for name, command in commands.items() if name not in given.skip}


def start(given: argparse.Namespace, server: str, slots: int) -> AbstractContextManager[Server]:
    if server == OURS:
        return dovetail(str(given.file), *NO_SHORTCUTS)
    context = 8192 if given.long_context else 2048 * slots
    flags = ["-t", available_cores(), "-np", slots, "-c", context, "-m", given.file]
    return serving(*peers(given)[server], *map(str, flags))


def loads_of(given: argparse.Namespace) -> list[Load]:
    if given.long_context:
        return [Load(1, long_context)]
    loads = [Load(level, partial(streams, level, given.requests)) for level in given.concurrency]
    loads.append(Load(1, partial(prompts, min(given.requests, 3))))
    return sorted(loads + [Load(1, long_prompt)] * given.long_prompt, key=lambda load: load.streams)


def race(given: argparse.Namespace) -> dict[str, Runs]:
    loads = loads_of(given)
    names = {}
    figures: dict[str, Runs] = defaultdict(lambda: defaultdict(list))

    def is_in_the_race(server: str, name: str) -> bool:
        runs = figures[name]
        lead = advantage(name, runs[fastest_peer(name, runs)], runs[server])
        return server == OURS or lead < FAR_BEHIND

    for turn in range(given.runs):
        loads = loads[:1] if turn and given.repeat_first else loads
        for server in (OURS, *peers(given)):
            due = [x for x in loads if not turn or any(is_in_the_race(server, n) for n in names[x])]
            starts = [(0, due)] if server == OURS else groupby(due, lambda load: load.streams)
            for slots, alike in starts:
                with start(given, server, slots) as running:
                    warm_up(running)
                    for load in alike:
                        names[load] = found = load.run(running)
                        for name, value in found.items():
                            figures[name][server].append(round(value, 2))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("file", type=Path)
    parser.add_argument("--ik", help="ik_llama.cpp's llama-server.")
    parser.add_argument("--skip", nargs="*", default=[], help="Peers to leave out, such as ik.")
    parser.add_argument("--concurrency", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--requests", type=int, default=4, help="In a run, at the least.")
    parser.add_argument("--long-prompt", action="store_true")
    parser.add_argument("--long-context", action="store_true", help="In place of the other loads.")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--repeat-first", action="store_true", help="Run the other loads once.")
    parser.add_argument("--json", type=Path)
    given = parser.parse_args()
    figures = race(given)
    servers = [OURS, *peers(given)]
    rows = [
        [
            name,
            *(spread(runs[server]) for server in servers),
            f"{advantage(name, runs[OURS], runs[fastest_peer(name, runs)]):.2f}×",
        ]
        for name, runs in figures.items()
    ]
    print_table(given.file.stem, ["figure", *servers, "against the fastest peer"], rows)
    if given.json:
        kept = json.loads(given.json.read_text()) if given.json.exists() else {}
        kept.setdefault(given.file.stem, {}).update(figures)
        given.json.write_text(json.dumps(kept) + "\n")


if __name__ == "__main__":
    main()
