"""The ingress deployment."""

import asyncio
import functools
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from dovetail_serve.cluster import ray_compat
from dovetail_serve.cluster.addresses import listens_on_loopback
from dovetail_serve.cluster.broadcast import ask_all
from dovetail_serve.cluster.garbage import collect_garbage_less_often
from dovetail_serve.cluster.messages import Caller, ModelState
from dovetail_serve.ingress.feeds import Feeds
from dovetail_serve.logs import log_to_stderr
from dovetail_serve.settings import Settings

log = logging.getLogger(__name__)


def warn_if_exposed(host: str, settings: Settings) -> None:
    if settings.api_key is None and not listens_on_loopback(host):
        log.warning("Listening on %s with no api_key: anyone who can reach it can use it.", host)


def advise_if_slow(environment: Mapping[str, str]) -> None:
    if missing := ray_compat.missing_fast_variables(environment):
        log.warning(
            "Streams pass through Serve's Python proxy or its threads, which costs CPU time for "
            "each token. For the fast path, set this on every node before Ray starts: %s",
            " ".join(f"{name}={value}" for name, value in missing.items()),
        )


class Ingress:
    """Another deployment can call `chat`, `completions`, `embeddings` and `rerank` on its handle.

    Each takes a route's body. With `stream` in it, the call needs `handle.options(stream=True)`.
    """

    def __init__(self, each: Sequence[Settings], *engines: DeploymentHandle) -> None:
        # Imported here, so that the process that builds the application needs no transformers.
        from dovetail_serve.ingress.calls import RouteCalls
        from dovetail_serve.ingress.catalog import Catalog, ServedModel
        from dovetail_serve.ingress.http.lanes import Lanes
        from dovetail_serve.ingress.routes import create_app

        log_to_stderr()
        ray_compat.keep_replica_port_on_loopback()
        settings = each[0]
        self._context = serve.get_replica_context()
        if ray_compat.direct_ingress_variables(settings.port).items() <= os.environ.items():
            ray_compat.let_direct_ingress_reuse_its_port()
        actor = ray.get_runtime_context().get_actor_name()
        name = self._context.replica_id.unique_id
        models = [
            ServedModel(
                model_settings,
                Feeds(handle, Caller(actor or "", model_settings.model_at_revision)),
                name,
            )
            for model_settings, handle in zip(each, engines, strict=True)
        ]
        self._catalog = Catalog(models)
        lanes = Lanes()
        host, _ = ray_compat.http_address()
        self._app = create_app(self._catalog, lanes, self._all_metrics, host)
        self._calls = RouteCalls(self._catalog, lanes)
        collect_garbage_less_often()
        # Beside a busy thread, the event loop waits this long for the GIL after each system call.
        sys.setswitchinterval(0.001)
        advise_if_slow(os.environ)
        warn_if_exposed(host, settings)

    async def chat(self, body: Mapping[str, Any]) -> Any:
        return await self._calls.call("/v1/chat/completions", body)

    async def completions(self, body: Mapping[str, Any]) -> Any:
        return await self._calls.call("/v1/completions", body)

    async def embeddings(self, body: Mapping[str, Any]) -> Any:
        return await self._calls.whole("/v1/embeddings", body)

    async def rerank(self, body: Mapping[str, Any]) -> Any:
        return await self._calls.whole("/v1/rerank", body)

    async def update_weights(
        self, weights: Any, weight_version: str | None = None, model: str | None = None
    ) -> Any:
        """`weights` are a folder inside `weight_update_dir`, or tensors by their names."""
        fields = {"weight_version": weight_version, "model": model}
        return await self._calls.update_weights(weights, fields)

    async def runs(self) -> list[str]:
        return [model.settings.run for model in self._catalog.models if model.settings.run]

    async def model_states(self) -> list[ModelState]:
        return await asyncio.gather(*(model.state() for model in self._catalog.models))

    async def metrics(self) -> list[Any]:
        return [family for m in self._catalog.models for family in m.metrics.registry.collect()]

    async def _all_metrics(self) -> list[Any]:
        """Collect from every ingress replica, so that a scrape is the same wherever it lands."""
        if self._catalog.settings.ingress_replicas == 1:
            return [await self.metrics()]
        return await ask_all(await asyncio.to_thread(lambda: self._ingresses), "metrics")

    @functools.cached_property
    def _ingresses(self) -> DeploymentHandle:
        return serve.get_deployment_handle(self._context.deployment, self._context.app_name)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app
