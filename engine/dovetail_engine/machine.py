"""What this process really has: memory and cores, container limits included, and packages."""

import ctypes
import math
import os
from importlib import metadata
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _field(path: Path, name: str) -> int | None:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else None


def _numbers(*paths: Path) -> list[int]:
    return [int(word) for path in paths for word in _words(path) if word.isdigit()]


def available_memory(cgroup: Path = _CGROUP) -> int:
    """Bytes that can be taken without swapping or being killed."""
    kilobytes = _field(Path("/proc/meminfo"), "MemAvailable:")
    room = [(kilobytes or 0) * 1024 or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder, limit_file, used in [
        (cgroup, "memory.max", "anon"),
        (cgroup / "memory", "memory.limit_in_bytes", "total_rss"),
    ]:
        # Cached files are not counted as used: the system drops them on demand.
        taken = _field(folder / "memory.stat", used) or 0
        room += [limit - taken for limit in _numbers(folder / limit_file)]
    return max(0, min(room))


def release_freed_memory() -> None:
    """glibc keeps the pages of freed blocks that lie among live ones, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def available_cores(cgroup: Path = _CGROUP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _numbers(cgroup / "cpu.max") or _numbers(
        cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"
    )
    allowed = math.ceil(quota[0] / quota[1]) if len(quota) == 2 else math.inf
    return int(min(cores or 1, allowed))


def package_version(package: str) -> str:
    """Its name and version, as the fingerprint has them."""
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return "none"
