"""Each way to start the server, and each way for that to fail."""

import re
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

from tests.serve.running import BIN, dovetail_serve, free_port, launched, plain_ray_environment

EXAMPLE = Path(__file__).parents[2] / "examples/serve.yaml"


def failure(*arguments):
    command = [BIN / "dovetail", "serve", "--port", free_port(), *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


def test_the_server_contacts_nothing_beyond_loopback_and_leaves_home_alone(server):
    folder = server.log.parent
    assert f"curl {server.url}/v1/chat/completions" in server.log.read_text()
    assert not list((folder / "home").iterdir())
    if not (folder / "strace").exists():
        pytest.skip("strace is not installed")
    peers = re.findall(r'htons\((\d+)\).*?"([^"]+)"', (folder / "strace").read_text())
    assert len(peers) > 10
    assert {host.removeprefix("::ffff:") for _, host in peers} <= {"127.0.0.1", "::1"}
    assert "53" not in {port for port, _ in peers}


def test_bad_input_is_one_line_before_anything_starts(tiny_model, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5", "architectures": ["T5Model"]}')
    assert "No model" in failure()
    assert "does not exist" in failure(tmp_path / "nothing")
    assert "T5Model is not supported" in failure(tmp_path)
    assert "Did you mean --max-replicas?" in failure(tiny_model(), "--max-replica", 2)
    assert "'lots' for threads" in failure(tiny_model(), "--threads", "lots")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in failure(tiny_model(), "--port", busy.getsockname()[1])


def test_a_replica_that_cannot_start_is_one_line_and_no_loop(tiny_model):
    assert "Not enough memory" in failure(tiny_model(), "--device", "cpu", "--kv-cache-gb", 10**6)


def test_sigterm_finishes_the_streams_and_leaves_no_process(smollm2, tmp_path):
    config = tmp_path / "settings.yaml"
    config.write_bytes(f"\ufeffmodel: {smollm2}\r\nserved_model_name: m\r\n".encode())
    with dovetail_serve(tmp_path, "--config", config) as server:
        family = server.processes()
        stream = server.client.completions.create(
            model="m", prompt="a", max_tokens=400, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
    assert len(family) > 5
    assert psutil.wait_procs(family, timeout=5)[1] == []


def chats(server):
    messages = [{"role": "user", "content": "Name the capital of France."}]
    stream = server.client.chat.completions.create(
        model="m", messages=messages, temperature=0, stream=True
    )
    return "Paris" in "".join(chunk.choices[0].delta.content for chunk in stream)


def test_serve_run_takes_settings_as_arguments(smollm2, tmp_path):
    port = free_port()
    command = [BIN / "serve", "run", "--address", "local", "dovetail_serve:app"]
    command += [f"model={smollm2}", "served_model_name=m", f"port={port}", "max_model_len=99"]
    with launched(command, port, tmp_path, plain_ray_environment(tmp_path)) as server:
        assert chats(server)
        assert server.client.models.list().data[0].max_model_len == 99
        usage = server.post("/v1/completions", prompt=[5] * 90, max_tokens=999, ignore_eos=True)
        assert usage.json()["usage"]["completion_tokens"] == 9


def test_the_example_serve_yaml_runs(smollm2, tmp_path):
    config, port = yaml.safe_load(EXAMPLE.read_text()), free_port()
    config["http_options"]["port"] = port
    config["applications"][0]["args"] |= {"model": str(smollm2), "served_model_name": "m"}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [BIN / "serve", "run", "--address", "local", "serve.yaml"]
    with launched(command, port, tmp_path, plain_ray_environment(tmp_path)) as server:
        assert chats(server)
