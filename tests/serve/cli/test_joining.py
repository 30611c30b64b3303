"""Starting and updating the server on a Ray cluster that is already running."""

import json
import subprocess

import pytest
import yaml

from tests.serve.nodes import ray_cluster
from tests.serve.running import BIN, Server, dovetail_serve, free_port, launched
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    with ray_cluster(tmp_path, {"num_cpus": 4}) as cluster:
        # The commands must set these themselves.
        del cluster.environment["RAY_DISABLE_WORKER_LOG_PREFIX"]
        del cluster.environment["RAY_DEDUP_LOGS"]
        yield cluster


def run(cluster, program, *arguments):
    command = [BIN / program, *map(str, arguments), "--address", cluster.address]
    return subprocess.run(
        command, env=cluster.environment, capture_output=True, text=True, timeout=200
    )


def test_a_second_server_is_refused_and_a_later_one_says_its_real_port(
    cluster, tiny_model, tmp_path
):
    joining = [tiny_model(), "--device", "cpu", "--address", cluster.address]
    with dovetail_serve(tmp_path, *joining, env=cluster.environment) as first:
        second = run(cluster, "dovetail", "serve", tiny_model(), "--served-model-name", "second")
        assert second.returncode == 1
        assert "already has an application named dovetail" in second.stderr.splitlines()[-1]
        assert first.client.models.list().data[0].id == str(tiny_model())
        (line,) = wait_until(first.logged_requests)
        assert json.dumps(line) in first.log.read_text().splitlines()
        first.process.terminate()
        assert first.process.wait(60) == 0

    command = [BIN / "dovetail", "serve", *joining, "--port", free_port()]
    with launched(command, first.port, tmp_path, cluster.environment) as later:
        wait_until(lambda: f" at {first.url}\n" in later.log.read_text())
        assert f"its port stays {first.port}." in later.log.read_text()
        assert "Running on cpu in float32, with a window of 512 tokens" in later.log.read_text()


def test_a_wrong_model_is_one_line_under_serve_run(cluster, tmp_path):
    done = run(cluster, "serve", "run", "dovetail_serve:app", f"model={tmp_path}/absent")
    assert done.returncode == 1
    assert done.stderr.endswith(f"dovetail: The model folder {tmp_path}/absent does not exist.\n")
    assert "Traceback" not in done.stdout + done.stderr


def test_an_edit_of_args_keeps_the_engines_running_throughout(cluster, tiny_model, tmp_path):
    server = Server(free_port())

    def deploy(**args):
        args |= {"model": str(tiny_model()), "max_replicas": 2, "num_cpus": 1}
        application = {"name": "dovetail", "import_path": "dovetail_serve:app", "args": args}
        address = {"host": "127.0.0.1", "port": server.port}
        file = tmp_path / "serve.yaml"
        file.write_text(yaml.safe_dump({"http_options": address, "applications": [application]}))
        assert run(cluster, "serve", "run", "--non-blocking", file).returncode == 0

    def engines():
        return {sample.labels["replica"] for sample in server.samples("num_requests_running")}

    def replaced():
        assert server.post("/v1/completions", prompt="a", max_tokens=2).status_code == 200
        seen.append(engines())
        return len(seen[-1] - old) == 2 and not seen[-1] & old

    deploy(min_replicas=2)
    wait_until(lambda: server.healthy() and len(engines()) == 2, 200)
    old, seen = engines(), []
    deploy(min_replicas=1)
    wait_until(replaced, 200)
    assert min(map(len, seen)) == 2
