"""CPU time per streamed token, of all the server's processes together, for each way to start it.

The model has one layer, so nearly all of that time is the host's work: the step loop, the way from
the engine to the ingress, and HTTP. The servers take turns, and each is started anew for its turn.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
import torch

from benchmarks.one_layer import save_model
from benchmarks.servers import NO_SHORTCUTS, Server, dovetail, serve_run
from benchmarks.timing import device_name, print_table, spread
from dovetail_serve.cluster.ray_compat import FAST_VARIABLES


class Round(NamedTuple):
    microseconds: float
    """CPU time for each output token."""
    tokens_per_chunk: float
    """An HTTP chunk is one write of the server. It has several tokens if they were all ready."""


async def _chat(http: aiohttp.ClientSession, url: str, number: int, tokens: int) -> int:
    """Read one streamed answer, check that it is whole, and give the number of its chunks."""
    body = {
        "messages": [{"role": "user", "content": f"Tell me story number {number}."}],
        "max_tokens": tokens,
        "temperature": 0.8,
        "top_p": 0.95,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    text = bytearray()
    chunks = 0
    async with http.post(f"{url}/v1/chat/completions", json=body) as response:
        async for data, ends_chunk in response.content.iter_chunks():
            text += data
            chunks += ends_chunk
    if not text.endswith(b"data: [DONE]\n\n"):
        sys.exit(f"A stream did not finish: {text[-300:].decode()}")
    last = json.loads(text.rsplit(b"data: ", 2)[1])
    if last.get("usage", {}).get("completion_tokens") != tokens:
        sys.exit(f"A stream did not have {tokens} tokens: {last}")
    return chunks


async def _chats(url: str, streams: int, tokens: int) -> int:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        return sum(await asyncio.gather(*(_chat(http, url, n, tokens) for n in range(streams))))


def _cpu_seconds(server: Server) -> dict[int, float]:
    seconds = {}
    for process in [server.process, *server.process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds[process.pid] = times.user + times.system
    return seconds


def measure(server: Server, streams: int, tokens: int) -> Round:
    before = _cpu_seconds(server)
    chunks = asyncio.run(_chats(server.url, streams, tokens))
    spent = sum(seconds - before.get(pid, 0) for pid, seconds in _cpu_seconds(server).items())
    return Round(1e6 * spent / (streams * tokens), streams * tokens / chunks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2, help="How many turns each server has.")
    parser.add_argument("--rounds", type=int, default=3, help="In a turn, after one to warm up.")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=200)
    given = parser.parse_args()

    rounds: dict[str, list[Round]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        model = str(save_model(Path(folder) / "model"))
        flags = "--device", "cpu", "--threads", "1", "--max-batch-size", str(given.streams)
        settings = {"model": model, "device": "cpu", "threads": 1, "max_batch_size": given.streams}
        settings |= {"replay_cache_mb": 0, "speculation": "off"}
        servers = {
            "`dovetail serve`": lambda: dovetail(model, *flags, *NO_SHORTCUTS),
            "`serve run`, HAProxy and throughput mode": lambda: serve_run(
                FAST_VARIABLES, **settings
            ),
            "`serve run`, Serve's default proxy": lambda: serve_run({}, **settings),
        }
        for _ in range(given.runs):
            for name, start in servers.items():
                with start() as server:
                    measure(server, given.streams, given.tokens)
                    for _ in range(given.rounds):
                        rounds[name].append(measure(server, given.streams, given.tokens))
                print(f"{name}: {rounds[name][-1].microseconds:.1f} µs", file=sys.stderr)

    costs = {name: [each.microseconds for each in some] for name, some in rounds.items()}
    reference = statistics.median(next(iter(costs.values())))
    rows = [
        [
            name,
            spread(costs[name]),
            f"{statistics.median(costs[name]) / reference:.2f}×",
            spread([each.tokens_per_chunk for each in some]),
        ]
        for name, some in rounds.items()
    ]
    title = f"{given.streams} streams of {given.tokens} tokens, {device_name(torch.device('cpu'))}"
    print_table(title, ["server", "CPU µs per token", "ratio", "tokens per chunk"], rows)


if __name__ == "__main__":
    main()
