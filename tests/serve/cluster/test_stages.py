"""Replicas whose layers are split over Ray actors, and the caches in front of them."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dovetail_engine import LLM, SamplingParams
from tests.serve.failover import assert_streams_survive
from tests.serve.nodes import ray_cluster
from tests.serve.running import ROOT, dovetail_serve, wait_until

STAGE, ENGINE = "ray::StageActor", "ServeReplica:dovetail:Engine"
SHARED = "The list of what we packed: a tent, two maps, a stove, a lamp, rope and dry socks. " * 3
ASKS = [{"prompt": f"{SHARED}The list of what we", "temperature": 0}] + [
    {"prompt": f"{SHARED}{i}.", "seed": i, "frequency_penalty": 0.5 * (i % 2)} for i in range(5)
]


@pytest.fixture(scope="module")
def expected(smollm2):
    llm = LLM(smollm2, device="cpu", prefix_cache=False, speculation="off")
    settings = [{k: v for k, v in ask.items() if k != "prompt"} for ask in ASKS]
    params = [SamplingParams(max_tokens=32, **own) for own in settings]
    results = llm.generate([ask["prompt"] for ask in ASKS], params)
    return [result.outputs[0].token_ids for result in results]


def tokens(server, ask):
    answer = server.post("/v1/completions", max_tokens=32, return_token_ids=True, **ask).json()
    return answer["choices"][0]["token_ids"]


def assert_as_one_stage(server, expected, stages):
    with ThreadPoolExecutor(len(ASKS)) as threads:
        alone = tokens(server, ASKS[0])
        assert [alone, *threads.map(lambda ask: tokens(server, ask), ASKS[1:])] == expected
    assert server.metric("prefix_cache_hits_total")
    assert server.metric("spec_decode_num_accepted_tokens_total")
    steps = server.metric("forward_seconds_count")
    for stage in map(str, range(stages)):
        assert server.metric("stage_compute_seconds_count", stage=stage) == steps
    assert server.metric("stage_activation_bytes_total", stage="0")


def weight_bytes(process):
    """What is resident of the mappings that ask for huge pages, which hold weights and KV pages."""
    with open(f"/proc/{process.pid}/smaps") as smaps:  # noqa: PTH123
        mappings = re.findall(r"^Rss: +(\d+) kB.*?^VmFlags:([^\n]*)", smaps.read(), re.S | re.M)
    return sum(1024 * int(resident) for resident, flags in mappings if " hg" in flags)


def test_two_stages_answer_as_one_and_a_repeat_is_replayed(smollm2, tmp_path, expected):
    with dovetail_serve(
        tmp_path,
        smollm2,
        *("--stages", 2, "--device", "cpu", "--replay-cache-mb", 1),
        *("--logits-processors", "examples.plugins:no_repeats", "--sampler-workers", 1),
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    ) as server:
        assert_as_one_stage(server, expected, 2)
        steps = server.metric("forward_seconds_count")
        assert [tokens(server, ask) for ask in ASKS] == expected
        assert server.metric("forward_seconds_count") == steps

        plugged = tokens(server, ASKS[0] | {"logits_processor_args": {"no_repeats": {"size": 1}}})
        assert len(set(plugged)) == len(plugged) == server.metric("sampled_rows_total", path="pool")


@pytest.mark.slow
@pytest.mark.parametrize("stages", [2, 3])
def test_on_two_nodes_and_through_the_death_of_a_stage(smollm2, tmp_path, expected, stages):
    with (
        ray_cluster(tmp_path, {"num_cpus": 0}, {"num_cpus": 2}, {"num_cpus": 2}) as cluster,
        dovetail_serve(
            tmp_path,
            smollm2,
            *("--address", cluster.address, "--stages", stages, "--device", "cpu"),
            *("--num-cpus", 1, "--max-model-len", 256, "--kv-cache-gb", 0.01),
            env=cluster.environment,
        ) as server,
    ):

        def on(raylet, *titles):
            children = raylet.children(recursive=True)
            return [p for p in children if any(t in " ".join(p.cmdline()) for t in titles)]

        nodes = [on(raylet, STAGE, ENGINE) for raylet in cluster.raylets[1:]]
        assert sorted(map(len, nodes)) == [1, stages - 1]
        assert_as_one_stage(server, expected, stages)
        # The first and the last stage each hold the tied embedding.
        share = (269e6 + 49152 * 576 * 2) / stages
        for process in (process for node in nodes for process in node):
            assert 0.85 * share < weight_bytes(process) < 1.25 * share

        victim = next(p for raylet in cluster.raylets for p in on(raylet, STAGE))
        assert_streams_survive(server, victim.kill)
        wait_until(lambda: not psutil.wait_procs(nodes[0] + nodes[1], timeout=1)[1])
