"""Servers for the length of a measurement, on loopback."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from dovetail_serve.cli.benchmarking import load

DOVETAIL = str(Path(sys.executable).with_name("dovetail"))
NO_SHORTCUTS = ("--replay-cache-mb", "0", "--speculation", "off")


class Server(NamedTuple):
    url: str
    process: psutil.Process

    def run(
        self, concurrency: int, requests: int, prompt: int = 128, answer: int = 64
    ) -> load.LoadRun:
        workload = load.Workload(prompt, answer, top_k=40, requests=requests)
        return asyncio.run(load.measure([self.url], [concurrency], 1, workload))[0]


def _answers(url: str) -> bool:
    body, json = b'{"prompt": "a", "max_tokens": 1}', {"Content-Type": "application/json"}
    try:
        urllib.request.urlopen(urllib.request.Request(f"{url}/v1/completions", body, json)).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def serving(*command: str) -> Iterator[Server]:
    """Run a command that takes `--port`, and wait for its first answer."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while not _answers(url):
                if server.poll() is not None:
                    sys.exit(f"The server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.2)
            yield Server(url, psutil.Process(server.pid))
        finally:
            server.terminate()
            server.wait()


def dovetail(model: str, *flags: str) -> contextlib.AbstractContextManager[Server]:
    return serving(DOVETAIL, "serve", model, *flags)
