"""Several replicas: routing, failover, the API key, and several nodes."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from tests import tiny
from tests.schemas import tool
from tests.serve.failover import Brake, assert_streams_survive
from tests.serve.nodes import ray_cluster
from tests.serve.running import ENGINE, dovetail_serve, environment, kill_all
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.ray

KEY = "open-sesame"
CAN_THINK = tiny.TEMPLATE + "{{ '<think>' if think }}"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two engines behind two ingresses. Plug-ins run inline, where they can harm a replica."""
    folder = tmp_path_factory.mktemp("pair")
    with dovetail_serve(
        folder,
        tiny.save_random(folder / "model", "llama", {"max_position_embeddings": 2048}),
        *("--device", "cpu"),
        *("--min-replicas", 2),
        *("--max-replicas", 2),
        *("--ingress-replicas", 2),
        *("--sampling-path", "host"),
        *("--logits-processors", "tests.plugins:misbehave,tests.plugins:dawdle"),
        *("--chat-template", CAN_THINK),
        *("--step-timeout-s", 10),
        *("--cors-origins", "https://app.example"),
        env=environment() | {"DOVETAIL_API_KEY": KEY},
    ) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


def whole(server):
    wait_until(lambda: server.metric("replicas") == 2, 120)
    return server


def busy_engines(server):
    samples = server.samples("num_requests_running")
    return [server.engine(sample.labels["replica"]) for sample in samples if sample.value]


def test_the_key_guards_all_but_health_and_metrics(pair):
    def status(path, **headers):
        return httpx.get(pair.url + path, headers=headers).status_code

    with pytest.raises(openai.AuthenticationError):
        pair.client.completions.create(model="", prompt="a")
    assert pair.client.with_options(api_key=KEY).models.list().data
    assert [status(path) for path in ("/health", "/metrics", "/v1/models", "/x")] == [
        200,
        200,
        401,
        401,
    ]
    assert status("/v1/models", authorization=f"Basic {KEY}") == 401
    assert status("/v1/models", **{"x-api-key": KEY[:-1]}) == 401
    assert KEY not in pair.log.read_text()


def test_cors_admits_the_listed_origin_without_a_key(pair):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = httpx.options(f"{pair.url}/v1/chat/completions", headers=headers)
        return response.status_code, response.headers.get("access-control-allow-origin")

    assert allowed("https://app.example") == (200, "https://app.example")
    assert allowed("https://other.example") == (403, None)


def test_any_ingress_reports_the_counters_of_both(pair):
    wait_until(lambda: len(pair.samples("streams_resumed_total")) == 2)
    before = pair.metric("http_responses_total", status="2xx")
    for _ in range(10):
        pair.post("/v1/completions", prompt="a", max_tokens=1)
    assert {pair.metric("http_responses_total", status="2xx") for _ in range(6)} == {before + 10}


def test_a_shared_prefix_goes_to_one_replica_and_different_ones_spread(pair):
    def replicas_used(prompts):
        before = {s.labels["replica"]: s.value for s in pair.samples("prompt_tokens_total")}
        for prompt in prompts:
            assert pair.post("/v1/completions", prompt=prompt, max_tokens=1).status_code == 200
        return sum(
            s.value > before[s.labels["replica"]] for s in pair.samples("prompt_tokens_total")
        )

    whole(pair)
    assert replicas_used([[7] * 32 + [i] for i in range(12)]) == 1
    assert replicas_used([[i] for i in range(24)]) == 2


def test_streams_survive_sigkill_of_a_replica(pair, tmp_path):
    def kill_the_busier():
        busier = max(pair.samples("num_requests_running"), key=lambda sample: sample.value)
        pair.engine(busier.labels["replica"]).kill()

    assert_streams_survive(whole(pair), kill_the_busier, Brake(tmp_path))


def test_a_thought_and_a_half_sent_tool_call_survive_sigkill(pair, tmp_path):
    brake = Brake(tmp_path)
    long_text = {"type": "string", "minLength": 300}
    body = brake.fields | {
        "messages": [{"role": "user", "content": "Adopt a pet, and make a note of its name."}],
        "thinking_token_budget": 200,
        "tools": [tool("note", {"properties": {"text": long_text}, "required": ["text"]})],
        "tool_choice": "required",
        "max_tokens": 300,
        "seed": 1,
        "stream": True,
    }
    under_way = {"reasoning": threading.Event(), "tool_calls": threading.Event()}

    def choices(part):
        """Stream an answer that begins with `part`, and say when some of that has come."""
        own = body | {"chat_template_kwargs": {"think": part == "reasoning"}}
        seen = []
        with pair.http.stream("POST", "/v1/chat/completions", json=own) as response:
            for line in (line for line in response.iter_lines() if "{" in line):
                seen.append(json.loads(re.sub(r"call_[0-9a-f]{24}", "call", line[6:]))["choices"])
                if sum(part in chunk[0]["delta"] for chunk in seen) == 3:
                    under_way[part].set()
        assert sum(part in chunk[0]["delta"] for chunk in seen) > 100  # The blow lands inside it.
        return seen

    expected = [choices(part) for part in under_way]
    for event in under_way.values():
        event.clear()
    resumed = pair.metric("streams_resumed_total")
    with ThreadPoolExecutor(2) as threads, brake.applied():
        streams = [threads.submit(choices, part) for part in under_way]
        assert all(event.wait(120) for event in under_way.values())
        kill_all(busy_engines(pair))
    assert [stream.result() for stream in streams] == expected
    assert pair.metric("streams_resumed_total") - resumed >= 2


def test_with_one_replica_streams_finish_once_it_is_replaced(server):
    (engine,) = server.processes(ENGINE)
    samplers = server.processes("ray::Sampler")
    assert_streams_survive(server, engine.kill)
    assert len(samplers) == 2
    assert psutil.wait_procs(samplers, timeout=30)[1] == []


def test_a_frozen_step_loop_is_noticed_and_its_stream_moves_on(pair, tmp_path):
    body = {"prompt": "Once upon a time", "seed": 3, "ignore_eos": True}
    expected = pair.stream(**body)
    freeze = {"misbehave": {"how": "hang", "once": str(tmp_path / "hung")}}
    with ThreadPoolExecutor(1) as threads:
        stream = threads.submit(pair.stream, **body, logits_processor_args=freeze)
        wait_until((tmp_path / "hung").exists)
        (frozen,) = wait_until(lambda: busy_engines(pair))
        assert stream.result() == expected
    wait_until(lambda: not frozen.is_running())
    assert "in one step for over 10 s" in pair.log.read_text()


@pytest.mark.slow
def test_a_real_killer_request_is_given_up_and_the_server_recovers(pair):
    killer = {"prompt": "a", "logits_processor_args": {"misbehave": {"how": "die"}}}
    assert whole(pair).post("/v1/completions", **killer).json()["error"]["code"] == "replica_lost"
    assert pair.post("/v1/completions", prompt="a").status_code == 200


@pytest.mark.slow
def test_pools_sit_with_their_replicas_and_streams_survive_a_whole_node(smollm2, tmp_path):
    def titles(raylet):
        commands = [" ".join(p.cmdline()) for p in raylet.children(recursive=True)]
        parts = ("Proxy", ":Ingress", ENGINE, "ray::Sampler")
        return [sum(part in command for command in commands) for part in parts]

    options = ["--min-replicas", 2, "--max-replicas", 2, "--num-cpus", 1, "--sampling-path", "pool"]
    with (
        ray_cluster(tmp_path, {"num_cpus": 0}, {"num_cpus": 1}, {"num_cpus": 1}) as cluster,
        dovetail_serve(
            tmp_path, smollm2, "--address", cluster.address, *options, env=cluster.environment
        ) as server,
    ):
        whole(server)
        assert [titles(node) for node in cluster.raylets] == [[1, 1, 0, 0], *[[0, 0, 1, 2]] * 2]
        lost = cluster.raylets[2]
        assert_streams_survive(server, lambda: kill_all([lost, *lost.children(recursive=True)]))
