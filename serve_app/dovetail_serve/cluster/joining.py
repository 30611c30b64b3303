"""Reaching the cluster from the application builder, which `serve run` calls before it connects."""

from typing import Any

import click
import ray
from ray import serve
from ray.dashboard.modules.dashboard_sdk import parse_runtime_env_args

from dovetail_serve.settings import SettingsError


def _serve_run_flags() -> dict[str, Any]:
    context = click.get_current_context(silent=True)
    return context.params if context and "config_or_import_path" in context.params else {}


def under_serve_run() -> bool:
    return bool(_serve_run_flags())


def connect() -> None:
    """Connect as `serve run` or `serve.run` is about to. Both then keep this connection."""
    if ray.is_initialized():
        return
    flags = _serve_run_flags()
    runtime_env = parse_runtime_env_args(
        flags.get("runtime_env"), flags.get("runtime_env_json"), flags.get("working_dir")
    )
    ray.init(
        address=flags.get("address"),
        namespace="serve",
        runtime_env=runtime_env,
        _metrics_export_port=flags.get("metrics_export_port"),
    )


def listen_on(host: str, port: int) -> None:
    if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        raise SettingsError("In a Serve YAML, host and port go under http_options, not under args.")
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
