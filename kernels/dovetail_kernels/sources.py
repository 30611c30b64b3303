"""Identifies the GPU kernels by their source. This imports neither Triton nor torch."""

import hashlib
from pathlib import Path

_SHARED = "draw", "interface", "lora", "quantised", "recurrent", "screening", "shapes"
"""The modules outside `gpu/` from which its kernels take constants and layouts."""


def gpu_source_digest(package: Path = Path(__file__).parent) -> str:
    """A hash of all that the Triton kernels are compiled from. Line endings do not count."""
    paths = [*package.glob("gpu/**/*.py"), *(package / f"{name}.py" for name in _SHARED)]
    sources = sorted(
        (path.relative_to(package).as_posix(), path.read_text(encoding="utf-8")) for path in paths
    )
    return hashlib.sha256(repr(sources).encode()).hexdigest()
