"""Answers with images under Ray: through a kill, over stages, and behind Serve's proxies."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serve.failover import Brake
from tests.serve.image_requests import CHAT, asking, picture
from tests.serve.in_process import served_in_process
from tests.serve.running import dovetail_serve, serve_run

pytestmark = [pytest.mark.slow, pytest.mark.ray]

SETTINGS = {"device": "cpu", "kv_cache_gb": 0.01, "replay_cache_mb": 0, "threads": 1}
DRAW = {"seed": 5, "max_tokens": 60, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}
DAWDLE = "tests.plugins:dawdle"


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", value)]


@pytest.fixture(scope="module")
def bodies():
    """The first one's images go in its call, and the second one's follow it."""
    small = [picture(0, 60, 20), picture(1, 30, 50)]
    large = [picture(seed, 1800, 1200, compress_level=0) for seed in (2, 3)]
    return [asking(CHAT, *images) | DRAW for images in (small, small + large)]


def stream(server, body, on_chunk=lambda: None):
    """Each token's logprobs, and the fingerprints of the chunks."""
    logprobs = []
    fingerprints = set()
    with server.http.stream("POST", CHAT, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        for chunk in (json.loads(line[6:]) for line in response.iter_lines() if "{" in line):
            assert "error" not in chunk, chunk
            fingerprints.add(chunk["system_fingerprint"])
            logprobs += (chunk["choices"][0]["logprobs"] or {}).get("content") or []
            if len(logprobs) > 3:
                on_chunk()
    assert len(logprobs) == DRAW["max_tokens"]
    return logprobs, fingerprints


def of_one_engine(model, bodies, **settings):
    with served_in_process(model=str(model), **SETTINGS, **settings) as server:
        return [stream(server, body) for body in bodies]


def test_streams_with_images_survive_their_replica(tiny_vision, bodies, tmp_path):
    model = tiny_vision("qwen3_5")  # Its positions after an image must be rebuilt too.
    brake = Brake(tmp_path)
    settings = SETTINGS | {"logits_processors": DAWDLE, "min_replicas": 2, "max_replicas": 2}
    with dovetail_serve(tmp_path, model, *flags(settings), "--replay-cache-mb", 0) as server:
        for body in (body | brake.fields for body in bodies):
            expected = stream(server, body)
            resumed = server.metric("streams_resumed_total")
            begun = threading.Event()
            with ThreadPoolExecutor(1) as threads, brake.applied():
                disturbed = threads.submit(stream, server, body, begun.set)
                assert begun.wait(120)
                busy = max(server.samples("num_requests_running"), key=lambda each: each.value)
                server.engine(busy.labels["replica"]).kill()
            assert disturbed.result() == expected
            assert server.metric("streams_resumed_total") == resumed + 1


def test_two_stages_give_the_bits_of_one(tiny_vision, bodies, tmp_path):
    model = tiny_vision("gemma3")  # The second stage too must know where an image is.
    expected = of_one_engine(model, bodies)
    with dovetail_serve(tmp_path, model, *flags(SETTINGS), "--stages", 2) as server:
        assert [stream(server, body) for body in bodies] == expected


@pytest.mark.parametrize("haproxy", [False, True])
def test_ten_photos_of_8_mb_pass_through_serves_proxies(tiny_vision, tmp_path, haproxy):
    photos = [picture(seed, 2000, 1340, compress_level=0) for seed in range(10)]
    body = asking(CHAT, *photos) | DRAW
    expected = of_one_engine(tiny_vision(), [body])
    with serve_run(tmp_path, haproxy, model=tiny_vision(), **SETTINGS) as server:
        assert [stream(server, body)] == expected
