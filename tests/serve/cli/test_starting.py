"""Each way to start the server, and each way for that to fail."""

import os
import re
import shutil
import signal
import socket
import subprocess
from types import SimpleNamespace

import psutil
import pytest
import yaml

from dovetail_serve.cluster import ray_compat
from tests import backends
from tests.serve.nodes import ray_cluster
from tests.serve.running import (
    BIN,
    ROOT,
    dovetail_serve,
    free_port,
    haproxy_variables,
    launched,
    plain_ray_environment,
    wait_until,
)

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


@pytest.fixture(scope="module")
def whole_life(smollm2, tmp_path_factory):
    """A server from its start, in an empty home and under strace, to SIGTERM in mid-stream."""
    folder = tmp_path_factory.mktemp("life")
    (folder / "home").mkdir()
    config = folder / "settings.yaml"
    config.write_bytes(f"\ufeffmodel: {smollm2}\r\nserved_model_name: m\r\n".encode())
    strace = ["strace", "-Dfqq", "--seccomp-bpf", "-e", "trace=connect", "-o", folder / "strace"]
    with dovetail_serve(
        folder,
        *("--config", config),
        before=strace if shutil.which("strace") else (),
        env=os.environ | {"HOME": str(folder / "home")},
    ) as server:
        wait_until(lambda: f"curl {server.url}/v1/chat/completions" in server.log.read_text())
        family = server.processes()
        exposed = server.exposed_sockets()
        stream = server.client.completions.create(
            model="m", prompt="a", max_tokens=300, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        chunks, status = list(stream), server.process.wait(60)
        # A connection that the server closed first lingers on its port.
        server.http.close()
        server.client.close()
        return SimpleNamespace(
            folder=folder,
            family=family,
            chunks=chunks,
            status=status,
            port=server.port,
            exposed=exposed,
        )


def test_start_up_says_what_it_chose_on_a_line_of_its_own(whole_life):
    line = r"^Running on \S+ in bfloat16, with a window of 8192 tokens and [\d.]+ GiB of KV cache"
    assert re.search(line, (whole_life.folder / "server.log").read_text(), re.MULTILINE)


def test_ray_adds_no_warning_of_its_own_to_a_whole_life(whole_life):
    log = (whole_life.folder / "server.log").read_text()
    assert not re.findall(r"^(?:WARNING|ERROR) .* serve \d+ .*", log, re.MULTILINE)


def test_the_port_is_free_again_at_once(whole_life):
    with socket.create_server(("127.0.0.1", whole_life.port)) as listener:
        assert listener.getsockname()[1] == whole_life.port


def test_sigterm_finishes_the_streams_and_leaves_no_process(whole_life):
    assert (whole_life.chunks[-1].choices[0].finish_reason, whole_life.status) == ("length", 0)
    assert len(whole_life.family) > 5
    assert psutil.wait_procs(whole_life.family, timeout=5)[1] == []


def test_the_server_contacts_nothing_beyond_loopback_and_leaves_home_alone(whole_life):
    folder = whole_life.folder
    assert not list((folder / "home").iterdir())
    if not (folder / "strace").exists():
        pytest.skip("strace is not installed")
    peers = re.findall(r'htons\((\d+)\).*?"([^"]+)"', (folder / "strace").read_text())
    assert len(peers) > 10
    assert {host.removeprefix("::ffff:") for _, host in peers} <= {"127.0.0.1", "::1"}
    assert "53" not in {port for port, _ in peers}


def test_every_socket_of_the_server_is_on_loopback(whole_life):
    assert whole_life.exposed == []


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


@pytest.mark.parametrize("haproxy", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_serve_run_stays_on_loopback_and_takes_arguments_and_variables(smollm2, tmp_path, haproxy):
    port = free_port()
    command = [BIN / "serve", "run", "--address", "local", "dovetail_serve:app"]
    command += [f"model={smollm2}", "served_model_name=m", "max_model_len=99"]
    environment = plain_ray_environment(tmp_path) | {"DOVETAIL_PORT": str(port)}
    environment |= haproxy_variables() if haproxy else {}
    for name in ray_compat.LOOPBACK_VARIABLES:  # The builder must keep Ray on loopback itself.
        del environment[name]
    with launched(command, port, tmp_path, environment) as server:
        assert chats(server)
        assert server.exposed_sockets() == []
        assert server.client.models.list().data[0].max_model_len == 99
        wait_until(lambda: "with a window of 99 tokens and" in server.log.read_text())
        usage = server.post("/v1/completions", prompt=[5] * 90, max_tokens=999, ignore_eos=True)
        assert usage.json()["usage"]["completion_tokens"] == 9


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
