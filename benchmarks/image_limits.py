"""How fast a server under a cap on memory refuses what is past a limit, and how images add up.

python -m benchmarks.image_limits
"""

import argparse
import contextlib
import http.client
import io
import itertools
import json
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
from PIL import Image

from benchmarks.pictures import SMOLVLM, photo, question
from benchmarks.servers import Server, dovetail

MIB = 1 << 20
HEADROOM = 1536 * MIB
"""What the ingress and the engine may each take beyond what they hold when idle."""


class Outcome(NamedTuple):
    status: int
    reply: dict[str, Any]
    seconds: float
    peak: int
    """The most resident memory beyond what the processes held before."""


def _blank(width: int, height: int) -> bytes:
    """A PNG of a few kilobytes."""
    Image.new("1", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _refusals() -> Iterator[tuple[str, dict[str, Any]]]:
    small = photo(64, 48, 0)
    yield "a bomb of 144 million pixels", question(_blank(12_000, 12_000))
    yield "a side of 70,000 pixels", question(_blank(70_000, 1))
    yield "11 images of 116 million pixels", question(*[_blank(10_800, 10_800)] * 11)
    yield "501 images", question(*[small] * 501)
    yield "200 images, which pass the window", question(*[small] * 200)
    yield "a file of 33 MiB", question(small + bytes(33 * MIB))
    yield "five files of 27 MiB", question(*[small + bytes(27 * MIB)] * 5)
    yield "a body of 213 MiB", question(*[small + bytes(20 * MIB)] * 8)


@contextlib.contextmanager
def _capped(model: str) -> Iterator[tuple[str, list[psutil.Process]]]:
    server: Server
    with dovetail(model) as server:
        children = server.process.children(recursive=True)
        replicas = [each for each in children if "ServeReplica" in " ".join(each.cmdline())]
        _send(server.url, replicas, question(photo(64, 48, 1), detail="low"))
        for replica in replicas:
            cap = replica.memory_info().data + HEADROOM
            replica.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        yield server.url, replicas


def _send(url: str, processes: list[psutil.Process], message: dict[str, Any]) -> Outcome:
    body = json.dumps({"messages": [message], "max_tokens": 1}).encode()
    headers = {"Content-Type": "application/json"}
    done = threading.Event()

    def resident() -> int:
        return sum(process.memory_info().rss for process in processes)

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(resident())

    samples = [resident()]
    watcher = threading.Thread(target=watch)
    # httpx copies what is left of a body after each write, which takes seconds at these sizes.
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as client:
        watcher.start()
        try:
            started = time.perf_counter()
            client.request("POST", "/v1/chat/completions", body, headers)
            response = client.getresponse()
            reply = json.load(response)
            seconds = time.perf_counter() - started
        finally:
            done.set()
            watcher.join()
    return Outcome(response.status, reply, seconds, max(samples) - samples[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLVLM)
    model = parser.parse_args().model
    print("| past a limit | status | s | memory, MiB |\n|---|---|---|---|")
    with _capped(model) as server:
        for name, message in _refusals():
            status, _, seconds, peak = _send(*server, message)
            print(f"| {name} | {status} | {seconds:.2f} | {peak / MIB:.0f} |")

    print("\n| served | tokens | s | memory, MiB | time | memory |\n|---|---|---|---|---|---|")
    seeds = itertools.count(2)
    for kind, size, detail, usual in [
        ("phone photos", (4032, 3024), "auto", 1),
        ("screenshots at low detail", (1280, 720), "low", 3),
    ]:
        outcomes = []
        for count in usual, 10 * usual:
            message = question(*(photo(*size, next(seeds)) for _ in range(count)), detail=detail)
            with _capped(model) as server:  # A used server would have memory to use again.
                outcomes.append(outcome := _send(*server, message))
            tokens = outcome.reply["usage"]["prompt_tokens"]
            ratios = outcome.seconds / outcomes[0].seconds, outcome.peak / max(outcomes[0].peak, 1)
            figures = f"{tokens} | {outcome.seconds:.1f} | {outcome.peak / MIB:.0f}"
            print(f"| {kind}: {count} | {figures} | {ratios[0]:.1f}× | {ratios[1]:.1f}× |")


if __name__ == "__main__":
    main()
