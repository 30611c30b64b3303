"""The ingress deployment."""

from typing import Any

from ray.serve.handle import DeploymentHandle

from dovetail_serve.logs import log_to_stderr
from dovetail_serve.settings import Settings


class Ingress:
    def __init__(self, settings: Settings, engines: DeploymentHandle) -> None:
        # Imported here, so that the process that builds the application needs no transformers.
        from dovetail_serve.ingress.routes import create_app
        from dovetail_serve.ingress.service import Service

        log_to_stderr()
        self._service = Service(settings, engines)
        self._app = create_app(self._service)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app
