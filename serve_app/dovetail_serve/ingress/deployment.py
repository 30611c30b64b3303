"""The ingress deployment."""

import ipaddress
import logging
import os
import sys
from typing import Any

from ray.serve.handle import DeploymentHandle

from dovetail_serve.cluster import ray_compat
from dovetail_serve.cluster.garbage import collect_garbage_less_often
from dovetail_serve.logs import log_to_stderr
from dovetail_serve.settings import Settings

log = logging.getLogger(__name__)


def warn_if_exposed(host: str, settings: Settings) -> None:
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    if not loopback and settings.api_key is None:
        log.warning("Listening on %s with no api_key: anyone who can reach it can use it.", host)


class Ingress:
    def __init__(self, settings: Settings, engines: DeploymentHandle) -> None:
        # Imported here, so that the process that builds the application needs no transformers.
        from dovetail_serve.ingress.routes import create_app
        from dovetail_serve.ingress.service import Service

        log_to_stderr()
        if ray_compat.direct_ingress_variables(settings.port).items() <= os.environ.items():
            ray_compat.let_direct_ingress_reuse_its_port()
        self._service = Service(settings, engines)
        self._app = create_app(self._service)
        self._service.warm_up()
        collect_garbage_less_often()
        # Beside a busy thread, the event loop waits this long for the GIL after each system call.
        sys.setswitchinterval(0.001)
        host, _ = ray_compat.http_address()
        warn_if_exposed(host, settings)

    async def metrics(self) -> list[Any]:
        return list(self._service.metrics.registry.collect())

    def __serve_build_asgi_app__(self) -> Any:
        return self._app
