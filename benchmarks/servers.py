"""Servers for the length of a measurement, on loopback."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from dovetail_serve.cli.benchmarking import load
from dovetail_serve.cluster import local

DOVETAIL = str(Path(sys.executable).with_name("dovetail"))
SERVE = str(Path(sys.executable).with_name("serve"))
NO_SHORTCUTS = ("--replay-cache-mb", "0", "--speculation", "off")


class Server(NamedTuple):
    url: str
    process: psutil.Process

    def run(
        self,
        concurrency: int,
        requests: int,
        prompt: int = 128,
        answer: int = 64,
        models: Sequence[str] = (),
    ) -> load.LoadRun:
        workload = load.Workload(prompt, answer, top_k=40, requests=requests, models=tuple(models))
        return asyncio.run(load.measure([self.url], [concurrency], 1, workload))[0]


def _answers(url: str) -> bool:
    body = b'{"prompt": "a", "max_tokens": 1}'
    json = {"Content-Type": "application/json"}
    try:
        urllib.request.urlopen(urllib.request.Request(f"{url}/v1/completions", body, json)).close()
    except urllib.error.HTTPError as error:
        return error.code == 400  # An embedder refuses this route.
    except OSError:
        return False
    return True


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _running(
    command: Sequence[str], port: int, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            while not _answers(url):
                if server.poll() is not None:
                    sys.exit(f"The server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.2)
            yield Server(url, psutil.Process(server.pid))
        finally:
            children = psutil.Process(server.pid).children(True) if server.poll() is None else []
            server.terminate()  # A job in a shell's background ignores SIGINT.
            server.wait()
            for straggler in psutil.wait_procs(children, timeout=2)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    straggler.kill()


def serving(*command: str) -> contextlib.AbstractContextManager[Server]:
    """Run a command that takes `--port`, and wait for its first answer."""
    port = free_port()
    return _running([*command, "--port", str(port)], port)


def dovetail(model: str, *flags: str) -> contextlib.AbstractContextManager[Server]:
    return serving(DOVETAIL, "serve", model, *flags)


@contextlib.contextmanager
def serve_run(variables: Mapping[str, str], **settings: object) -> Iterator[Server]:
    """`serve run` on a Ray of its own, which has Serve's defaults but for `variables`."""
    port = settings["port"] = free_port()
    command = [SERVE, "run", "--address", "local", "dovetail_serve:app"]
    command += [f"{name}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as home:
        private = os.environ | local.private_environment(Path(home))
        plain = {k: v for k, v in private.items() if not k.startswith("RAY_SERVE_")}
        with _running(command, port, plain | dict(variables)) as server:
            yield server
