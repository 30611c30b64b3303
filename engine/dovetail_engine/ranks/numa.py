"""Keeps a rank on one NUMA node. Linux puts a page on the node of the thread that first writes it,
so the rank's weights and KV cache follow its threads.
"""

import contextlib
import os
from pathlib import Path

_NODES = Path("/sys/devices/system/node")

_before_pinning: list[set[int]] = []
"""It has one item while this process is pinned."""


def _cores_in(listing: str) -> set[int]:
    """Read a list such as `0-3,8`."""
    runs = (run.split("-") for run in listing.strip().split(",") if run)
    return {core for run in runs for core in range(int(run[0]), int(run[-1]) + 1)}


def allowed_cores() -> set[int]:
    """The cores that this process had before it was pinned."""
    return _before_pinning[0] if _before_pinning else os.sched_getaffinity(0)


def node_cores(nodes: Path = _NODES) -> list[set[int]]:
    """The cores that this process may use, for each node that has any."""
    allowed = allowed_cores()
    folders = sorted(nodes.glob("node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    each = (_cores_in((folder / "cpulist").read_text()) & allowed for folder in folders)
    return [cores for cores in each if cores]


def pin_to_node(place: int, places: int, nodes: Path = _NODES) -> int | None:
    """Pin all threads, and so those that they start. A machine's `places` take its nodes in turn.

    It returns each rank's share of the node's cores, or None on a machine that has only one node.
    """
    choices = node_cores(nodes)
    if len(choices) < 2:
        return None
    cores = choices[place % len(choices)]
    _before_pinning[:] = [allowed_cores()]
    _move_threads(cores)
    return max(len(cores) // -(-places // len(choices)), 1)


def unpin() -> None:
    if _before_pinning:
        _move_threads(_before_pinning.pop())


def _move_threads(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
