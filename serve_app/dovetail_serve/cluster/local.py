"""A private Ray on this machine, which contacts nothing beyond loopback.

Ray reads its variables when it is imported, so these functions must be called before that.
"""

import os
import secrets
import site
from pathlib import Path

_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # The node's address is 127.0.0.1, with no look-up.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

_TUNING = {
    "RAY_worker_niceness": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # A frozen replica has nothing to drain.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    # The parts of RAY_SERVE_THROUGHPUT_OPTIMIZED that need no other port.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve's controller warns about itself.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(1 << 30),
}


def private_environment(home: Path) -> dict[str, str]:
    """Variables for a Ray whose home is an empty folder, while caches stay where they were."""
    # Ray asks cloud metadata addresses who it runs on, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    defaults = _TUNING | {
        "XDG_CACHE_HOME": cache,
        "HF_HOME": f"{cache}/huggingface",
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    kept = {name: os.environ.get(name, default) for name, default in defaults.items()}
    return kept | _LOOPBACK_ONLY | {"HOME": str(home)}


def direct_ingress_environment(port: int) -> dict[str, str]:
    """Variables that make a lone ingress replica listen on `port` itself, with no proxy before it.

    That saves a process hop for each token, and unlike HAProxy opens no port on all interfaces.
    """
    return {
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(port + 1),
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        "RAY_SERVE_PORT_QUARANTINE_S": "0",
    }
