"""The order of the tests, and which of them one xdist worker runs together."""

from pathlib import Path

import pytest

_TESTS = Path(__file__).parent
_NEEDS_NO_NUMBA = _TESTS / "kernels/test_compilation.py"


def arrange(items, grouped):
    """Put the tests that run Ray first, since they are the longest group.

    Other tests are grouped by their file, whose fixtures are then made once.
    """
    items.sort(key=_rank)
    if grouped:
        for item in items:
            group = "ray" if _runs_ray(item) else item.path.stem
            item.add_marker(pytest.mark.xdist_group(group))


def keep_shard(items, shard):
    """`shard` is such as 2/3, which keeps every third test from the second on."""
    number, count = map(int, shard.split("/"))
    items[:] = items[number - 1 :: count]


def _runs_ray(item):
    if not item.path.is_relative_to(_TESTS / "serve"):
        return False
    marked = item.get_closest_marker("ray") or item.get_closest_marker("slow")
    return bool(marked) or "server" in item.fixturenames


def _rank(item):
    if not _runs_ray(item):
        # The second worker starts there, while the first server compiles the CPU kernels for both.
        return 3 if item.path == _NEEDS_NO_NUMBA else 4
    if "server" not in item.fixturenames:
        return 2
    return 1 if "stopped_server" in item.fixturenames else 0
