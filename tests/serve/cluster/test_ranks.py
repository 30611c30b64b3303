"""Tensor-parallel ranks as Ray actors: their bits, their sockets, and their deaths."""

import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from dovetail_engine.loader.files import ModelFiles
from dovetail_serve.cluster import placement
from dovetail_serve.settings import Settings, SettingsError, load_settings
from tests import tiny
from tests.serve.cli.jobs import COMPLETIONS, Local
from tests.serve.cluster.test_outages import answers_through, ended, start, streaming
from tests.serve.conftest import STRACE
from tests.serve.failover import assert_streams_survive
from tests.serve.nodes import ray_cluster
from tests.serve.running import BIN, ENGINE, RANK, STAGE, dovetail_serve, environment, free_port
from tests.serve.staged import ASKS
from tests.serve.waiting import wait_until

SMALL = {"device": "cpu", "max_model_len": 256, "kv_cache_gb": 0.1}
BODIES = [ask | {"max_tokens": 12, "return_token_ids": True} for ask in ASKS]
BODIES += [body | {"logprobs": 3} for body in BODIES[::2]]


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def bits(answer):
    return answer["choices"], answer["system_fingerprint"]


def bits_of_one_rank(model):
    local = Local(model=str(model), **SMALL)
    try:
        return [bits(local.run(local.client.post(COMPLETIONS, body))) for body in BODIES]
    finally:
        local.close()


def assert_answers_as_one_rank(server, expected):
    def ask(body):
        return bits(server.post(COMPLETIONS, **body).json())

    with ThreadPoolExecutor(len(BODIES)) as threads:
        assert [ask(BODIES[0]), *threads.map(ask, BODIES[1:])] == expected
    assert server.metric("gather_seconds_total") > 0


def test_a_rank_needs_a_whole_gpu():
    with pytest.raises(SettingsError, match="needs a whole GPU"):
        load_settings({"model": "m", "tensor_parallel_size": 2, "num_gpus": 0.5})


def test_the_ranks_of_a_stage_share_a_node_whichever_bundles_ray_put_there(monkeypatch):
    table = {"bundles_to_node_id": dict(enumerate("cabacb"))}
    monkeypatch.setattr("ray.util.get_current_placement_group", lambda: None)
    monkeypatch.setattr("ray.util.placement_group_table", lambda group: table)
    settings = Settings(model="m", stages=3, tensor_parallel_size=2)
    assert placement.bundles_by_stage(settings) == [[0, 4], [1, 3], [2, 5]]


@pytest.mark.slow
def test_a_bad_size_is_refused_before_ray_starts(smollm2):
    command = [BIN / "dovetail", "serve", smollm2, "-tp", "2", "--port", str(free_port())]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode
    assert done.stderr.endswith("These sizes would do: 1, 3, 9.\n")
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_three_ranks_answer_as_one_stay_on_loopback_and_outlive_a_kill(smollm2, tmp_path):
    expected = bits_of_one_rank(smollm2)
    trace = tmp_path / "strace"
    before = [*STRACE, "-o", trace] if shutil.which("strace") else ()
    with dovetail_serve(tmp_path, smollm2, "-tp", 3, *flags(SMALL), before=before) as server:
        assert_answers_as_one_rank(server, expected)
        assert server.exposed_sockets() == []
        victim, other = server.processes(RANK)
        # The memory that they share has no name, so it cannot outlive them.
        assert "/memfd:dovetail-ranks (deleted)" in Path(f"/proc/{victim.pid}/maps").read_text()
        first = server.processes(ENGINE)
        assert_streams_survive(server, victim.kill)
        wait_until(lambda: all(map(ended, [other, *first])))
        assert len(server.processes(RANK)) == 2
    if before:
        reached = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text())
        assert set(reached) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
def test_two_and_four_ranks_of_a_larger_model_answer_as_one(tmp_path):
    model = ModelFiles("HuggingFaceTB/SmolLM2-1.7B-Instruct").fetch_weights()
    expected = bits_of_one_rank(model)
    for size in (2, 4):
        with dovetail_serve(tmp_path, model, "-tp", size, *flags(SMALL)) as server:
            assert_answers_as_one_rank(server, expected)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    shape = {"max_position_embeddings": 2048}
    model = tiny.save_random(tmp_path_factory.mktemp("long"), "llama", shape)
    return {"model": model, "device": "cpu", "speculation": "off", "replay_cache_mb": 0}


@pytest.mark.slow
def test_a_frozen_rank_fails_its_replica_within_the_step_timeout(long_model, tmp_path):
    timeout = 8
    settings = long_model | {"tensor_parallel_size": 2, "step_timeout_s": timeout}
    with start("dovetail serve", tmp_path, **settings) as server:
        expected = answers_through(server)
        (frozen,), (first,) = server.processes(RANK), server.processes(ENGINE)
        with streaming(server) as streams:
            frozen.suspend()
            froze_at = time.monotonic()
            wait_until(lambda: "The step loop has" in server.log.read_text())
            assert time.monotonic() - froze_at < 2 * timeout  # FROZEN_S alone would take 30 s.
            assert [stream.result() for stream in streams] == expected
        assert server.metric("streams_resumed_total") == 4
        wait_until(lambda: ended(frozen) and ended(first), 120)


@pytest.mark.slow
def test_serve_run_splits_each_stage_and_notices_an_idle_ranks_death(tiny_model, tmp_path):
    expected = bits_of_one_rank(tiny_model())
    layout = {"stages": 2, "tensor_parallel_size": 2, "replay_cache_mb": 0}
    with start("serve run", tmp_path, model=tiny_model(), **SMALL | layout) as server:
        assert_answers_as_one_rank(server, expected)
        assert server.exposed_sockets() == []
        actors = [process for title in (ENGINE, STAGE, RANK) for process in server.processes(title)]
        assert len(actors) == 4
        max(server.processes(RANK), key=psutil.Process.create_time).kill()  # The second stage's.
        wait_until(lambda: all(map(ended, actors)), 120)
        assert_answers_as_one_rank(server, expected)


@pytest.mark.slow
def test_ranks_on_two_nodes_give_the_same_bits_and_outlive_a_kill(smollm2, tmp_path):
    expected = bits_of_one_rank(smollm2)
    with (
        ray_cluster(tmp_path, {"num_cpus": 0}, {"num_cpus": 2}, {"num_cpus": 1}) as cluster,
        dovetail_serve(
            tmp_path,
            smollm2,
            *("--address", cluster.address, "-tp", 3, "--num-cpus", 1, *flags(SMALL)),
            env=cluster.environment,
        ) as server,
    ):

        def on(raylet, *titles):
            children = raylet.children(recursive=True)
            return [p for p in children if any(t in " ".join(p.cmdline()) for t in titles)]

        two, one = (on(raylet, RANK, ENGINE) for raylet in cluster.raylets[1:])
        assert (len(two), len(one)) == (2, 1)
        assert_answers_as_one_rank(server, expected)
        sockets = [each for process in two + one for each in process.net_connections("tcp")]
        assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        victim = next(p for raylet in cluster.raylets for p in on(raylet, RANK))
        assert_streams_survive(server, victim.kill)
        wait_until(lambda: all(map(ended, two + one)))
