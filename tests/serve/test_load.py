"""Clients that leave, a queue that fills, and the metrics that show it."""

import asyncio
import contextlib
import json
import socket
import subprocess

import pytest

from dovetail_engine.request import Output, SamplingParams, TokenEvent, fan_out
from dovetail_serve.cluster.messages import Admitted
from dovetail_serve.ingress.answer import MAX_BACKLOG, Answer
from dovetail_serve.ingress.errors import ApiError
from tests.serve.running import BIN, wait_until

ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}


@contextlib.contextmanager
def unread_request(server, **body):
    payload = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(payload)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head.encode() + payload)
        yield


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", " a" * 1900], ids=["decoding", "in the prompt"])
def test_a_client_that_leaves_frees_its_slots_and_pages(server, stream, prompt):
    finished = server.metric("request_success_total")
    with unread_request(server, **ENDLESS | {"prompt": prompt, "n": 20, "stream": stream}):
        wait_until(lambda: server.metric("num_requests_waiting") > 0)
        assert server.metric("kv_cache_usage_perc") > 0
    wait_until(server.idle)
    assert server.metric("request_success_total") == finished


def test_a_full_queue_is_a_429_with_retry_after(server):
    rejected = server.metric("requests_rejected_total", reason="queue_full")
    with unread_request(server, **ENDLESS, n=24):
        wait_until(lambda: server.metric("num_requests_running") == 16)
        response = server.post("/v1/completions", prompt="a", stream=True)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert server.healthy()
    wait_until(server.idle)
    assert server.metric("requests_rejected_total", reason="queue_full") == rejected + 1
    assert server.post("/v1/completions", prompt="a", max_tokens=1).status_code == 200


def test_metrics_count_what_was_served(server):
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 5,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 4,
        "request_queue_time_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
        "forward_seconds_count": 5,
        "sample_seconds_count": 5,
        "copy_seconds_count": 5,
        "sampled_rows_total": 5,
    }
    before = {name: server.metric(name) for name in expected}
    server.post("/v1/completions", prompt=[5, 6, 7], max_tokens=5, ignore_eos=True)
    assert {n: server.metric(n, model_name="smol") - before[n] for n in expected} == expected
    assert server.metric("replicas") == 1


class Flood:
    """A replica that answers without end."""

    cancelled = False

    def __init__(self):
        self.generate, self._messages = self, iter([Admitted("flood")])

    def options(self, **_):
        return self

    def remote(self, *_):
        return self

    def __aiter__(self):
        return self

    async def __anext__(self):
        await asyncio.sleep(0)
        return next(self._messages, [Output("a", 0, TokenEvent(5), "x")] * 1000)

    def cancel(self):
        self.cancelled = True


def test_a_client_that_never_reads_holds_a_bounded_backlog():
    async def scenario():
        replica, held = Flood(), []
        async with Answer(replica, fan_out("a", [[5]], SamplingParams(), True), True) as answer:
            while not replica.cancelled:
                await asyncio.sleep(0.01)
            with pytest.raises(ApiError, match="behind in reading"):
                async for outputs in answer:
                    held += outputs
        return len(held)

    assert MAX_BACKLOG < asyncio.run(asyncio.wait_for(scenario(), 60)) <= MAX_BACKLOG + 1000


def test_bench_compares_servers_on_the_work_that_it_asked_for(server, tmp_path):
    before = server.metric("generation_tokens_total")
    command = [BIN / "dovetail", "bench", server.url, f"{server.url}/v1", "--concurrency", "1,3"]
    command += ["--input-tokens", "8", "--output-tokens", "4", "--runs", "2", "--requests", "3"]
    table = subprocess.check_output([*command, "--json", tmp_path / "out.json"], text=True)
    rows = json.loads((tmp_path / "out.json").read_text())
    assert server.metric("generation_tokens_total") - before == 2 * (1 + 2 * 2 * 3) * 4
    assert [row["concurrency"] for row in rows] == [1, 1, 3, 3]
    assert rows[1]["ratio"] == rows[0]["tokens_per_second"] / rows[1]["tokens_per_second"]
    assert f"{rows[3]['ratio']:.2f}×" in table
