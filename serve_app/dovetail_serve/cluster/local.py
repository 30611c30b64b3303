"""A private Ray on this machine, which contacts nothing beyond loopback.

Ray reads its variables when it is imported, so the environment must be set before that.
"""

import os
import secrets
import site
from pathlib import Path

from dovetail_serve.cluster import ray_compat


def private_variables() -> dict[str, str]:
    """Give the variables for a Ray that is tuned for Dovetail, and has a token of its own."""
    defaults = ray_compat.TUNING_VARIABLES | {
        **ray_compat.CONNECTION_VARIABLES,
        "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve's controller warns about itself.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    kept = {name: os.environ.get(name, default) for name, default in defaults.items()}
    return kept | ray_compat.LOOPBACK_VARIABLES


def private_environment(home: Path) -> dict[str, str]:
    """Give the variables for a program that starts such a Ray itself, with `home` as its home.

    Caches stay where they were.
    """
    ray_compat.prevent_cloud_probe(home)
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    defaults = {
        "XDG_CACHE_HOME": cache,
        "HF_HOME": f"{cache}/huggingface",
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    kept = {name: os.environ.get(name, default) for name, default in defaults.items()}
    return kept | private_variables() | {"HOME": str(home)}
