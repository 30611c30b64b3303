"""The fingerprint: a hash of all that decides an answer, apart from its request and seed."""

import hashlib
import json
from collections.abc import Mapping

ARITHMETIC_VERSION = 1
"""Raise this with any change that gives the same request other tokens or logprobs on a CPU.

tests/engine/golden.json holds the answers of each version, and fails until it is raised.
"""

TRITON_ARITHMETIC_VERSION = 1
"""Raise this with any change that gives the same request other tokens or logprobs on a GPU.

tests/engine/golden_triton.json holds the interpreter's answers and the compiled kernels' arithmetic
for each version, and fails until it is raised.
"""

IMAGE_VERSION = 1
"""Raise this with any change that gives the same image other features. Text answers lack it."""

Parts = Mapping[str, str]


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def system_fingerprint(parts: Parts) -> str:
    """Its ending says so if equal requests may get different answers."""
    ending = "" if parts["reproducible"] == "yes" else "_nondeterministic"
    return f"fp_{digest_of(dict(parts))[:20]}{ending}"
