"""Edits of a running Serve YAML with several models, of which one is broken from the start."""

import shutil
import subprocess
import sys

import pytest
import yaml

from tests import tiny
from tests.serve.nodes import ray_cluster
from tests.serve.running import BIN, Server, free_port
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.slow

WAIT_FOR_THE_OUTCOME = """
import sys, time, ray
from ray import serve
ray.init(address=sys.argv[1], log_to_driver=False)
while (app := serve.status().applications["dovetail"]).status.value == "DEPLOYING":
    time.sleep(1)
print(app.status.value, app.message, *(own.message for own in app.deployments.values()))
"""


class Deployed(Server):
    def __init__(self, cluster, folder):
        super().__init__(free_port())
        self._cluster = cluster
        self.folder = folder
        self.good = tiny.save_random(folder / "good", "llama", {})
        self.torn = shutil.copytree(self.good, folder / "torn")
        (self.torn / "model.safetensors").write_bytes(b"torn")

    def deploy(self, **edit):
        """Deploy with `edit` over the settings of `chat`, and give Serve's status and message."""
        models = [
            {"model": str(self.good), "served_model_name": "chat"} | edit,
            {"model": str(self.torn), "served_model_name": "torn"},
        ]
        args = {"device": "cpu", "threads": 1, "kv_cache_gb": 0.05, "models": models}
        application = {"name": "dovetail", "import_path": "dovetail_serve:app", "args": args}
        address = {"host": "127.0.0.1", "port": self.port}
        file = self.folder / "serve.yaml"
        file.write_text(yaml.safe_dump({"http_options": address, "applications": [application]}))
        self._run(BIN / "serve", "run", "--non-blocking", file, "--address", self._cluster.address)
        return self._run(sys.executable, "-c", WAIT_FOR_THE_OUTCOME, self._cluster.address)

    def _run(self, *command):
        environment = self._cluster.environment
        return subprocess.check_output(command, env=environment, text=True, timeout=900)

    def chat(self):
        """The replicas of `chat`, and their seeded answer."""
        reply = self.post("/v1/completions", model="chat", prompt="a", max_tokens=8, seed=1)
        assert reply.status_code == 200, reply.text
        samples = self.samples("num_requests_running", model_name="chat")
        return {sample.labels["replica"] for sample in samples}, reply.json()["choices"]


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    with ray_cluster(folder, {"num_cpus": 2}) as cluster:
        server = Deployed(cluster, folder)
        assert server.deploy().startswith("RUNNING")
        wait_until(server.healthy)
        yield server


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda server: {"model": str(server.torn)}, "cut short"),
        (lambda server: {"model": "/absent", "served_model_name": "renamed"}, "does not exist"),
        (lambda server: {"kv_cache_gb": 10**6}, "Not enough memory"),
        (lambda server: {"kv_cache_gb": 10**6, "stages": 2}, "Not enough memory"),
    ],
    ids=["torn", "renamed", "too large", "in stages"],
)
def test_an_edit_that_breaks_a_model_fails_and_the_old_replicas_go_on(deployed, edit, cause):
    before = deployed.chat()
    outcome = deployed.deploy(**edit(deployed))
    assert outcome.startswith("DEPLOY_FAILED")
    assert "Nothing was changed" in outcome and cause in outcome
    assert "Traceback" not in outcome
    assert deployed.chat() == before


def test_an_edit_that_works_is_not_held_up_by_the_model_that_was_broken(deployed):
    replicas, answer = deployed.chat()
    assert deployed.deploy(max_model_len=99, num_cpus=2).startswith("RUNNING")
    assert deployed.client.models.retrieve("chat").max_model_len == 99
    assert deployed.chat()[0].isdisjoint(replicas)
    assert deployed.chat()[1] == answer


def test_with_no_room_for_a_second_engine_torn_weights_still_fail_the_edit(deployed):
    assert deployed.deploy(max_model_len=99, num_cpus=2).startswith("RUNNING")
    before = deployed.chat()
    assert "cut short" in deployed.deploy(model=str(deployed.torn), num_cpus=2)
    assert deployed.chat() == before


def test_a_replica_that_fails_though_its_trial_did_not_replaces_none(deployed):
    before = deployed.chat()
    plugin = "tests.serve.cluster.fails_in_a_replica:unchanged"
    outcome = deployed.deploy(logits_processors=plugin, sampling_path="host")
    assert outcome.startswith("DEPLOY_FAILED") and "Nothing was changed" not in outcome
    assert deployed.chat() == before
