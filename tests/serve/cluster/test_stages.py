"""Pipeline stages on several nodes. tests/serve/test_serve_run.py has them on one."""

import re

import psutil
import pytest
import torch

from dovetail_kernels.cpu.linear import compact, tiles
from tests.serve.failover import assert_streams_survive
from tests.serve.nodes import ray_cluster
from tests.serve.running import ENGINE, STAGE, dovetail_serve
from tests.serve.staged import assert_as_one_stage, tokens_of_one_stage
from tests.serve.waiting import wait_until


@pytest.fixture(scope="module")
def expected(smollm2):
    return tokens_of_one_stage(smollm2)


def weight_bytes(process):
    """What is resident of the mappings that ask for huge pages, which hold weights and KV pages."""
    with open(f"/proc/{process.pid}/smaps") as smaps:  # noqa: PTH123
        mappings = re.findall(r"^Rss: +(\d+) kB.*?^VmFlags:([^\n]*)", smaps.read(), re.S | re.M)
    return sum(1024 * int(resident) for resident, flags in mappings if " hg" in flags)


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
        weights = 134.5e6 + 49152 * 576
        bits = 12 if tiles.fast_tile(torch.bfloat16) in compact.TILES else 16
        share = weights * bits / 8 / stages
        sizes = sorted(weight_bytes(process) for node in nodes for process in node)
        sizes[-1] -= 49152 * 576 * 34 // 32  # The last also holds the head's screen, in Q8_0.
        assert all(0.85 * share < size < 1.25 * share for size in sizes), sizes

        victim = next(p for raylet in cluster.raylets for p in on(raylet, STAGE))
        assert_streams_survive(server, victim.kill)
        wait_until(lambda: not psutil.wait_procs(nodes[0] + nodes[1], timeout=1)[1])
