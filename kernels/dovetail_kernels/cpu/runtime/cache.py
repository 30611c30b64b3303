"""The key under which compiled CPU kernels are cached on disk.

Numba notices a change to the file that defines a function, to its own version or to the target
processor. It misses callees and constants in other files, and its own settings. Each of those also
ends up in the machine code, so the key covers them.
"""

import hashlib
from pathlib import Path

import llvmlite
import numba
import numpy as np
from llvmlite import binding

PACKAGE = Path(__file__).parents[2]

# Settings with these words say where code is cached and how many threads Numba's own pool has.
# They never change the code, and the thread count differs between processes that share a cache.
_IGNORED_SETTINGS = ("CACHE", "THREAD")

_NEVER_IMPORTED = ("checks", "gpu", "reference")  # A contract in pyproject.toml sees to that.


def _sources(package: Path) -> list[tuple[str, bytes]]:
    """Every source file that the CPU kernels could import, with its relative path."""
    # An editor's lock file can be a dangling link whose name ends in ".py".
    paths = [path.relative_to(package) for path in package.rglob("*.py") if path.is_file()]
    return sorted(
        (path.as_posix(), (package / path).read_bytes())
        for path in paths
        if path.parts[0] not in _NEVER_IMPORTED
    )


def _numba_settings() -> list[tuple[str, object]]:
    """The settings in effect, whether they come from `NUMBA_*` variables or from a file."""
    return sorted(
        (name, value)
        for name, value in vars(numba.config).items()
        if name.isupper() and not any(word in name for word in _IGNORED_SETTINGS)
    )


def cache_key(lanes: int, package: Path = PACKAGE) -> str:
    """A digest of everything that the kernels' machine code depends on."""
    versions = numba.__version__, llvmlite.__version__, binding.llvm_version_info, np.__version__
    # Kernels choose instructions by the host's features, even if Numba is given another target.
    features = binding.get_host_cpu_features().flatten()
    inputs = _sources(package), lanes, features, versions, _numba_settings()
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
