"""The server that most tests share. tests/ordering.py runs those tests in a row."""

import shutil
import signal
from dataclasses import dataclass

import pytest
import yaml

from dovetail_engine import LLM
from tests import plugins
from tests.serve.running import dovetail_serve, environment
from tests.serve.waiting import wait_until

# strace stops a thread at every system call until the thread has made one that is traced. Each new
# thread begins with set_robust_list, so tracing that too lets the server run at its usual speed.
STRACE = ["strace", "-Dfqq", "--seccomp-bpf", "-e", "trace=connect,set_robust_list"]


@pytest.fixture(scope="session")
def server(smollm2, tmp_path_factory):
    """`dovetail serve` on the real model, in an empty home and under strace."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "home").mkdir()
    settings = yaml.safe_dump({"model": str(smollm2), "served_model_name": "smol,alias"})
    (folder / "settings.yaml").write_text(settings, "utf-8-sig", newline="\r\n")
    with dovetail_serve(
        folder,
        *("--config", "settings.yaml"),
        *("--device", "cpu"),
        *("--max-model-len", 2048),
        *("--max-batch-size", 16),
        *("--max-queued-requests", 8),
        *("--kv-cache-gb", 0.25),
        *("--logits-processors", ",".join([*plugins.PATHS, "examples.plugins:no_repeats"])),
        before=[*STRACE, "-o", folder / "strace"] if shutil.which("strace") else (),
        env=environment() | {"HOME": str(folder / "home")},
    ) as running:
        wait_until(lambda: f"curl {running.url}/v1/chat/completions" in running.log.read_text())
        yield running


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(scope="session")
def library(smollm2):
    """The shared server's model in this process, where every row is sampled on the host."""
    return LLM(smollm2, device="cpu", sampling_path="host", max_model_len=2048, kv_cache_gb=0.25)


@dataclass(frozen=True)
class StoppedServer:
    processes: list
    """Those that it had just before the signal."""
    exposed_sockets: list
    chunks: list
    """What a stream that was open at the signal went on to get."""
    status: int


@pytest.fixture(scope="session")
def stopped_server(server):
    """Stops the shared server with SIGTERM in mid-stream, once its other tests have run."""
    processes = server.processes()
    exposed_sockets = server.exposed_sockets()
    stream = server.client.completions.create(
        model="smol", prompt="a", max_tokens=200, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    chunks = list(stream)
    status = server.process.wait(60)
    # A connection that the server closed first lingers on its port.
    server.http.close()
    server.client.close()
    return StoppedServer(processes, exposed_sockets, chunks, status)
