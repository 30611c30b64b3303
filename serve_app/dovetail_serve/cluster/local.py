"""A private Ray on this machine, which contacts nothing beyond loopback.

Ray reads its variables when it is imported, so the environment must be set before that.
"""

import os
import secrets
import site
from pathlib import Path

from dovetail_serve.cluster import ray_compat


def private_environment(home: Path) -> dict[str, str]:
    """Give the variables for a Ray whose home is an empty folder. Caches stay where they were."""
    ray_compat.prevent_cloud_probe(home)
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    defaults = ray_compat.TUNING_VARIABLES | {
        **ray_compat.CONNECTION_VARIABLES,
        "XDG_CACHE_HOME": cache,
        "HF_HOME": f"{cache}/huggingface",
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve's controller warns about itself.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    kept = {name: os.environ.get(name, default) for name, default in defaults.items()}
    return kept | ray_compat.LOOPBACK_VARIABLES | {"HOME": str(home)}
