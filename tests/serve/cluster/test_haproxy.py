"""Failover and drains in the shipped set-up: HAProxy in front, and gRPC between deployments."""

import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from dovetail_serve.cluster.ray_compat import FAST_TUNING_VARIABLES, FAST_VARIABLES
from dovetail_serve.ingress.deployment import advise_if_slow
from tests import tiny
from tests.serve.failover import Brake
from tests.serve.nodes import ray_cluster
from tests.serve.running import BIN, ENGINE, INGRESS, Server, free_port, haproxy_variables
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.ray

STREAMS = 6


class Deployed(Server):
    """Two engines on a cluster of one node, deployed from a Serve YAML as on Kubernetes."""

    def __init__(self, cluster, folder):
        super().__init__(free_port())
        self._cluster = cluster
        self._folder = folder
        self._model = tiny.save_random(folder / "model", "llama", {"max_position_embeddings": 1024})

    def deploy(self, **args):
        args |= {"model": str(self._model), "device": "cpu", "threads": 1, "kv_cache_gb": 0.05}
        args |= {"min_replicas": 2, "max_replicas": 2, "replay_cache_mb": 0}
        args |= {"logits_processors": "tests.plugins:dawdle", "sampling_path": "host"}
        config = {
            "proxy_location": "HeadOnly",
            "http_options": {"host": "127.0.0.1", "port": self.port},
            "applications": [
                {"name": "dovetail", "import_path": "dovetail_serve:app", "args": args}
            ],
        }
        file = self._folder / "serve.yaml"
        file.write_text(yaml.safe_dump(config))
        command = [BIN / "serve", "run", "--non-blocking", file, "--address", self._cluster.address]
        subprocess.run(command, env=self._cluster.environment, check=True, timeout=200)

    def processes(self, title=""):
        self.process = self._cluster.raylets[0]
        try:
            return super().processes(title)
        finally:
            self.process = None

    def answers(self, tokens, meanwhile=None):
        """Some streams' answers. They are kept from ending until `meanwhile` has returned."""
        wait_until(lambda: self.healthy() and self.metric("replicas") == 2, 200)
        brake = Brake(self._folder)
        begun = [threading.Event() for _ in range(STREAMS)]
        body = brake.fields | {"max_tokens": tokens, "ignore_eos": True}
        braking = brake.applied() if meanwhile else contextlib.nullcontext()
        with ThreadPoolExecutor(STREAMS) as threads, braking:
            streams = [
                threads.submit(self.stream, event.set, prompt=[9 + seed], seed=seed, **body)
                for seed, event in enumerate(begun)
            ]
            if meanwhile:
                assert all(event.wait(60) for event in begun)
                meanwhile()
                assert not any(stream.done() for stream in streams)
        return [stream.result() for stream in streams]


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("haproxy")
    variables = haproxy_variables() | FAST_TUNING_VARIABLES
    with ray_cluster(folder, {"num_cpus": 2}, **variables) as cluster:
        server = Deployed(cluster, folder)
        server.deploy(drain_timeout_s=1)
        wait_until(server.healthy, 200)
        yield server


def test_haproxy_holds_the_port(deployed):
    def listens(process):
        return any(c.laddr.port == deployed.port for c in process.net_connections("tcp"))

    assert {process.name() for process in deployed.processes() if listens(process)} == {"haproxy"}


def test_a_client_that_leaves_frees_its_engine_through_haproxy(deployed, tmp_path):
    body = {"prompt": [9], "max_tokens": 1000, "ignore_eos": True}
    for stream in (True, False):
        slow = {"logits_processor_args": {"dawdle": str(tmp_path)}, "stream": stream}
        with deployed.unread_request(**body | slow):
            wait_until(lambda: deployed.metric("num_requests_running") == 1)
        wait_until(deployed.idle, 20)


def test_streams_survive_sigkill_of_an_engine_behind_haproxy(deployed):
    def kill_the_busier():
        busier = max(deployed.samples("num_requests_running"), key=lambda sample: sample.value)
        deployed.engine(busier.labels["replica"]).kill()
        wait_until(lambda: deployed.metric("streams_resumed_total") >= before + busier.value)

    expected = deployed.answers(300)
    assert [usage["completion_tokens"] for _, usage in expected] == [300] * STREAMS
    before = deployed.metric("streams_resumed_total")
    assert deployed.answers(300, kill_the_busier) == expected


@pytest.mark.slow
def test_streams_outlast_an_update_that_drains_their_engines_and_their_ingress(deployed):
    def update():
        old_engines = deployed.processes(ENGINE)
        deployed.deploy(drain_timeout_s=2)
        assert psutil.wait_procs(old_engines, timeout=200)[1] == []
        wait_until(lambda: len(deployed.processes(INGRESS)) == 2, 200)
        assert deployed.post("/v1/completions", prompt=[9], max_tokens=1).status_code == 200

    (old_ingress,) = deployed.processes(INGRESS)
    expected = deployed.answers(1000)
    assert deployed.answers(1000, update) == expected
    assert psutil.wait_procs([old_ingress], timeout=100)[1] == []


def test_a_cluster_without_the_fast_path_is_told_in_one_line_what_to_set(caplog):
    advise_if_slow(FAST_VARIABLES)
    advise_if_slow({"RAY_SERVE_ENABLE_DIRECT_INGRESS": "1"})
    assert caplog.messages == []
    advise_if_slow({})
    (line,) = caplog.messages
    assert "RAY_SERVE_ENABLE_HA_PROXY=1 RAY_SERVE_THROUGHPUT_OPTIMIZED=1" in line
    assert "\n" not in line
