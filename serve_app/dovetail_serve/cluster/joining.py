"""Reaching the cluster from the application builder, which `serve run` calls before it connects."""

import os

import ray
from ray import serve

from dovetail_engine.protocol.errors import ModelError
from dovetail_serve.cluster import placement, ray_compat
from dovetail_serve.settings import Settings, SettingsError


def under_serve_run() -> bool:
    return bool(ray_compat.serve_run_flags())


def connect() -> None:
    if not ray.is_initialized():
        defaults = ray_compat.CONNECTION_VARIABLES | ray_compat.FAST_TUNING_VARIABLES
        for name, value in defaults.items():
            os.environ.setdefault(name, value)  # A Ray that starts here passes it to its actors.
        ray_compat.init_like_serve_run()


def check_model(settings: Settings) -> None:
    """Raise what the ingress would about the model, before anything is deployed.

    This looks on the ingress's node, since the model need not be on this one. That node needs no
    weights, so they are not looked for. Of several models, it is enough that one can be found.
    """
    look = ray.remote(_find_model).options(**placement.INGRESS)
    errors = [ray.get(look.remote(each.model, each.revision)) for each in settings.each_model()]
    if all(errors):
        raise next(filter(None, errors))


def _find_model(model: str, revision: str | None) -> ModelError | None:
    from dovetail_engine.loader.files import find_files

    try:
        find_files(model, revision)
    except ModelError as error:
        return ModelError(str(error))  # Raised, Ray would add a traceback.
    return None


def listen_on(host: str, port: int) -> None:
    if ray_compat.in_worker():
        raise SettingsError("In a Serve YAML, host and port go under http_options, not under args.")
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
