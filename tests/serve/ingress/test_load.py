"""Clients that leave, a queue that fills, and the metrics that show it."""

import asyncio
import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.serve.running import BIN
from tests.serve.waiting import wait_until

ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", " a" * 1900], ids=["decoding", "in the prompt"])
def test_a_client_that_leaves_frees_its_slots_and_pages(server, stream, prompt):
    finished = server.metric("request_success_total")
    with server.unread_request(**ENDLESS | {"prompt": prompt, "n": 20, "stream": stream}):
        wait_until(lambda: server.metric("num_requests_waiting") > 0)
        assert server.metric("kv_cache_usage_perc") > 0
    wait_until(server.idle)
    assert server.metric("request_success_total") == finished


def test_a_full_queue_is_a_429_with_retry_after(server):
    rejected = server.metric("requests_rejected_total", reason="queue_full")
    with server.full_queue():
        response = server.post("/v1/completions", prompt="a", stream=True)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert server.healthy()
    wait_until(server.idle)
    assert server.metric("requests_rejected_total", reason="queue_full") == rejected + 1
    assert server.post("/v1/completions", prompt="a", max_tokens=1).status_code == 200


def test_one_request_with_many_choices_shuts_no_other_out(server):
    small = {"prompt": "The capital of Norway is", "max_tokens": 1, "temperature": 0}
    with server.unread_request(**ENDLESS, n=300):
        wait_until(lambda: server.metric("num_requests_running") == 16)
        response = server.post("/v1/completions", **small)
        assert response.json()["choices"][0]["text"] == " Oslo"
        assert server.metric("num_requests_waiting") > 250
    wait_until(server.idle)


def test_at_ten_times_capacity_each_request_gets_an_answer_or_a_429(server):
    async def flood():
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=server.url, timeout=120, limits=limits) as http:
            bodies = [ENDLESS | {"max_tokens": 12, "stream": i % 2 == 0} for i in range(240)]
            return await asyncio.gather(*(http.post("/v1/completions", json=b) for b in bodies))

    responses = asyncio.run(flood())
    answered = [r for r in responses if r.status_code == 200]
    assert {r.status_code for r in responses} == {200, 429}
    assert len(answered) >= 24
    assert all('"finish_reason":"length"' in r.text for r in answered)
    wait_until(server.idle)


@pytest.mark.slow
def test_a_soak_with_random_disconnects_leaves_memory_flat(server):
    def visit(number):
        dice = random.Random(number)
        body = {"prompt": [dice.randrange(9000)] * dice.randint(1, 8), "n": dice.randint(1, 2)}
        body |= {"max_tokens": 6, "stream": dice.random() < 0.7, "logprobs": 2}
        if dice.random() < 0.5:
            with server.unread_request(**body | {"max_tokens": 500}):
                time.sleep(dice.random() / 5)
        else:
            assert server.post("/v1/completions", **body).status_code in (200, 429)

    def memory_after(numbers):
        with ThreadPoolExecutor(10) as threads:
            list(threads.map(visit, numbers))
        wait_until(server.idle)
        return sum(p.memory_full_info().uss for p in server.processes("ServeReplica"))

    warm, later = memory_after(range(600)), memory_after(range(600, 2100))
    print(f"Replicas' own memory: {warm / 1e6:.1f} MB, then {later / 1e6:.1f} MB")
    assert later - warm < 25e6


def test_each_request_is_one_json_line_in_the_log(server):
    def logged(name):
        return [line for line in server.logged_requests() if line["x_request_id"] == name]

    body = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True}
    answer = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "good"})
    server.http.post("/v1/completions", json={}, headers={"X-Request-Id": "bad"})
    ((good,), (bad,)) = (wait_until(lambda n=n: logged(n)) for n in ("good", "bad"))
    fields = ("status", "id", "prompt_tokens", "completion_tokens")
    assert [good[field] for field in fields] == [200, answer.json()["id"], 2, 3]
    assert (bad["status"], bad["path"]) == (400, "/v1/completions")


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
        "spec_decode_num_draft_tokens_total": 0,
    }
    before = {name: server.metric(name) for name in expected}
    # A repeated token would start a draft, which adds a sampled row and may save a step.
    never_repeat = {"temperature": 0, "repetition_penalty": 100}
    server.post("/v1/completions", prompt=[5, 6, 7], max_tokens=5, ignore_eos=True, **never_repeat)
    assert {n: server.metric(n, model_name="smol") - before[n] for n in expected} == expected
    assert server.metric("replicas") == 1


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
