"""A Ray cluster of several nodes on this machine, kept by a process of its own."""

import contextlib
import json
import subprocess
import sys
from dataclasses import dataclass

import psutil

from tests.serve.running import ROOT, kill_all, plain_ray_environment


@dataclass
class Cluster:
    address: str
    raylets: list
    """A process for each node, the head's first. A node's actors descend from it."""
    environment: dict


@contextlib.contextmanager
def ray_cluster(folder, *nodes, **variables):
    environment = plain_ray_environment(folder) | {"RAY_SERVE_LOG_TO_STDERR": "0"} | variables
    command = [sys.executable, "-m", __name__, json.dumps(nodes), folder / "cluster.json"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, cwd=ROOT, text=True, **pipes) as keeper:
        assert "ready\n" in iter(keeper.stdout.readline, "")
        address, pids = json.loads((folder / "cluster.json").read_text())
        try:
            yield Cluster(address, [psutil.Process(pid) for pid in pids], environment)
        finally:
            kill_all(psutil.Process(keeper.pid).children(recursive=True))
            keeper.kill()


def _keep(nodes, report):
    from ray import cluster_utils

    cluster = cluster_utils.Cluster()
    pids = []
    for options in nodes:
        node = cluster.add_node(include_dashboard=False, dashboard_agent_listen_port=0, **options)
        pids.append(node.all_processes["raylet"][0].process.pid)
    with open(report, "w") as file:  # noqa: PTH123
        json.dump([cluster.address, pids], file)
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _keep(json.loads(sys.argv[1]), sys.argv[2])
