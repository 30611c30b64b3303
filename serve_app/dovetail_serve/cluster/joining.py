"""Reaching the cluster from the application builder, which `serve run` calls before it connects."""

import os

import ray
from ray import serve

from dovetail_serve.cluster import ray_compat
from dovetail_serve.settings import SettingsError


def under_serve_run() -> bool:
    return bool(ray_compat.serve_run_flags())


def connect() -> None:
    if not ray.is_initialized():
        for name, value in ray_compat.CONNECTION_VARIABLES.items():
            os.environ.setdefault(name, value)  # A Ray that starts here passes it to its proxy.
        ray_compat.init_like_serve_run()


def listen_on(host: str, port: int) -> None:
    if ray_compat.in_worker():
        raise SettingsError("In a Serve YAML, host and port go under http_options, not under args.")
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
