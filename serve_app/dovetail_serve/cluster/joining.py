"""Reaching the cluster and its Serve, from `dovetail serve` or from the application builder."""

import atexit
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ray
from pydantic import SecretStr
from ray import serve

from dovetail_engine.protocol.errors import ModelError
from dovetail_serve.cluster import placement, ray_compat
from dovetail_serve.cluster.addresses import listens_on_loopback
from dovetail_serve.cluster.degree import check_ranks
from dovetail_serve.settings import Settings, SettingsError, load_settings


def under_serve_run() -> bool:
    return bool(ray_compat.serve_run_flags())


@contextlib.contextmanager
def explaining_failure(what: str) -> Iterator[None]:
    """Turn whatever Ray raises into one line, which begins with `what`."""
    try:
        yield
    except Exception as error:
        raise SettingsError(f"{what}: {ray_compat.cause_in_one_line(error)}") from None


def connect() -> None:
    """`serve run` calls the builder before it connects. A Ray that starts here is private."""
    if ray.is_initialized():
        return
    defaults = ray_compat.CONNECTION_VARIABLES | ray_compat.FAST_TUNING_VARIABLES
    defaults |= ray_compat.PROXY_START_VARIABLES
    for name, value in defaults.items():
        os.environ.setdefault(name, value)  # A Ray that starts here passes it to its actors.
    if ray_compat.finds_a_cluster():
        with explaining_failure("Cannot join Ray"):
            ray_compat.init_like_serve_run()
        return
    home = tempfile.TemporaryDirectory(prefix="dovetail-")
    atexit.register(home.cleanup)
    atexit.register(ray.shutdown)  # The last that is registered runs first.
    ray_compat.keep_new_cluster_on_loopback()
    with explaining_failure("Ray failed to start"), ray_compat.without_cloud_probe(Path(home.name)):
        ray_compat.init_like_serve_run()


def check_model(settings: Settings) -> None:
    """Raise what the ingress would about the model, before anything is deployed.

    This looks on the ingress's node, since the model need not be on this one. That node needs no
    weights, so they are not looked for. Of several models, it is enough that one can be found.
    """
    look = ray.remote(_find_model).options(**placement.INGRESS)
    errors = [ray.get(look.remote(each)) for each in settings.each_model()]
    if all(errors):
        raise next(filter(None, errors))


def _find_model(settings: Settings) -> ModelError | None:
    from dovetail_engine.loader.files import find_files

    try:
        find_files(settings.model, settings.revision)
        check_ranks(settings)
    except ModelError as error:
        return ModelError(str(error))  # Raised, Ray would add a traceback.
    return None


def key_of_the_head() -> SecretStr | None:
    """Give the key in the head's environment. Serve builds a YAML's application on any node."""
    read = ray.remote(lambda: load_settings({"model": "any"}).api_key)
    key: SecretStr | None = ray.get(read.options(**placement.INGRESS).remote())
    return key


def listen_on(host: str, port: int) -> None:
    with explaining_failure("Ray Serve failed to start"):
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})


def refuse_if_exposed(settings: Settings) -> None:
    """A running Serve keeps its host, which must not open a server that was to be on loopback."""
    if settings.api_key or not listens_on_loopback(settings.host):
        return
    try:
        host, _ = ray_compat.http_address()
    except ValueError:  # Serve is not running yet.
        return
    if not listens_on_loopback(host):
        raise SettingsError(
            f"This cluster's Serve listens on {host}, not on {settings.host}, and there is no key. "
            f"Set DOVETAIL_API_KEY, or DOVETAIL_HOST={host} to serve anyone who can reach it."
        )
