"""Real servers for tests: private, on loopback, and ended by their process ids."""

import contextlib
import json
import os
import random
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from dovetail_serve.cluster import local, ray_compat
from tests.serve.waiting import wait_until

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]

# The titles of Ray's processes.
ENGINE = "ServeReplica:dovetail:Engine"
INGRESS = "ServeReplica:dovetail:Ingress"
STAGE = "ray::StageActor"
RANK = "ray::RankActor"

# The kernel gives no socket one of these unasked, and Ray uses 10002-19999 and 30000-32500.
PORTS = range(20000, 30000)
_port_locks = []


def free_port():
    """A port that stays free: no other test process is given it for as long as this one lives."""
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0dovetail-test-port-{port}")
            with socket.socket() as probe:  # Without SO_REUSEADDR, a closing connection counts too.
                probe.bind(("127.0.0.1", port))
        except OSError:
            lock.close()
        else:
            _port_locks.append(lock)
            return port
    raise OSError(f"Every port of {PORTS} is taken.")


def environment():
    """This process's, in which a server can also import the tests' plug-ins."""
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def plain_ray_environment(home):
    """Loopback only, with Serve's own defaults: what `serve run` gets on a user's machine."""
    private = local.private_environment(home)
    plain = {k: v for k, v in private.items() if not k.startswith("RAY_SERVE_")}
    return environment() | plain | ray_compat.PROXY_START_VARIABLES


def haproxy_variables():
    """The set-up that the README and the pods have, with ports that no other test is using."""
    ports = ("RAY_SERVE_HAPROXY_METRICS_PORT", "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT")
    return ray_compat.FAST_VARIABLES | {name: str(free_port()) for name in ports}


class Server:
    def __init__(self, port, process=None, log=None):
        self.port = port
        self.process = process
        self.log = log
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=180)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def healthy(self):
        assert not self.process or self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200

    def samples(self, name, **labels):
        page = self.http.get("/metrics").text
        # Parsing the whole page would take longer than the scrape.
        lines = [line for line in page.splitlines() if line.startswith(f"dovetail_{name}{{")]
        return [
            sample
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if labels.items() <= sample.labels.items()
        ]

    def metric(self, name, **labels):
        samples = self.samples(name, **labels)
        assert samples, f"no metric {name} with {labels}"
        return sum(sample.value for sample in samples)

    def idle(self):
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(self.metric(name) for name in names)

    def processes(self, title=""):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if title in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def engine(self, replica):
        """The process of the engine with this `replica` label, which is in its log file's name."""
        (found,) = (
            process
            for process in self.processes(ENGINE)
            if any(replica in file.path for file in process.open_files())
        )
        return found

    def exposed_sockets(self):
        """The listening TCP sockets of the server's processes that another machine could reach."""
        listening = []
        for process in [psutil.Process(self.process.pid), *self.processes()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                listening += [
                    (process.name(), connection.laddr)
                    for connection in process.net_connections("tcp")
                    if connection.status == psutil.CONN_LISTEN
                ]
        assert self.port in {address.port for _, address in listening}
        loopback = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
        return [(name, address) for name, address in listening if address.ip not in loopback]

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body))

    def stream(self, on_chunk=lambda: None, **body):
        """A streamed completion, as each choice's text and finish reason, and the usage."""
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        choices, usage = {}, None
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            for chunk in (json.loads(line[6:]) for line in response.iter_lines() if "{" in line):
                assert "error" not in chunk, chunk
                usage = chunk.get("usage")
                for choice in chunk["choices"]:
                    text = choices.get(choice["index"], [""])[0] + choice["text"]
                    choices[choice["index"]] = text, choice["finish_reason"]
                on_chunk()
        return choices, usage

    @contextlib.contextmanager
    def unread_request(self, **body):
        payload = json.dumps(body).encode()
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(payload)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(head.encode() + payload)
            yield

    @contextlib.contextmanager
    def full_queue(self):
        """Fill the shared server. That takes four requests, since each counts for a quarter."""
        with contextlib.ExitStack() as requests:
            for _ in range(4):
                endless = self.unread_request(prompt="a", max_tokens=2000, ignore_eos=True, n=6)
                requests.enter_context(endless)
            wait_until(lambda: self.metric("num_requests_waiting") == 8)
            wait_until(lambda: self.metric("num_requests_running") == 16)
            yield

    def logged_requests(self):
        """Ray breaks a line in two if it reads the ingress's file in the middle of a write."""
        mended = re.sub(r'(?m)^(\{"time".*[^}\n])\n', r"\1", self.log.read_text())
        return [json.loads(line) for line in re.findall(r'(?m)^.*\{"time".*\}$', mended)]


@contextlib.contextmanager
def launched(command, port, folder, env=None, wait=True):
    """The block's end kills what is left, since an orderly stop takes seconds."""
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=output,
            env=env or environment(),
            cwd=folder,
        )
    server = Server(port, process, log)
    try:
        if wait:
            wait_until(server.healthy, 240)
        yield server
    finally:
        if process.poll() is None:
            kill_all([psutil.Process(process.pid), *server.processes()])
            process.wait()


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def dovetail_serve(folder, *arguments, before=(), **options):
    port = free_port()
    # Unless a test asks for replay, its repeats are computed anew, or they would prove nothing.
    replay = [] if "--replay-cache-mb" in arguments else ["--replay-cache-mb", 0]
    command = [*before, BIN / "dovetail", "serve", *arguments, *replay, "--port", port]
    return launched(command, port, folder, **options)


def serve_run(folder, haproxy=False, **settings):
    """Plain `serve run` has Serve's defaults: a Python proxy, and actor calls in place of gRPC."""
    port = free_port()
    command = [BIN / "serve", "run", "--address", "local", "--name", "dovetail"]
    command += ["dovetail_serve:app", *(f"{name}={value}" for name, value in settings.items())]
    variables = plain_ray_environment(folder) | {"DOVETAIL_PORT": str(port)}
    variables |= haproxy_variables() if haproxy else {}
    for name in ray_compat.LOOPBACK_VARIABLES:  # The builder must keep Ray on loopback itself.
        del variables[name]
    return launched(command, port, folder, variables)


def sse_events(text):
    return [line.removeprefix("data: ") for line in text.split("\n\n") if line]
