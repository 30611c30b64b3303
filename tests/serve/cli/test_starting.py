"""Each way to start the server, and each way for that to fail."""

import os
import socket
import subprocess

import pytest
import yaml

from tests import backends
from tests.serve.nodes import ray_cluster
from tests.serve.running import (
    BIN,
    ROOT,
    dovetail_serve,
    free_port,
    launched,
    plain_ray_environment,
    serve_run,
)
from tests.serve.waiting import wait_until

EXAMPLE = ROOT / "examples/serve.yaml"


def failure(*arguments, env=None):
    command = [BIN / "dovetail", "serve", "--port", free_port(), *arguments]
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=200, env=env
    )
    assert done.returncode == 1
    # On a joined cluster, the ingress may start and give its advice before the engine fails.
    lines = [line for line in done.stderr.splitlines() if "For the fast path" not in line]
    assert len(lines) == 1, done.stderr
    return lines[0]


def test_bad_input_is_one_line_before_anything_starts(tiny_model, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5", "architectures": ["T5Model"]}')
    assert "No model" in failure()
    assert "does not exist" in failure(tmp_path / "nothing")
    assert "T5Model is not supported" in failure(tmp_path)
    assert "Did you mean --max-replicas?" in failure(tiny_model(), "--max-replica", 2)
    assert "'lots' for threads" in failure(tiny_model(), "--threads", "lots")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in failure(tiny_model(), "--port", busy.getsockname()[1])


@pytest.mark.slow
def test_a_port_that_is_taken_during_the_start_is_one_line(tiny_model, tmp_path):
    with dovetail_serve(tmp_path, tiny_model(), "--device", "cpu", wait=False) as server:
        wait_until(lambda: server.processes("raylet"), 200)
        with socket.create_server(("127.0.0.1", server.port)):
            assert server.process.wait(400) == 1
    lines = server.log.read_text().splitlines()
    assert [line for line in lines if not line.startswith(("Running on", "Compiled"))] == [
        f"dovetail: Cannot listen on 127.0.0.1:{server.port}: "
        "Another program took the port during the start."
    ]


def test_a_ray_that_cannot_start_is_one_line(tiny_model, tmp_path):
    too_long_for_a_socket = tmp_path / ("x" * 120)
    line = failure(tiny_model(), env=os.environ | {"RAY_TMPDIR": str(too_long_for_a_socket)})
    assert line.startswith("dovetail: Ray failed to start: ")
    assert "path length" in line


@pytest.mark.slow
def test_a_replica_that_cannot_start_is_one_line_and_no_loop(tiny_model):
    assert "Not enough memory" in failure(tiny_model(), "--device", "cpu", "--kv-cache-gb", 10**6)


def chats(server):
    messages = [{"role": "user", "content": "Name the capital of France."}]
    stream = server.client.chat.completions.create(
        model="m", messages=messages, temperature=0, stream=True
    )
    return "Paris" in "".join(chunk.choices[0].delta.content for chunk in stream)


@pytest.mark.skipif(backends.ON_GPU, reason="needs a machine with no GPU")
@pytest.mark.slow
def test_a_pretend_gpu_is_asked_for_and_then_missed_clearly(tiny_model, tmp_path):
    with ray_cluster(tmp_path, {"num_cpus": 1, "num_gpus": 1}) as cluster:
        line = failure(tiny_model(), "--address", cluster.address, env=cluster.environment)
    assert "finds no GPU" in line
    assert "CUDA_VISIBLE_DEVICES=0" in line  # Ray sets this for an actor that asked for the GPU.


@pytest.mark.slow
def test_serve_run_behind_haproxy_stays_on_loopback(smollm2, tmp_path):
    with serve_run(tmp_path, haproxy=True, model=smollm2, served_model_name="m") as server:
        assert chats(server)
        assert server.exposed_sockets() == []


@pytest.mark.slow
def test_the_example_serve_yaml_runs(smollm2, tmp_path):
    config, port = yaml.safe_load(EXAMPLE.read_text()), free_port()
    config["http_options"]["port"] = port
    config["applications"][0]["args"] |= {
        "model": str(smollm2),
        "served_model_name": "m",
        "sampling_path": "pool",
        "sampler_workers": 1,
    }
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [BIN / "serve", "run", "--address", "local", "serve.yaml"]
    with launched(command, port, tmp_path, plain_ray_environment(tmp_path)) as server:
        assert chats(server)
        assert server.exposed_sockets() == []
        rows = server.metric("sampled_rows_total")
        assert server.metric("sampled_rows_total", path="pool") == rows > 0
