"""The ingress deployment."""

import ipaddress
import logging
import os
from typing import Any

import ray
from ray.serve._private import replica
from ray.serve.handle import DeploymentHandle

from dovetail_serve.cluster.local import direct_ingress_environment
from dovetail_serve.logs import log_to_stderr
from dovetail_serve.settings import Settings

log = logging.getLogger(__name__)


def _listening_host() -> str:
    """Serve's own setting: a Serve YAML sets the host without our knowledge."""
    controller: Any = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    options: Any = ray.get(controller.get_http_config.remote())
    return options.host or "localhost"


def warn_if_exposed(host: str, settings: Settings) -> None:
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    if not loopback and settings.api_key is None:
        log.warning("Listening on %s with no api_key: anyone who can reach it can use it.", host)


def _let_port_be_reused() -> None:
    """Have a direct ingress bind as Serve's proxy does, which Serve has no setting for.

    Otherwise its closed connections hold the port for a minute, and a restart finds it busy.
    """
    start = replica.start_asgi_http_server
    vars(replica)["start_asgi_http_server"] = lambda *args, **options: start(
        *args, **options | {"enable_so_reuseport": True}
    )


class Ingress:
    def __init__(self, settings: Settings, engines: DeploymentHandle) -> None:
        # Imported here, so that the process that builds the application needs no transformers.
        from dovetail_serve.ingress.application import create_app
        from dovetail_serve.ingress.service import Service

        log_to_stderr()
        if direct_ingress_environment(settings.port).items() <= os.environ.items():
            _let_port_be_reused()
        self._service = Service(settings, engines)
        self._app = create_app(self._service)
        warn_if_exposed(_listening_host(), settings)

    async def metrics(self) -> list[Any]:
        return list(self._service.metrics.registry.collect())

    def __serve_build_asgi_app__(self) -> Any:
        return self._app
