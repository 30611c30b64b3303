"""What one heavy request costs the others: a running stream's pauses, and a small request's wait.

The cap on memory is enforced from here. The resident memory of all the server's processes is added
up five times a second, with shared pages counted in each. Past the cap, they are all killed and the
benchmark fails.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import socket
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.heavy_requests import REQUESTS, TEXT, WINDOW, HeavyRequest
from benchmarks.servers import NO_SHORTCUTS, Server, dovetail
from benchmarks.timing import ms, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS = [
    *("request", "MiB", "status", "answered in, ms", "usual step, ms"),
    *("longest pause beyond it, ms", "small request, ms", "peak GiB"),
]

_STREAM = {"prompt": "One day", "max_tokens": 4000, "ignore_eos": True, "stream": True}
_SMALL = HeavyRequest(TEXT, b'{"prompt": "Hi", "max_tokens": 1}', patience_s=20)
_USUAL_STEPS = 16
_AFTERMATH_S = 0.4
"""Aborting and freeing a request can pause others too, so the watch goes on for this long."""


class MemoryCap:
    def __init__(self, server: Server, limit: float) -> None:
        self.peak = 0
        self._server = server
        self._limit = limit
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while self.peak <= self._limit:
                time.sleep(0.2)
                family = [self._server.process, *self._server.process.children(recursive=True)]
                self.peak = max(sum(map(_resident, family)), self.peak)
            print(f"The server took {self.peak / 2**30:.1f} GiB, and is killed.", file=sys.stderr)
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


@contextlib.contextmanager
def _connect(server: Server, seconds: float) -> Iterator[http.client.HTTPConnection]:
    """Give a connection that is cut after `seconds`, whatever it is waiting for."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.connect()
    cut = threading.Timer(seconds, connection.sock.shutdown, [socket.SHUT_RDWR])
    cut.start()
    try:
        yield connection
    finally:
        cut.cancel()
        connection.close()


def send(server: Server, request: HeavyRequest) -> tuple[str, float]:
    """Give the status and the time to the answer's end. The answer is not parsed."""
    started = time.perf_counter()
    status = ""
    with (
        _connect(server, request.patience_s) as connection,
        contextlib.suppress(ConnectionError, http.client.HTTPException),
    ):
        connection.request("POST", request.path, request.body, request.headers)
        response = connection.getresponse()
        status = str(response.status)
        while response.read(1 << 20):
            pass
    seconds = time.perf_counter() - started
    return f"{status} cut off".strip() if seconds >= request.patience_s else status, seconds


def _token_times(server: Server) -> Iterator[float]:
    with _connect(server, 60) as connection:
        # With its id, a token has a chunk even if it adds no text.
        connection.request("POST", TEXT, json.dumps(_STREAM | {"return_token_ids": True}))
        yield from (time.perf_counter() for line in connection.getresponse() if b'n_ids"' in line)
    sys.exit("The stream ended early.")


def _gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def measure(server: Server, memory: MemoryCap, request: HeavyRequest) -> list[object]:
    stream = _token_times(server)
    over = threading.Event()
    times = list(itertools.islice(stream, _USUAL_STEPS))
    usual = statistics.median(_gaps(times))
    times = times[-1:]
    memory.peak = 0

    def heavy() -> tuple[str, float]:
        try:
            return send(server, request)
        finally:
            time.sleep(_AFTERMATH_S)
            over.set()

    def slowest_small() -> str:
        waits = []
        while not over.wait(0.2):
            status, seconds = send(server, _SMALL)
            if status != "200":
                return status or "no answer"
            waits.append(seconds)
        return ms(max(waits))

    with ThreadPoolExecutor(2) as threads:
        answer = threads.submit(heavy)
        small = threads.submit(slowest_small)
        while not over.is_set():
            times.append(next(stream))
    status, seconds = answer.result()
    pause = max(_gaps(times)) - usual
    size = f"{len(request.body) / 2**20:.1f}"
    peak = f"{memory.peak / 2**30:.2f}"
    return [size, status or "no answer", ms(seconds), ms(usual), ms(pause), small.result(), peak]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", nargs="*", help=f"any of {', '.join(REQUESTS)}")
    parser.add_argument("--memory-gb", type=float, default=6, help="the cap, in GiB")
    given = parser.parse_args()
    if unknown := set(given.requests) - REQUESTS.keys():
        parser.error(f"No request is named {min(unknown)}.")
    # The bodies are built first, so that building them takes no processor from the server.
    requests = {name: REQUESTS[name]() for name in given.requests or REQUESTS}
    flags = (*NO_SHORTCUTS, "--device", "cpu", "--max-model-len", str(WINDOW), "--kv-cache-gb", "1")
    with dovetail(MODEL, *flags) as server:
        memory = MemoryCap(server, given.memory_gb * 2**30)
        rows = ([name, *measure(server, memory, request)] for name, request in requests.items())
        print_table(f"{MODEL}, under a cap of {given.memory_gb:g} GiB", COLUMNS, rows)


if __name__ == "__main__":
    main()
