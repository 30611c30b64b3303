"""Dovetail beside llama.cpp's server and ik_llama.cpp's, on one GGUF file, through HTTP.

The servers take turns, and each is started anew for its turn, so that none runs beside another.
A peer that was far behind another peer under some load in the first round skips that load in later
ones. Figures are added to a JSON file, from which `benchmarks.plot` draws.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from benchmarks.servers import NO_SHORTCUTS, Server, dovetail, serving
from benchmarks.timing import print_table, spread
from dovetail_engine.machine import available_cores

OURS = "Dovetail"
FAR_BEHIND = 1.25

Figures = dict[str, float]
Runs = dict[str, list[float]]
"""One figure's values, by server."""


def streams(level: int, requests: int, server: Server) -> Figures:
    run = server.run(level, max(level, requests))
    figures = {f"tok/s at {level}": run.tokens_per_second}
    if level == 1:
        waits = [timing.first_token for timing in run.timings]
        figures["first token ms, 128 in"] = 1000 * statistics.median(waits)
    return figures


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


def contenders(
    given: argparse.Namespace,
) -> dict[str, Callable[[], AbstractContextManager[Server]]]:
    file = str(given.file)
    slots = ["-np", "1", "-c", "8192"] if given.long_context else ["-np", "16", "-c", "32768"]
    flags = ["-m", file, "-t", str(available_cores()), *slots]
    servers = {
        OURS: partial(dovetail, file, *NO_SHORTCUTS),
        "llama.cpp": partial(serving, given.llama_server, *flags, "--offline"),
    }
    if given.ik:
        servers["ik"] = partial(serving, given.ik, *flags)
        servers["ik -rtr"] = partial(serving, given.ik, *flags, "-rtr")
    return {name: start for name, start in servers.items() if name not in given.skip}


def race(given: argparse.Namespace) -> dict[str, Runs]:
    loads = [partial(streams, level, given.requests) for level in given.concurrency]
    loads = [long_context] if given.long_context else loads + [long_prompt] * given.long_prompt
    servers = contenders(given)
    names = {}
    figures: dict[str, Runs] = defaultdict(lambda: defaultdict(list))

    def is_in_the_race(server: str, name: str) -> bool:
        runs = figures[name]
        lead = advantage(name, runs[fastest_peer(name, runs)], runs[server])
        return server == OURS or lead < FAR_BEHIND

    for turn in range(given.runs):
        loads = loads[:1] if turn and given.repeat_first else loads
        for server, start in servers.items():
            due = [x for x in loads if not turn or any(is_in_the_race(server, n) for n in names[x])]
            if not due:
                continue
            with start() as running:
                for load in due:
                    names[load] = found = load(running)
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
    servers = [*contenders(given)]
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
