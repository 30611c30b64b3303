"""Identifies the GPU kernels by their source. This imports neither Triton nor torch."""

import hashlib
from pathlib import Path

_SOURCES = (
    "gpu/**/*.py",
    "composed/*.py",
    "interface/*.py",
    "draw.py",
    "quantised.py",
    "screening.py",
    "shapes.py",
)
"""The kernels, and the modules from which they take constants, layouts and their order."""


def gpu_source_digest(package: Path = Path(__file__).parent) -> str:
    """A hash of all that the Triton kernels are compiled from. Line endings do not count."""
    paths = [path for pattern in _SOURCES for path in package.glob(pattern)]
    sources = sorted(
        (path.relative_to(package).as_posix(), path.read_text(encoding="utf-8")) for path in paths
    )
    return hashlib.sha256(repr(sources).encode()).hexdigest()
